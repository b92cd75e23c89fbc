"""The metrics of one set of predictions under an evaluation protocol, with confidence intervals."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from . import fast
from .bootstrap import MIN_IMAGE_COUNT, ClassMatches, compute_weighted_metrics, sample_image_weights
from .instances import FREQUENCY_GROUPS, GroundTruth, Instances
from .intervals import MetricEstimate, compute_difference_interval, compute_interval
from .protocols import COCO, LVIS, LVIS_FIXED, EvaluationProtocol

EvaluationBackend = Callable[[GroundTruth, Instances, EvaluationProtocol], tuple[np.ndarray, np.ndarray]]
IOU_COUNT, IOU_50, IOU_75 = 10, slice(0, 1), slice(5, 6)  # thresholds run from 0.5 to 0.95


class MetricSpec(NamedTuple):
    """A metric, defined as the mean of AP or AR over a subset of the IoU thresholds and classes."""

    metric_type: Literal["AP", "AR"]
    iou: slice = slice(None)
    labels: slice | list[int] = slice(None)
    area_index: int = 0  # all, small, medium, large
    max_dets_index: int = -1

    def compute_mean(self, values: np.ndarray) -> np.ndarray:
        """Reduce (..., IoU, class) to (...). A class without ground truth is NaN, and is skipped."""
        selected = values[..., self.iou, :][..., self.labels]
        with np.errstate(invalid="ignore"):
            return np.nansum(selected, axis=(-2, -1)) / (~np.isnan(selected)).sum(axis=(-2, -1))


def _build_metric_specs(
    ground_truth: GroundTruth, protocol: EvaluationProtocol, novel: Collection[str]
) -> dict[str, MetricSpec]:
    ap, ap50, ar = MetricSpec("AP"), MetricSpec("AP", IOU_50), MetricSpec("AR")
    if protocol.conditioned:
        specs = group_specs = {"c-mAP": ap, "c-AP50": ap50, "c-AR": ar}
    else:
        group_specs = {"AP": ap, "AP50": ap50}
        recalls = {
            f"AR{max_dets}": MetricSpec("AR", max_dets_index=index - len(protocol.max_dets_thresholds))
            for index, max_dets in enumerate(protocol.max_dets_thresholds)
        }
        specs = {
            **group_specs,
            "AP75": MetricSpec("AP", IOU_75),
            **{f"AP{name}": MetricSpec("AP", area_index=area_index) for area_index, name in enumerate("sml", 1)},
            **(recalls or {"AR": ar}),
            **{f"AR{name}": MetricSpec("AR", area_index=area_index) for area_index, name in enumerate("sml", 1)},
        }
    groups = {}
    if ground_truth.federated_labels:
        for frequency_group in FREQUENCY_GROUPS:
            labels = [
                label
                for label, frequency in ground_truth.federated_labels.frequency.items()
                if frequency == frequency_group
            ]
            groups[f"{next(iter(specs))}{frequency_group}"] = ap._replace(labels=labels)
    for group in ("base", "novel") if novel else ():
        labels = [label for label, name in enumerate(ground_truth.classes) if (name in novel) == (group == "novel")]
        groups |= {f"{name}_{group}": spec._replace(labels=labels) for name, spec in group_specs.items()}
    return specs | groups


def _to_optional_float(value: Any) -> float | None:
    return None if np.isnan(value) else float(value)


class Evaluator:
    """Scores `predictions` against `ground_truth`. Metrics are in [0, 1], or None without a ground-truth box."""

    def __init__(
        self,
        ground_truth: GroundTruth,
        predictions: Instances,
        protocol: EvaluationProtocol = COCO,
        novel: Collection[str] = (),
        draws: int = 0,
        engine: EvaluationBackend = fast.compute_precision_recall,
    ) -> None:
        self.ground_truth, self.predictions = protocol.filter_instances(ground_truth, predictions)
        self.protocol, self.draws, self.engine = protocol, draws, engine
        self.metric_specs = _build_metric_specs(self.ground_truth, protocol, set(novel))

    @cached_property
    def _class_metrics(self) -> dict[str, np.ndarray]:
        """AP and AR as (IoU, class, area range, max detections)."""
        precision, recall = self.engine(self.ground_truth, self.predictions, self.protocol)
        return {
            metric_type: np.where(recall < 0, np.nan, values)
            for metric_type, values in (("AP", precision.mean(1)), ("AR", recall))
        }

    @cached_property
    def metrics(self) -> dict[str, float | None]:
        return {
            name: _to_optional_float(
                spec.compute_mean(self._class_metrics[spec.metric_type][..., spec.area_index, spec.max_dets_index])
            )
            for name, spec in self.metric_specs.items()
        }

    @property
    def ap50_by_class(self) -> dict[str, float | None]:
        return dict(
            zip(self.ground_truth.classes, map(_to_optional_float, self._class_metrics["AP"][0, :, 0, -1]), strict=True)
        )

    @cached_property
    def centered_draws(self) -> dict[str, np.ndarray]:
        """The bootstrap draws, shifted so that their median is the metric: sampling variation without its bias."""
        centered = self.compute_bootstrap_draws()
        for name, draws in centered.items():
            if not np.isnan(draws).all():
                centered[name] = (draws - np.nanmedian(draws) + self.metrics[name]).clip(0, 1)
        return centered

    @cached_property
    def matches(self) -> dict[int, ClassMatches]:
        """The matches by class index, for the classes with a non-ignored ground-truth box."""
        matches = fast.compute_matches(self.ground_truth, self.predictions, self.protocol)
        return {label: class_matches for label, class_matches in matches.items() if len(class_matches.gt_image_indices)}

    @cached_property
    def _estimates(self) -> dict[str, MetricEstimate | None]:
        estimates: dict[str, MetricEstimate | None] = {}
        for name, draws in self.compute_bootstrap_draws().items():
            metric, value, estimates[name] = self.metric_specs[name], self.metrics[name], None
            labels = np.arange(len(self.ground_truth.classes))[metric.labels].tolist()
            class_matches = [self.matches[label] for label in labels if label in self.matches]
            if value is not None and class_matches and self.ground_truth.image_count >= MIN_IMAGE_COUNT:
                estimates[name] = MetricEstimate.from_matches(
                    value, draws, class_matches, metric.iou, metric.metric_type == "AP"
                )
        return estimates

    def compute_bootstrap_draws(self) -> dict[str, np.ndarray]:
        """Return (draws,) values of each all-area metric. Evaluators with one ground truth use the same resamples."""
        matches, batches = self.matches, []
        specs = {
            name: spec for name, spec in self.metric_specs.items() if (spec.area_index, spec.max_dets_index) == (0, -1)
        }
        max_row_length = max(
            [
                IOU_COUNT * len(self.ground_truth.classes),
                *(len(class_matches.image_indices) for class_matches in matches.values()),
            ]
        )
        for weights in sample_image_weights(self.ground_truth.image_count, self.draws, max_row_length):
            ap, ar = np.full((2, len(weights), IOU_COUNT, len(self.ground_truth.classes)), np.nan)
            for label, class_matches in matches.items():
                ap[..., label], ar[..., label] = compute_weighted_metrics(class_matches, weights)
            batches.append(
                {name: spec.compute_mean(ap if spec.metric_type == "AP" else ar) for name, spec in specs.items()}
            )
        return {name: np.concatenate([batch[name] for batch in batches]) for name in specs}

    def summarize_metrics(self) -> dict[str, Any]:
        result = {**self.metrics, "AP50_by_class": self.ap50_by_class, "protocol": self.protocol.name}
        if not self.draws:
            return result
        intervals = {name: estimate and compute_interval(estimate) for name, estimate in self._estimates.items()}
        return result | {"intervals": intervals}

    def compute_difference(self, other: Evaluator) -> dict[str, Any]:
        """Return these metrics minus those of `other`, on the same ground truth, with paired intervals."""
        result: dict[str, Any] = {
            name: None if value is None else value - (other.metrics[name] or 0) for name, value in self.metrics.items()
        }
        result["protocol"] = self.protocol.name
        if self.draws:
            result["intervals"] = {name: self._compute_paired_interval(name, other) for name in self._estimates}
        return result

    def _compute_paired_interval(self, name: str, other: Evaluator) -> list[float] | None:
        first, second = self._estimates[name], other._estimates[name]
        if not (first and second):
            return None
        is_same_detector = all(
            map(np.array_equal, vars(self.predictions).values(), vars(other.predictions).values(), strict=True)
        )
        return [0.0, 0.0] if is_same_detector else compute_difference_interval(first, second)


class MultiProtocolEvaluator:
    """Evaluators for every applicable protocol: the ground truth's own, LVIS fixed AP, and the conditioned one."""

    def __init__(
        self,
        ground_truth: GroundTruth,
        predictions: Instances,
        protocol: EvaluationProtocol | None = None,
        k: int | None = None,
        **options: Any,
    ) -> None:
        primary_protocol = protocol or (LVIS if ground_truth.federated_labels else COCO)
        other_protocols = {"fixed": LVIS_FIXED} if ground_truth.federated_labels and not protocol else {}
        other_protocols |= {"conditioned": primary_protocol.to_conditioned(k)} if k else {}
        self.primary = Evaluator(ground_truth, predictions, primary_protocol, **options)
        self.secondary = {
            name: Evaluator(ground_truth, predictions, other_protocol, **options)
            for name, other_protocol in other_protocols.items()
        }

    def summarize_metrics(self) -> dict[str, Any]:
        return self.primary.summarize_metrics() | {
            name: evaluator.summarize_metrics() for name, evaluator in self.secondary.items()
        }

    def compute_difference(self, other: MultiProtocolEvaluator) -> dict[str, Any]:
        return self.primary.compute_difference(other.primary) | {
            name: evaluator.compute_difference(other.secondary[name]) for name, evaluator in self.secondary.items()
        }
