"""Fit a score threshold for each class to human boxes."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from ...schemas.box_matching import match_boxes
from ...schemas.boxes import Boxes
from ...schemas.rows import CalibrationRow, IngestRow
from ...schemas.settings import DEFAULT_THRESHOLD

MIN_CALIBRATION_BOXES = 5  # a class with fewer human boxes keeps the default threshold


class ClassMatches(NamedTuple):
    """One class's predictions on the images where it is fully annotated and has no crowd box."""

    scores: np.ndarray
    is_true_positive: np.ndarray
    ground_truth_count: int
    image_count: int = 0


def match_predictions(classes: list[str], predictions: list[tuple[IngestRow, Boxes]]) -> dict[str, ClassMatches]:
    scores, true_positives = defaultdict[str, list[float]](list), defaultdict[str, list[bool]](list)
    image_counts, box_counts = Counter[str](), Counter[str]()
    for image, boxes in predictions:
        ground_truth = image["boxes"]
        evaluated_names = set(image["complete"]) - set(ground_truth.name[ground_truth.crowd])
        image_counts.update(evaluated_names)
        box_counts.update(name for name in ground_truth.name if name in evaluated_names)
        is_matched = match_boxes(boxes, ground_truth) >= 0
        for name, score, is_true_positive in zip(boxes.name, boxes.score, is_matched, strict=True):
            if name in evaluated_names:
                scores[name].append(score)
                true_positives[name].append(is_true_positive)
    return {
        name: ClassMatches(
            np.array(scores[name]), np.array(true_positives[name], dtype=bool), box_counts[name], image_counts[name]
        )
        for name in classes
    }


def compute_average_precision(matches: ClassMatches) -> float:
    """Return the mean, over the human boxes, of the precision at which each is found."""
    is_true_positive = matches.is_true_positive[np.argsort(-matches.scores, kind="stable")]
    precisions = is_true_positive.cumsum() / np.arange(1, len(is_true_positive) + 1)
    return float(precisions[is_true_positive].sum()) / max(matches.ground_truth_count, 1)


def fit_thresholds(classes: list[str], predictions: list[tuple[IngestRow, Boxes]]) -> dict[str, CalibrationRow]:
    return {
        name: fit_threshold(matches) | {"images": matches.image_count}
        for name, matches in match_predictions(classes, predictions).items()
    }


def fit_threshold(matches: ClassMatches, default: float = DEFAULT_THRESHOLD, default_weight: int = 0) -> CalibrationRow:
    """Return the threshold with the highest F1 for one class's predictions, and its precision and recall.

    It is averaged with `default`, which counts as much as `default_weight` human boxes.
    """
    (scores, is_true_positive, ground_truth_count, _), threshold = matches, default
    if is_fitted := bool(ground_truth_count >= MIN_CALIBRATION_BOXES and is_true_positive.any()):
        order = np.argsort(-scores, kind="stable")
        best_rank = (np.cumsum(is_true_positive[order]) / (np.arange(1, len(order) + 1) + ground_truth_count)).argmax()
        last_score = scores[order[best_rank]]
        next_score = scores[order[best_rank + 1]] if best_rank + 1 < len(order) else min(last_score, default)
        threshold = float(last_score + next_score) / 2
        threshold += (default - threshold) * default_weight / (default_weight + ground_truth_count)
    return describe_threshold(matches, threshold, is_fitted)


def describe_threshold(matches: ClassMatches, threshold: float, is_fitted: bool) -> CalibrationRow:
    scores, is_true_positive, ground_truth_count, _ = matches
    kept_matches = is_true_positive[scores >= threshold]
    return {
        "threshold": round(threshold, 6),
        "fitted": is_fitted,
        "precision": float(kept_matches.mean()) if len(kept_matches) else None,
        "recall": int(kept_matches.sum()) / ground_truth_count if ground_truth_count else None,
        "boxes": ground_truth_count,
    }
