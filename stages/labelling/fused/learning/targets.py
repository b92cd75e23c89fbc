"""The training targets that human boxes and verdicts give an image's stored boxes."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .....schemas import rows
from .....schemas.boxes import Boxes, compute_iou
from .....schemas.records import read_rows
from .....schemas.samples import NO_BOXES
from ..scored_boxes import ScoredBoxes, parse_fusion_row

TARGET_IOU_RANGE = 0.4, 0.8  # in a complete class, a box's target rises from 0 to 1 over this range of IoU
# In an incomplete class, the boxes that overlap a human box or a rejected one by this much share the second weight.
MIN_DECIDED_IOU, DECISION_WEIGHT = 0.6, 1.5
# A box that overlaps an object this little is usually a part of it or a group, so it is a weak negative.
PARTIAL_IOU_RANGE, PARTIAL_WEIGHT = (0.1, 0.4), 0.2


class AnnotatedImage(NamedTuple):
    row: rows.IngestRow
    scored: ScoredBoxes  # N boxes, from the class names alone
    features: np.ndarray  # (N, F)

    @property
    def decisions(self) -> Boxes:
        return self.row.get("decisions") or NO_BOXES


def read_annotated_images(path: Path, images: Iterable[rows.IngestRow]) -> list[AnnotatedImage]:
    """Return those of `images` that have boxes, with their scores from the result of `fuse` at `path`."""
    images_by_id = {image["id"]: image for image in images}
    fusion_rows = (row for row in read_rows(path, ids=images_by_id) if len(row["boxes"]))
    return [AnnotatedImage(images_by_id[row["id"]], *parse_fusion_row(row)) for row in fusion_rows]


def compute_overlaps(xyxy: np.ndarray, boxes: Boxes) -> np.ndarray:
    """Return the (N, M) IoU of (N, 4) `xyxy` with M `boxes`."""
    return compute_iou(xyxy.T[:, :, None], boxes.xyxy.T[:, None])


def assign_targets(image: AnnotatedImage, xyxy: np.ndarray, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return (N, K) targets in [0, 1] and loss weights, for the (N, K, 4) boxes of the K classes `names`."""
    boxes, decisions, complete = image.row["boxes"], image.decisions, set(image.row["complete"])
    # Crowds and rejected boxes join the objects, so that one IoU matrix serves all three.
    annotations = Boxes.concatenate([boxes, decisions[~decisions.confident]])
    is_object = annotations.confident & ~annotations.crowd
    iou = compute_iou(xyxy.transpose(2, 1, 0)[..., None], annotations.xyxy.T[:, None, None])  # (K, N, M)
    is_own = (annotations.name == np.array(names, dtype=object)[:, None])[:, None]  # (K, 1, M)
    best_iou = (iou * (is_own & is_object)).max(2, initial=0)

    shares = (iou >= MIN_DECIDED_IOU) * iou**2
    shares *= DECISION_WEIGHT / shares.sum(1, keepdims=True).clip(min=1e-12)
    positives = (shares * (is_own & is_object)).max(2, initial=0)
    negatives = (shares * np.where(is_own, ~annotations.confident, is_object)).max(2, initial=0)
    is_partial = (best_iou > PARTIAL_IOU_RANGE[0]) & (best_iou < PARTIAL_IOU_RANGE[1])
    weights = np.where(positives > 0, positives, np.maximum(negatives, PARTIAL_WEIGHT * is_partial))

    lower, upper = TARGET_IOU_RANGE
    is_in_crowd = ((iou > 0) & is_own & annotations.crowd).any(2)
    is_complete = np.array([name in complete for name in names])[:, None] & ~is_in_crowd
    targets = np.where(is_complete, ((best_iou - lower) / (upper - lower)).clip(0, 1), positives > 0)
    return targets.T.astype(np.float32), np.where(is_complete, 1, weights).T.astype(np.float32)
