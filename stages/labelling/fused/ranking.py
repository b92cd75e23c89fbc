"""The fused score of each box and class: a linear function of the sources' scores and of the box's context."""

import numpy as np

from .evidence import Evidence, compute_margins
from .references import ReferenceSet

MAX_CLASSES_PER_IMAGE = 24  # of a larger vocabulary, only the classes with the best boxes in an image are scored
MIN_CONTAINED_FRACTION = 0.8

# Fitted for AP50 by benchmarks/fit_fusion.py, on training images only. docs/labelling.md describes each feature.
FEATURE_WEIGHTS = {
    "log_score": 0.94,
    "detector_margin": -0.13,
    "generic_max_logit": 0.11,
    "generic_mean_logit": -0.27,
    "log_objectness": 0.14,
    "log_support": 0.16,
    "log_size": 0.24,
    "container_margin": -0.25,
    "class_gap": 0.29,
    "image_gap": 0.32,
    "neighbor_score": 0.41,
    "neighbor_margin": 0.26,
    "neighbor_class": 0.2,
    "prototype_similarity": 1.68,
    "size_deviation": -0.66,
    "centered_detector_margin": 0.18,
    "centered_name_margin": 0.42,
}


def select_classes(evidence: Evidence) -> np.ndarray:
    """Return the ascending indices of the classes to score in an image that has boxes."""
    return np.sort(np.argsort(-evidence.log_scores.max(0), kind="stable")[:MAX_CLASSES_PER_IMAGE])


def compute_features(evidence: Evidence, references: ReferenceSet | None, classes: np.ndarray) -> dict[str, np.ndarray]:
    """Return features by name, each broadcastable to (N, len(classes))."""
    log_scores = evidence.log_scores[:, classes]
    max_logits, mean_logits, support = evidence.statistics.T[:, :, None]
    return {
        "log_score": log_scores,
        "detector_margin": compute_margins(evidence.detector_logits[:, classes], -4, 3),
        "generic_max_logit": max_logits,
        "generic_mean_logit": mean_logits,
        "log_objectness": evidence.log_objectness[:, None],
        "log_support": np.log(support),
        "log_size": evidence.log_sizes.mean(1, keepdims=True),
        "container_margin": compute_container_margins(evidence, log_scores),
        "class_gap": (log_scores - log_scores.max(0)).clip(min=-8),
        "image_gap": (log_scores - log_scores.max()).clip(min=-8),
    } | (references.compare_boxes(evidence, classes) if references else {})


def compute_ranking_scores(evidence: Evidence, references: ReferenceSet | None, classes: np.ndarray) -> np.ndarray:
    """Return (N, len(classes)) scores, which are comparable within a class."""
    features = compute_features(evidence, references, classes)
    return np.asarray(sum(FEATURE_WEIGHTS[name] * values for name, values in features.items()))


def compute_container_margins(evidence: Evidence, log_scores: np.ndarray) -> np.ndarray:
    """Return, in [-4, 4], by how much the best much larger box around each box outscores it for the same class.

    It is high for a part of an object. Classes that nest, such as a hat and its wearer, do not affect each other.
    """
    iou, areas = evidence.pairwise_iou, evidence.boxes.xywh[:, 2:].prod(1).astype(np.float32)
    is_inside = (iou * (areas[:, None] + areas) > MIN_CONTAINED_FRACTION * areas[:, None] * (1 + iou)) & (iou <= 0.5)
    inner, outer = is_inside.nonzero()
    container_scores = np.full_like(log_scores, -np.inf)
    if len(inner):
        indices, starts = np.unique(inner, return_index=True)
        container_scores[indices] = np.maximum.reduceat(log_scores[outer], starts)
    return (container_scores - log_scores).clip(-4, 4)
