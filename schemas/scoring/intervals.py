"""95% confidence intervals for a metric's value on the population that the images were sampled from.

AP on a sample is biased upward, most of all for classes with few boxes, and no resample of the same images shows
the size of that bias. So it is estimated separately, and the interval is extended by it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .bootstrap import RECALL_THRESHOLDS, ClassMatches

# A sample without a miss still allows a miss rate of 3 / box count (the "rule of three").
UNOBSERVED_ERROR_COUNT = 3
UNOBSERVED_DISAGREEMENT_COUNT = 1.5  # the same for two detectors, split between the two directions


@dataclass(frozen=True, eq=False)
class MetricEstimate:
    """A metric on a sample, with what its interval depends on."""

    value: float
    draws: np.ndarray  # its value on each half-sample; NaN where that has no ground-truth box
    bias: float
    image_count: int  # with a ground-truth box
    box_count: float  # effective: classes have equal weight, so the rare ones dominate it
    resolution: float  # AP is a step function of recall

    @classmethod
    def from_matches(
        cls, value: float, draws: np.ndarray, class_matches: Sequence[ClassMatches], ious: slice, is_ap: bool
    ) -> MetricEstimate:
        return cls(
            value,
            draws,
            bias=estimate_ap_bias(class_matches, ious) if is_ap else 0,
            image_count=len(np.unique(np.concatenate([matches.gt_image_indices for matches in class_matches]))),
            box_count=len(class_matches) ** 2 / sum(1 / len(matches.gt_image_indices) for matches in class_matches),
            resolution=is_ap / len(RECALL_THRESHOLDS) / len(class_matches) ** 0.5,
        )


def estimate_ap_bias(class_matches: Sequence[ClassMatches], ious: slice) -> float:
    """Return AP minus a leave-one-out AP, in which a true positive's precision is that of the boxes ranked above it.

    The usual precision at a true positive counts that box itself and is then interpolated, which both raise it. A
    class's first box has no box above it, so it takes the mean over all true positives, with 0.5 for such boxes.
    """
    interpolated, leave_one_out, later_recall, first_recall = np.mean(
        [matches.precision_sums[:, ious] for matches in class_matches], axis=0
    )
    first_precision = (leave_one_out + 0.5 * first_recall) / (later_recall + first_recall).clip(1e-12)
    return max(float(np.mean(interpolated - leave_one_out - first_recall * first_precision)), 0)


def compute_interval(estimate: MetricEstimate) -> list[float] | None:
    if (margin := _compute_margin(estimate, estimate.draws)) is None:
        return None
    value, error_rate = estimate.value, UNOBSERVED_ERROR_COUNT / estimate.box_count
    low = value - estimate.bias - np.hypot(margin, error_rate * value)
    return np.clip([low, value + np.hypot(margin, error_rate * (1 - value))], 0, 1).tolist()


def compute_difference_interval(first: MetricEstimate, second: MetricEstimate) -> list[float] | None:
    """Return the interval of `first` minus `second`, which share their ground truth and half-samples."""
    if (margin := _compute_margin(first, first.draws - second.draws)) is None:
        return None
    margin = np.hypot(margin, UNOBSERVED_DISAGREEMENT_COUNT / first.box_count)
    difference, bias = first.value - second.value, first.bias - second.bias
    return np.clip([difference - max(bias, 0) - margin, difference - min(bias, 0) + margin], -1, 1).tolist()


def _compute_margin(estimate: MetricEstimate, draws: np.ndarray) -> float | None:
    """Return Student's t margin. The standard deviation over half-samples is the whole sample's standard error."""
    from scipy.special import stdtrit  # slow to import

    draws = draws[~np.isnan(draws)]
    if min(estimate.image_count, len(draws)) < 2:
        return None
    return float(np.hypot(stdtrit(estimate.image_count - 1, 0.975) * draws.std(ddof=1), estimate.resolution))
