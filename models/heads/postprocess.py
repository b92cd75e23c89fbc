"""The heads' input and output types, and the post-processing of scores into each image's detections."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...schemas.box_matching import compute_keep_mask
from ...schemas.boxes import Boxes
from ...schemas.masks import encode_logits
from ..ops import compute_areas, gather_rows
from ..runtime.views import upload_array, upload_padded
from .box_refiner import BoxRefiner

NMS_IOU_THRESHOLD = 0.6
# Every (box, class) pair above LOW_SCORE_THRESHOLD enters NMS, but only a bounded number of those below it.
LOW_SCORE_THRESHOLD, MAX_LOW_SCORE_CANDIDATES = 0.05, 1000
MIN_REFINEMENT_SCORE = 0.1
REFINEMENT_CHUNK_SIZE = 128  # boxes of each image, which bounds memory
FULL_REFINEMENT_SIZE_CELLS = 4  # a box with a shorter side covers few cells, so its refinement is scaled down


class FeatureMaps(NamedTuple):
    """A head's input for a batch of images."""

    backbone_features: Tensor  # (B, S, S, channels) from the backbone, or a packed pyramid
    aligned_features: Tensor | None = None  # (B, P, P, D) text-aligned patches, if the head uses them

    def select_images(self, indices: list[int]) -> FeatureMaps:
        rows, aligned = upload_array(indices, self.backbone_features.device, torch.long), self.aligned_features
        return FeatureMaps(self.backbone_features[rows], None if aligned is None else aligned[rows])


class Detections(NamedTuple):
    """The boxes of one image, on the CPU."""

    xyxy: Tensor  # (N, 4) normalized
    score: Tensor  # (N,)
    label: Tensor  # (N,) indices into the requested class names
    mask: Tensor  # (N, side, side) logits over each box, or (N, 0) from a head without masks

    def select_rows(self, index: Tensor) -> Detections:
        return Detections(*(values[index] for values in self))

    def apply_nms(self) -> Detections:
        """Apply per-class NMS, and sort by descending score."""
        xyxy, scores, labels = (values.numpy() for values in self[:3])
        order = np.argsort(-scores, kind="stable")
        keep_mask = compute_keep_mask(xyxy[order], labels[order], NMS_IOU_THRESHOLD)
        return self.select_rows(torch.from_numpy(order[keep_mask]))

    def to_pixel_boxes(self, image_size: tuple[int, int], names: list[str]) -> Boxes:
        boxes = Boxes.from_xyxy(
            (self.xyxy.double().numpy() * [*image_size, *image_size]).round(2),
            name=[names[index] for index in self.label.tolist()],
            score=self.score.double().numpy().round(6),
            origin="detector",
        )
        if self.mask.ndim == 3:
            encoded_masks = [
                encode_logits(*pair, image_size) for pair in zip(self.mask.numpy(), boxes.xyxy, strict=True)
            ]
            boxes = replace(boxes, mask=np.array(encoded_masks, dtype=object))
        return boxes[boxes.has_area()]


def select_top_detections(
    boxes: Tensor, scores: Tensor, min_score: float, masks: Tensor | None = None
) -> list[Detections]:
    """Threshold (B, N, C) `scores` and apply NMS. `boxes` is (B, N, 4), or (B, N, C, 4) if it is class-specific."""
    class_count, scores = scores.shape[2], scores.flatten(1)
    limits = (scores >= LOW_SCORE_THRESHOLD).sum(1) + MAX_LOW_SCORE_CANDIDATES
    counts = torch.minimum(limits, (scores >= min_score).sum(1)).tolist()
    scores, flat_indices = scores.topk(max(counts))
    box_indices = flat_indices // class_count
    xyxy = gather_rows(boxes.flatten(1, -2), box_indices if boxes.ndim == 3 else flat_indices).clamp(0, 1)
    masks = xyxy[..., :0] if masks is None else gather_rows(masks, box_indices)
    batch = [tensor.cpu() for tensor in (xyxy.float(), scores.float(), flat_indices % class_count, masks)]
    return [Detections(*(tensor[index, :count] for tensor in batch)).apply_nms() for index, count in enumerate(counts)]


def refine_boxes(boxes: Tensor, refiner: BoxRefiner, features: Tensor) -> Tensor:
    """Return the (B, N, 4) `boxes` refined on the batch's `features`."""
    sizes = compute_areas(boxes).clamp(min=0).sqrt()
    blend_weight = (sizes * features.shape[1] / FULL_REFINEMENT_SIZE_CELLS).clamp(max=1)
    refined_boxes = torch.cat([refiner(features, chunk) for chunk in boxes.split(REFINEMENT_CHUNK_SIZE, dim=1)], dim=1)
    return boxes.lerp(refined_boxes, blend_weight[..., None]).clamp(0, 1)


def refine_detections(batch: list[Detections], refiner: BoxRefiner | None, features: Tensor) -> list[Detections]:
    """Refine the boxes that reach `MIN_REFINEMENT_SCORE`, which are each image's first."""
    boxes = [xyxy.numpy()[scores.numpy() >= MIN_REFINEMENT_SCORE] for xyxy, scores, *_ in batch]
    if not refiner or not any(map(len, boxes)):
        return batch
    refined_boxes = refine_boxes(upload_padded(boxes, features.device), refiner, features).cpu()
    return [
        detections._replace(xyxy=torch.cat([refined[:count], detections.xyxy[count:]])).apply_nms()
        for detections, refined, count in zip(batch, refined_boxes, map(len, boxes), strict=True)
    ]
