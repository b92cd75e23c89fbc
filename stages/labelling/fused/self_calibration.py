"""Probabilities and a threshold for each class, from the scores of unlabelled images alone."""

from typing import NamedTuple

import numpy as np

from ....models.encoders.zero_shot import compute_softmax

# Fitted by benchmarks/fit_fusion.py: the logit of a box is `SCORE_SCALE * score + offset` for its class's offset.
SCORE_SCALE = 0.6
OFFSET_WEIGHTS = (-0.3, 1.0, 1.58)  # of `compute_class_statistics`
MIN_THRESHOLD = 0.2  # so that a class whose best boxes are all improbable gets no label
MIN_LOG_FOREGROUND = -6


class ClassScores(NamedTuple):
    """The boxes of one class in the sample, after NMS."""

    scores: np.ndarray
    log_foreground: np.ndarray  # the log of the encoder's probability that each box shows any of the classes


def compute_class_statistics(boxes: ClassScores) -> np.ndarray:
    """Return the score and the log foreground probability of a class's best boxes, and a constant 1.

    In an unfamiliar domain every score is low, so the best boxes set the scale. The best boxes of an absent class
    score low too, but the encoder then recognizes them as something else.
    """
    if not len(boxes.scores):
        return np.array([0, 0, 1.0])
    weights = compute_softmax(boxes.scores[None].astype(float))[0]
    return np.array([weights @ boxes.scores, weights @ boxes.log_foreground.clip(min=MIN_LOG_FOREGROUND), 1])


def choose_threshold(probabilities: np.ndarray) -> float:
    """Return the threshold with the best expected F1, which for calibrated `probabilities` is half of that F1."""
    true_positives = np.sort(probabilities)[::-1].cumsum()
    half_f1 = true_positives / (np.arange(1, len(probabilities) + 1) + probabilities.sum())
    return round(float(half_f1.max(initial=MIN_THRESHOLD)), 6)
