"""Choose what to ask a person about: by uncertainty, by disagreement between the labellers, and by diversity."""

import numpy as np

from .....models.encoders.zero_shot import compute_sigmoid
from .....schemas.box_matching import MATCH_IOU_THRESHOLD, compute_nms_indices
from .....schemas.boxes import Boxes
from ..evidence import normalize_rows
from ..postprocess import Selection
from ..scored_boxes import ScoredBoxes
from .human_fit import get_generic_logits

DISAGREEMENT_WEIGHT = 2  # a box that the two models rank at opposite ends counts 1 + this times as much
MAX_CANDIDATES = 4000
OTHER_CLASS_EXPONENT, MAX_UNEXPLAINED_PER_IMAGE = 4, 50


def compute_priorities(probabilities: np.ndarray, detector_scores: np.ndarray, name_scores: np.ndarray) -> np.ndarray:
    """Return how much a verdict on each of N boxes of one class is expected to teach. All arguments are (N,)."""
    detector_ranks, name_ranks = (scores.argsort().argsort() for scores in (detector_scores, name_scores))
    disagreement = np.abs(detector_ranks - name_ranks) / max(len(probabilities), 1)
    return probabilities * (1 - probabilities) * (1 + DISAGREEMENT_WEIGHT * disagreement)


def select_unexplained_boxes(scored: ScoredBoxes, features: np.ndarray, class_index: int, name: str) -> Selection:
    """Return an image's likeliest objects that no other class explains, for one of `scored.classes`."""
    column, probabilities = int(np.searchsorted(scored.classes, class_index)), compute_sigmoid(scored.logits)
    other_probabilities = np.delete(probabilities, column, axis=1).max(1, initial=0)
    scores = compute_sigmoid(get_generic_logits(features)) * (1 - other_probabilities) ** OTHER_CLASS_EXPONENT
    boxes = Boxes.from_xyxy(scored.xyxy[:, column].round(2), name=name, score=scores, origin="label", confident=False)
    indices = compute_nms_indices(boxes, MATCH_IOU_THRESHOLD)
    indices = indices[boxes.has_area()[indices]][:MAX_UNEXPLAINED_PER_IMAGE]
    return Selection(boxes[indices], indices, np.full(len(indices), column))


def select_diverse(priorities: np.ndarray, features: np.ndarray, known_features: np.ndarray, count: int) -> list[int]:
    """Return up to `count` indices, greedily by priority times the distance to what is chosen or known already.

    `priorities` is (N,), `features` is (N, F) and `known_features` is (M, F).
    """
    if not len(priorities):
        return []
    indices, center = np.argsort(-priorities, kind="stable")[: max(MAX_CANDIDATES, count)], features.mean(0)
    remaining, vectors = priorities[indices].astype(float), normalize_rows(features[indices] - center)
    similarities = (vectors @ normalize_rows(known_features - center).T).max(1, initial=0)
    chosen = []
    for _ in range(min(count, len(indices))):
        best = int(np.argmax(remaining * (1.001 - similarities)))  # above 1, so that duplicates keep their order
        chosen.append(int(indices[best]))
        remaining[best], similarities = -np.inf, np.maximum(similarities, vectors @ vectors[best])
    return chosen
