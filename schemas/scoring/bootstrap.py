"""The half-sample bootstrap over images. Matching stays within an image, so a draw only reweights the matches.

Drawing with replacement would understate the variance of a class with one or two boxes by about 40%.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

BOOTSTRAP_SAMPLE_COUNT = 500
MIN_IMAGE_COUNT = 10  # fewer give a poor estimate of the variance, and one gives a zero-width interval
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
MAX_ARRAY_ELEMENTS = 4_000_000  # in one temporary array


@dataclass(frozen=True, eq=False)
class ClassMatches:
    """The predictions of one class, by descending score, matched to the ground truth."""

    image_indices: np.ndarray  # (N,)
    is_true_positive: np.ndarray  # (IoU, N)
    is_ignored: np.ndarray  # (IoU, N) neither a true nor a false positive
    gt_image_indices: np.ndarray  # the image of each non-ignored ground-truth box

    @cached_property
    def precision_sums(self) -> np.ndarray:
        """(4, IoU) sums over the true positives, divided by the number of ground-truth boxes.

        The rows sum: the interpolated precision; the precision of the boxes ranked above; 1 for each true positive
        below rank 1; and 1 for each at rank 1.
        """
        tp_count, rank = self.is_true_positive.cumsum(1), (~self.is_ignored).cumsum(1)
        interpolated = np.maximum.accumulate((tp_count / rank.clip(1))[:, ::-1], axis=1)[:, ::-1]
        terms = interpolated, (tp_count - 1) / (rank - 1).clip(1), rank > 1, rank == 1
        return np.array([term.sum(1, where=self.is_true_positive) for term in terms]) / len(self.gt_image_indices)


def sample_image_weights(image_count: int, draw_count: int, max_row_length: int) -> Iterator[np.ndarray]:
    """Yield (draw, image) batches with 1 for a random half of the images. The fixed seed pairs evaluations."""
    rng, batch_size = np.random.default_rng(0), max(MAX_ARRAY_ELEMENTS // max(image_count, max_row_length), 1)
    for start in range(0, draw_count, batch_size):
        yield np.array(
            [rng.permutation(image_count) % 2 for _ in range(min(batch_size, draw_count - start))], dtype=np.int32
        )


def compute_weighted_metrics(matches: ClassMatches, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (draw, IoU) AP and recall for (draw, image) `weights`; NaN where a draw has no ground truth."""
    gt_count = weights[:, matches.gt_image_indices].sum(1, keepdims=True)
    ap, recall = np.zeros((2, len(weights), len(matches.is_true_positive)))
    box_weights = weights[:, matches.image_indices]
    ranks = box_weights.cumsum(1, dtype=np.int32)
    for iou_index, (is_tp, is_ignored) in enumerate(zip(matches.is_true_positive, matches.is_ignored, strict=True)):
        # Precision peaks at true positives, so the curve is needed only there.
        tp_indices, ignored_indices = np.flatnonzero(is_tp), np.flatnonzero(is_ignored)
        if not len(tp_indices):
            continue
        tp_count, detection_count = box_weights[:, tp_indices].cumsum(1), ranks[:, tp_indices]
        if len(ignored_indices):
            ignored_count = np.pad(box_weights[:, ignored_indices].cumsum(1), ((0, 0), (1, 0)))
            detection_count = detection_count - ignored_count[:, np.searchsorted(ignored_indices, tp_indices)]
        envelope = np.maximum.accumulate((tp_count / detection_count.clip(1))[:, ::-1], axis=1)[:, ::-1]
        recall_curve = tp_count / gt_count.clip(1)
        # The number of recall thresholds that each true positive crosses.
        threshold_counts = np.diff(np.searchsorted(RECALL_THRESHOLDS, recall_curve, side="right"), prepend=0)
        ap[:, iou_index] = (envelope * threshold_counts).sum(1) / len(RECALL_THRESHOLDS)
        recall[:, iou_index] = recall_curve[:, -1]
    return np.where(gt_count > 0, ap, np.nan), np.where(gt_count > 0, recall, np.nan)


def compute_percentile_interval(draws: np.ndarray) -> list[float] | None:
    """Return the 2.5th and 97.5th percentiles of the `draws` that are not NaN."""
    valid_draws = draws[~np.isnan(draws)]
    return np.percentile(valid_draws, [2.5, 97.5]).tolist() if len(valid_draws) else None
