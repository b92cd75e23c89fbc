"""The open-vocabulary detectors of the `propose` step: one list of boxes, each with every detector's vector."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...models.grounders.base import load_grounder, load_late_fusion_detector
from ...models.grounders.multi_view import MergedDetections, MultiViewDetector
from ...models.ops import compute_nms_mask, compute_pairwise_iou, gather_rows
from ...models.runtime.views import upload_array, upload_padded
from ...schemas import rows
from ...schemas.boxes import Boxes
from ...schemas.settings import ProposeSettings
from ..dictionary.lexicon import list_generic_objects
from ..job import Job
from .classifier_inputs import list_grounder_prompts

IOU_EXPONENT = 4  # a box takes another source's score, times their IoU to this power
MIN_MATCH_IOU = 0.2  # bounds that penalty for a box that a detector missed
MIN_CANDIDATE_OBJECTNESS = 0.3  # a proposer's box with less only supports the detectors' boxes
MISSING_STATISTICS = -20, -20, -20, 1  # of a source that has no box in the image
CLOSE_UP_NMS_IOU = 0.6


class CandidateFinder:
    def __init__(self, settings: ProposeSettings) -> None:
        models = [
            load_late_fusion_detector(model, settings.precision, settings.detector_size) for model in settings.detectors
        ]
        models += [load_grounder(model, settings.precision) for model in settings.grounders]
        self.detectors = [MultiViewDetector(model, settings) for model in models]
        self.late_fusion_count = len(settings.detectors)

    def list_prompts(self, job: Job) -> list[Sequence[str]]:
        """Return each detector's prompts. Generic ones rank a late-fusion detector's boxes, for any classes."""
        prompts: list[Sequence[str]] = [list_generic_objects()] * self.late_fusion_count
        return prompts + [list_grounder_prompts(job) for _ in self.detectors[self.late_fusion_count :]]

    def find_candidates(
        self, views: list[Tensor], prompts: list[Sequence[str]], proposals: list[np.ndarray] | None
    ) -> list[tuple[np.ndarray, np.ndarray, int]]:
        """Return each image's table and vectors for `build_row`, and its number of views.

        `proposals` has the class-agnostic proposer's (P, 5) normalized boxes and objectness, if there is a proposer.
        """
        sources = [detector.detect_batch(views, texts) for detector, texts in zip(self.detectors, prompts, strict=True)]
        padded = upload_padded(proposals or [np.zeros((0, 5))] * len(views), views[0].device)
        tables, vectors, counts = combine_sources(sources, padded[..., :4], padded[..., 4])
        if not proposals:
            tables[:, 5] = np.nan
        view_counts = np.max([source.view_counts for source in sources], axis=0).tolist()
        return list(
            zip(*(np.split(array, counts.cumsum()[:-1]) for array in (tables, vectors)), view_counts, strict=True)
        )


@torch.inference_mode()
def combine_sources(
    sources: Sequence[MergedDetections], proposal_boxes: Tensor, proposal_objectness: Tensor
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a row for each of the batch's T candidates, and their (B,) count in each image.

    The (T, 6 + 4 S) table has a box, its close-up weight, its objectness and each source's statistics. The vectors are
    (T, S, D).
    """
    boxes = torch.cat([*(source.detections.boxes for source in sources), proposal_boxes], dim=1)
    masks = (source.compute_kept_mask() for source in sources)
    is_kept = torch.cat([*masks, proposal_objectness >= MIN_CANDIDATE_OBJECTNESS], dim=1)
    counts = is_kept.sum(1).cpu().numpy()
    indices = is_kept.byte().argsort(dim=1, descending=True, stable=True)[:, : max(counts.max(), 1)]
    boxes, is_kept = gather_rows(boxes, indices), is_kept.gather(1, indices)
    vector_size = max(source.detections.vectors.shape[-1] for source in sources)
    vectors, statistics = (
        torch.stack(tensors, dim=2)
        for tensors in zip(*(match_source(boxes, source, vector_size) for source in sources), strict=True)
    )
    objectness = (compute_pairwise_iou(boxes, proposal_boxes) ** IOU_EXPONENT * proposal_objectness[:, None]).amax(2)
    weights = compute_close_up_weights(boxes, statistics[..., 1].amax(2), is_kept)
    table = torch.cat([boxes, weights[..., None], objectness[..., None], statistics.flatten(2)], dim=2)
    kept_rows = upload_array(np.flatnonzero(np.arange(boxes.shape[1]) < counts[:, None]), boxes.device, torch.long)
    return table.flatten(0, 1)[kept_rows].cpu().numpy(), vectors.flatten(0, 1)[kept_rows].half().cpu().numpy(), counts


def build_row(image: rows.IngestRow, table: np.ndarray, vectors: np.ndarray, view_count: int) -> rows.ProposeRow:
    xyxy = (table[:, :4].astype(float) * ([image["width"], image["height"]] * 2)).round(2)
    if not (has_area := (xyxy[:, 2:] > xyxy[:, :2]).all(1)).all():
        xyxy, table, vectors = xyxy[has_area], table[has_area], vectors[has_area]
    objectness = table[:, 5].astype(float).round(6)
    return rows.ProposeRow(
        id=image["id"],
        boxes=Boxes.from_xyxy(xyxy, score=table[:, 4], objectness=objectness, origin="propose", confident=False),
        tiles=view_count,
        is_saturated=False,
        detector_vectors=vectors,
        detector_statistics=table[:, 6:].reshape(*vectors.shape[:2], 4),
    )


def match_source(boxes: Tensor, source: MergedDetections, vector_size: int) -> tuple[Tensor, Tensor]:
    """Return, for (B, N, 4) `boxes`, the (B, N, vector_size) vectors and (B, N, 4) statistics of the nearest boxes."""
    detections = source.detections
    iou, indices = compute_pairwise_iou(boxes, detections.boxes).where(detections.is_present[:, None], -1).max(2)
    matches, penalties = detections.select_boxes(indices), IOU_EXPONENT * iou.clamp(min=MIN_MATCH_IOU).log()
    statistics = (
        matches.biases + penalties,
        matches.max_logits + penalties,
        matches.mean_logits,
        source.support.gather(1, indices),
    )
    is_present = matches.is_present[..., None]
    return (
        pad(matches.vectors * is_present, (0, vector_size - matches.vectors.shape[-1])),
        torch.stack(statistics, dim=2).where(is_present, upload_array(MISSING_STATISTICS, boxes.device)),
    )


def compute_close_up_weights(boxes: Tensor, max_logits: Tensor, is_present: Tensor) -> Tensor:
    """Return (B, N) weights in [0, 1] for `embed`'s choice of views: relative scores, and 0 for duplicates."""
    scores, order = max_logits.sigmoid().where(is_present, -1).sort(dim=1, descending=True, stable=True)
    boxes = gather_rows(boxes, order)
    is_kept = compute_nms_mask(compute_pairwise_iou(boxes, boxes), scores > 0, CLOSE_UP_NMS_IOU)
    return torch.zeros_like(scores).scatter(1, order, (scores / scores[:, :1]).where(is_kept, 0).sqrt())
