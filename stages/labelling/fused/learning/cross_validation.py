"""Fit a correction to human input, and apply as much of it to each class as cross-validation confirms."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .....models.encoders.zero_shot import compute_sigmoid
from .....schemas import rows
from .....schemas.box_matching import MATCH_IOU_THRESHOLD
from .....schemas.boxes import Boxes, compute_iou
from .....schemas.settings import LabelSettings
from ...calibrate import FOLD_COUNT
from ...thresholds import (
    MIN_CALIBRATION_BOXES,
    ClassMatches,
    compute_average_precision,
    describe_threshold,
    fit_threshold,
    match_predictions,
)
from ..postprocess import select_boxes
from ..scored_boxes import ScoredBoxes
from ..self_calibration import choose_threshold
from .human_fit import FitSamples, HumanCorrection, collect_samples, fit_edges, fit_weights
from .targets import AnnotatedImage

# Differences in AP for a class with one human box. They fall with the square root of the number of boxes.
AP_TOLERANCE, HALF_STRENGTH_TOLERANCE = 0.25, 0.1
LOW_BASELINE_AP, HIGH_BASELINE_AP = 0.2, 0.7  # of the names alone
MIN_OUTCOME_SCORE = 0.05  # lower-scoring boxes are numerous, and say nothing about the labels
AUTOMATIC_THRESHOLD_BOXES = 50  # a class's automatic threshold counts as much as this many human boxes


@dataclass(frozen=True)
class ValidatedFit:
    correction: HumanCorrection
    class_rows: list[rows.CalibrationRow]  # of every class of the run
    outcomes: dict[str, ClassMatches]  # by class: its checked boxes, scored by folds that did not see them


def list_annotated_classes(images: Iterable[rows.IngestRow], names: list[str]) -> np.ndarray:
    """Return the indices of the classes that have a human box or a verdict."""
    parts = (boxes for image in images for boxes in (image["boxes"], image.get("decisions")) if boxes)
    found = {name for boxes in parts for name in boxes.name}
    return np.flatnonzero([name in found for name in names])


def fit_with_validation(
    images: Sequence[AnnotatedImage], names: list[str], automatic_thresholds: Sequence[float], nms_iou: float
) -> ValidatedFit:
    """Fit the annotated classes, of which there must be one."""
    classes = list_annotated_classes((image.row for image in images), names)
    fitted_names, settings = [names[index] for index in classes], LabelSettings(nms_iou=nms_iou)
    class_names, zeros = np.array(names, dtype=object), np.zeros(len(names))

    def score_held_out(strengths: np.ndarray) -> list[ScoredBoxes]:
        scaled = [scale_correction(fold, strengths) for fold in folds]
        return [scaled[index % len(scaled)].apply(*image[1:]) for index, image in enumerate(images)]

    def predict_boxes(scored: ScoredBoxes) -> Boxes:
        return select_boxes(scored, class_names, zeros, settings).boxes

    def collect_outcomes(scored_images: list[ScoredBoxes]) -> dict[str, ClassMatches]:
        pairs = list(zip(images, scored_images, strict=True))
        complete = [(image.row, predict_boxes(scored)) for image, scored in pairs if image.row["complete"]]
        decisions = [score_decisions(image, scored, names) for image, scored in pairs if image.decisions]
        return add_decisions(match_predictions(fitted_names, complete), Boxes.concatenate(decisions))

    correction, folds = fit_folds(images, classes, fitted_names, FOLD_COUNT)
    baseline, half, full = (collect_outcomes(score_held_out(np.full(len(classes), value))) for value in (0, 0.5, 1))
    strengths = np.array([choose_strength(baseline[name], half[name], full[name]) for name in fitted_names])
    outcomes = {
        name: {0: baseline, 0.5: half, 1: full}[value][name]
        for name, value in zip(fitted_names, strengths, strict=True)
    }
    correction, predictions = (
        scale_correction(correction, strengths),
        list(map(predict_boxes, score_held_out(strengths))),
    )

    top_predictions = [
        (image.row, boxes[boxes.confident])
        for image, boxes in zip(images, predictions, strict=True)
        if image.row["complete"]
    ]
    matches, all_boxes, class_rows = match_predictions(names, top_predictions), Boxes.concatenate(predictions), []
    columns = {classes[column]: column for column in np.flatnonzero(strengths)}
    for index, (name, threshold) in enumerate(zip(names, automatic_thresholds, strict=True)):
        if (column := columns.get(index)) is None:
            row = fit_threshold(matches[name], threshold, AUTOMATIC_THRESHOLD_BOXES)
        else:
            # Corrected scores are probabilities, which give a steadier threshold than the few human boxes do.
            row = describe_threshold(matches[name], choose_threshold(all_boxes.score[all_boxes.name == name]), True)
            row["correction"] = correction.weights[column].tolist()
            row["edges"] = correction.edges[column].ravel().tolist()
        class_rows.append(row | {"images": matches[name].image_count})
    return ValidatedFit(correction, class_rows, outcomes)


def fit_folds(
    images: Sequence[AnnotatedImage], classes: np.ndarray, names: list[str], max_fold_count: int
) -> tuple[HumanCorrection, list[HumanCorrection]]:
    """Return the correction from all `images`, and one per fold. All folds use the same `edges`.

    Image i is left out of the fold i % len(folds), unless it is the only image.
    """
    images = [image._replace(scored=image.scored.include_classes(classes)) for image in images]
    edges = fit_edges(images, classes, names)
    samples, fold_count = collect_samples(images, classes, names, edges), min(max_fold_count, len(images))
    correction = HumanCorrection(classes, fit_weights(samples), edges)
    masks = (samples.image_indices % fold_count != fold for fold in range(fold_count) if fold_count > 1)
    folds = [replace(correction, weights=fit_weights(samples.select_rows(mask))) for mask in masks]
    return correction, folds or [correction]


def score_decisions(image: AnnotatedImage, scored: ScoredBoxes, names: list[str]) -> Boxes:
    """Return the image's decisions on its incomplete classes, each with the best score of the boxes on it."""
    columns = {names[index]: column for column, index in enumerate(scored.classes.tolist())}
    decisions = image.decisions[image.decisions.match_names(columns.keys() - set(image.row["complete"]))]
    own_columns = [columns[name] for name in decisions.name]
    iou = compute_iou(scored.xyxy[:, own_columns].transpose(2, 0, 1), decisions.xyxy.T[:, None])
    scores = (iou > MATCH_IOU_THRESHOLD) * compute_sigmoid(scored.logits[:, own_columns])
    return replace(decisions, score=scores.max(0))


def add_decisions(outcomes: dict[str, ClassMatches], decisions: Boxes) -> dict[str, ClassMatches]:
    for name, (scores, is_true, box_count, image_count) in outcomes.items():
        own = decisions[decisions.name == name]
        scores, is_true = np.concatenate([scores, own.score]), np.concatenate([is_true, own.confident])
        outcomes[name] = ClassMatches(scores, is_true, box_count + int(own.confident.sum()), image_count)
    return outcomes


def estimate_precision(scores: np.ndarray, outcomes: ClassMatches) -> float | None:
    """Return the expected precision of labels with `scores`, or None if there are none or too few `outcomes`.

    A logistic curve maps a score to its precision, so the checked boxes need not be a random sample of the labels.
    """
    is_used = outcomes.scores >= MIN_OUTCOME_SCORE
    if is_used.sum() < MIN_CALIBRATION_BOXES or not len(scores):
        return None
    logits, targets = compute_logits(outcomes.scores[is_used])[:, None], outcomes.is_true_positive[is_used, None]
    samples = FitSamples(np.zeros(len(logits)), logits[:, :0], logits, targets, np.ones_like(logits))
    ((slope_change, bias),) = fit_weights(samples)
    return float(compute_sigmoid((1 + slope_change) * compute_logits(scores) + bias).mean())


def compute_logits(probabilities: np.ndarray) -> np.ndarray:
    probabilities = probabilities.clip(1e-4, 1 - 1e-4)
    return np.log(probabilities / (1 - probabilities))


def is_worse(matches: ClassMatches, baseline: ClassMatches, tolerance: float = AP_TOLERANCE) -> bool:
    """Return whether AP falls by more than chance explains. On a few images, most small differences are chance."""
    margin = tolerance / math.sqrt(max(baseline.ground_truth_count, 1))
    return compute_average_precision(matches) < compute_average_precision(baseline) - margin


def choose_strength(baseline: ClassMatches, half: ClassMatches, full: ClassMatches) -> float:
    """Return the fraction of a class's correction to apply, from its held-out outcomes at 0, 0.5 and 1.

    Where the names already work, a few images are easily overfitted, and half of the correction is safer. Where they
    fail, there is nothing to lose, and too few boxes have been found for the folds to show a gain.
    """
    baseline_ap = compute_average_precision(baseline)
    is_no_worse = not is_worse(full, baseline, 0)
    if baseline_ap < LOW_BASELINE_AP or is_worse(baseline, full) or (baseline_ap < HIGH_BASELINE_AP and is_no_worse):
        return 1
    return 0 if is_worse(half, baseline, HALF_STRENGTH_TOLERANCE) else 0.5


def scale_correction(correction: HumanCorrection, strengths: np.ndarray) -> HumanCorrection:
    weights = correction.weights * strengths[:, None].astype(np.float32)
    return replace(correction, weights=weights, edges=correction.edges * strengths[:, None, None])
