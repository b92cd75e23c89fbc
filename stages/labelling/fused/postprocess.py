"""From each box's class logits to an image's labels and candidates."""

import json
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ....models.encoders.zero_shot import compute_sigmoid
from ....schemas.box_matching import compute_nms_indices
from ....schemas.boxes import Boxes
from ....schemas.settings import LabelSettings
from ..label import MAX_CLASSES_PER_BOX, select_top_classes
from .evidence import Evidence
from .scored_boxes import ScoredBoxes
from .self_calibration import SCORE_SCALE

MAX_CANDIDATES = 300  # per image, before NMS; labels are never dropped
VOTING_IOU = 0.5


class Selection(NamedTuple):
    boxes: Boxes
    box_indices: np.ndarray  # the row of each box in the `ScoredBoxes`
    columns: np.ndarray


def vote_boxes(evidence: Evidence, logits: np.ndarray) -> np.ndarray:
    """Return (N, 4) boxes: each the mean of those that overlap it, weighted by their scores for its best class."""
    best_classes = logits.argmax(1)
    relative_scores = (logits.T[best_classes] - logits.max(1, keepdims=True)).clip(max=0) / SCORE_SCALE
    weights = (evidence.pairwise_iou > VOTING_IOU) * np.exp(relative_scores)
    return weights @ evidence.boxes.xyxy / weights.sum(1, keepdims=True, dtype=float)


def select_boxes(
    scored: ScoredBoxes, class_names: np.ndarray, thresholds: np.ndarray, settings: LabelSettings
) -> Selection:
    """Return a box for each of a candidate's top classes, after NMS. The top one is confident at its threshold."""
    is_allowed = scored.name_probabilities > 0
    logits, columns = select_top_classes(
        np.where(is_allowed, scored.logits, -1e9), min(MAX_CLASSES_PER_BOX, len(scored.classes))
    )
    scores = compute_sigmoid(logits.astype(float)).round(6)
    confident = (scores >= thresholds[scored.classes[columns]]) & (np.arange(columns.shape[1]) == 0) & (scores > 0)
    cutoff = np.sort(scores, axis=None)[-MAX_CANDIDATES:][0]
    indices, ranks = np.nonzero(confident | (scores >= max(settings.min_score, cutoff, 1e-6)))
    columns = columns[indices, ranks]
    class_indices = scored.classes[columns]
    boxes = Boxes.from_xyxy(
        scored.xyxy[indices, columns].round(2),
        name=class_names[class_indices],
        score=scores[indices, ranks],
        origin="label",
        confident=confident[indices, ranks],
        objectness=scored.objectness[indices],
        name_score=scored.name_probabilities[indices, columns].astype(float).round(6),
    )
    kept = compute_nms_indices(boxes, settings.nms_iou)
    kept = kept[boxes.has_area()[kept]]
    return Selection(boxes[kept], indices[kept], columns[kept])


def add_detector_scores(selection: Selection, scored: ScoredBoxes, detector_names: list[str]) -> Boxes:
    """Return the selected boxes, each with every detector's own score for its class."""
    logits = scored.source_logits[selection.box_indices, selection.columns]
    keys = (json.dumps(name).replace("%", "%%") for name in detector_names)
    template = "{" + ", ".join(f"{key}: %.4g" for key in keys) + "}"
    texts = [template % tuple(scores) for scores in compute_sigmoid(logits).tolist()]
    return replace(selection.boxes, detector_scores=np.array(texts, dtype=object))
