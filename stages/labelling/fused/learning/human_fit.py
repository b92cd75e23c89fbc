"""What human boxes and verdicts teach each class: a correction of its logits, and where its boxes' edges are drawn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from .....models.encoders.zero_shot import compute_sigmoid
from ..evidence import Evidence
from ..references import ReferenceSet
from ..scored_boxes import ScoredBoxes
from .targets import AnnotatedImage, assign_targets, compute_overlaps

MIN_PRIOR_LOGIT = -9  # so that a few human boxes can restore a class that the models reject
VECTOR_SCALE, SCALAR_SCALE = 2.0, 0.15  # of the features, which sets how strongly each kind is regularized
LOG_SIZE_CENTERS = np.arange(-4.5, 0, 0.5)  # of soft bins of size, as a fraction of the image
GENERIC_LOGIT_COLUMN = 5
WEIGHT_PENALTY, BIAS_PENALTY = 1.0, 0.3
PRIOR_PENALTY = 2.0  # on the change of the names-only logit's coefficient
MAX_FIT_BOXES, MAX_FIT_ITERATIONS = 8000, 60
MIN_EDGE_IOU = 0.2
EDGE_PENALTIES = np.array([4.0, 2.0])  # of a size ratio's intercept and slope, in numbers of human boxes


class FitSamples(NamedTuple):
    """R boxes with targets for K classes."""

    image_indices: np.ndarray  # (R,)
    features: np.ndarray  # (R, F)
    priors: np.ndarray  # (R, K) names-only logits
    targets: np.ndarray  # (R, K)
    loss_weights: np.ndarray  # (R, K)

    def select_rows(self, mask: np.ndarray) -> FitSamples:
        return FitSamples(*(values[mask] for values in self))


@dataclass(frozen=True)
class HumanCorrection:
    classes: np.ndarray  # (K,) ascending class indices
    weights: np.ndarray  # (K, F + 2): of the features, of the names-only logit, and a bias. All 0 changes nothing
    edges: np.ndarray  # (K, 2, 2) for width and height: log size ratio = intercept + slope * log size

    def apply(self, scored: ScoredBoxes, features: np.ndarray) -> ScoredBoxes:
        scored = scored.include_classes(self.classes)
        columns = np.searchsorted(scored.classes, self.classes)
        logits, xyxy = scored.logits.copy(), scored.xyxy
        priors = logits[:, columns]
        corrected = _compute_logits(self.weights, features, priors.clip(min=MIN_PRIOR_LOGIT))
        logits[:, columns] = np.where(self.weights.any(1), corrected, priors)
        if self.edges.any():
            xyxy = xyxy.copy()
            xyxy[:, columns] = resize_boxes(xyxy[:, columns], self.edges, scored.image_size)
        return scored._replace(logits=logits, xyxy=xyxy)


def compute_box_features(evidence: Evidence, references: ReferenceSet | None) -> np.ndarray:
    """Return (N, F) features of the boxes that do not depend on the class."""
    sizes, (max_logits, mean_logits, support) = evidence.log_sizes + 2.3, evidence.statistics.T  # 0 at a tenth
    aspects = sizes[:, 0] - sizes[:, 1]
    scalars = [*(2 * sizes.T), *(sizes.T**2), 2 * aspects**2, max_logits, mean_logits, np.log(support)]
    scalars += [evidence.log_objectness, np.log(evidence.name_probabilities.sum(1) + 1e-3)]
    size_bins = np.exp(-4 * (evidence.log_sizes.mean(1, keepdims=True) - LOG_SIZE_CENTERS) ** 2)
    parts = [SCALAR_SCALE * np.stack(scalars, axis=1), size_bins]
    if references:  # their main components generalize as well as the whole vectors, at a tenth of the cost
        parts.append(VECTOR_SCALE * references.project_boxes(evidence))
    return np.hstack(parts, dtype=np.float32)


def get_generic_logits(features: np.ndarray) -> np.ndarray:
    """Return the (N,) best logit of the detectors over generic prompts, which `compute_box_features` has stored."""
    return features[:, GENERIC_LOGIT_COLUMN] / SCALAR_SCALE


def resize_boxes(xyxy: np.ndarray, edges: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Return (N, K, 4) `xyxy`, each class's resized about their centers by its (2, 2) row of `edges`."""
    # NumPy is slow over a last axis of length 2, so the boxes become the last axis: (4, K, N).
    corners, size = np.ascontiguousarray(xyxy.T), np.reshape(image_size, (2, 1, 1))
    sizes, (intercepts, slopes) = corners[2:] - corners[:2], edges.T[..., None]
    margins = sizes / 2 * np.expm1(intercepts + slopes * np.log(sizes / size))
    return np.concatenate([np.maximum(corners[:2] - margins, 0), np.minimum(corners[2:] + margins, size)]).T


def _compute_logits(weights: np.ndarray, features: np.ndarray, priors: np.ndarray) -> np.ndarray:
    return features @ weights[:, :-2].T + priors * (1 + weights[:, -2]) + weights[:, -1]


def fit_edges(images: Sequence[AnnotatedImage], classes: np.ndarray, names: list[str]) -> np.ndarray:
    """Return the (K, 2, 2) `edges` of the K classes, which have the indices `classes` and the names `names`."""
    return np.stack([_fit_class_edges(images, *pair) for pair in zip(classes, names, strict=True)])


def _fit_class_edges(images: Sequence[AnnotatedImage], class_index: int, name: str) -> np.ndarray:
    """Regress each human box's size on that of the boxes near it, of which the best-scoring count most."""
    parts = []
    for row, scored, _ in images:
        # A box that a verdict accepted was drawn by a model, so only complete classes count.
        if name in row["complete"] and (is_own := (row["boxes"].name == name) & ~row["boxes"].crowd).any():
            boxes, xyxy = row["boxes"][is_own], scored.xyxy[:, np.searchsorted(scored.classes, class_index)]
            iou = compute_overlaps(xyxy, boxes)
            weights = (iou >= MIN_EDGE_IOU) * iou**2 * compute_sigmoid(scored.logits.max(1, keepdims=True))
            weights /= weights.sum(0) + 1e-30
            indices, human_indices = weights.nonzero()
            sizes = xyxy[indices, 2:] - xyxy[indices, :2]
            ratios = np.log(boxes.xywh[human_indices, 2:] / sizes)
            parts.append((np.log(sizes / scored.image_size), ratios, weights[indices, human_indices]))
    edges = np.zeros((2, 2))
    if parts:
        log_sizes, ratios, weights = map(np.concatenate, zip(*parts, strict=True))
        means = weights @ log_sizes / (weights.sum() + 1e-30)
        edges[:, 1] = (
            weights @ ((log_sizes - means) * ratios) / (weights @ (log_sizes - means) ** 2 + EDGE_PENALTIES[1])
        )
        edges[:, 0] = weights @ ratios / (weights.sum() + EDGE_PENALTIES[0]) - edges[:, 1] * means
    return edges


def collect_samples(
    images: Sequence[AnnotatedImage], classes: np.ndarray, names: list[str], edges: np.ndarray
) -> FitSamples:
    """Return the boxes that have a target, or about `MAX_FIT_BOXES` of them."""
    parts = []
    for index, image in enumerate(images):
        scored, columns = image.scored, np.searchsorted(image.scored.classes, classes)
        xyxy = resize_boxes(scored.xyxy[:, columns], edges, scored.image_size)
        targets, weights = assign_targets(image, xyxy, names)
        priors, kept = scored.logits[:, columns].clip(min=MIN_PRIOR_LOGIT), np.flatnonzero(weights.any(1))
        parts.append((np.full(len(kept), index), image.features[kept], priors[kept], targets[kept], weights[kept]))
    samples = FitSamples(*map(np.concatenate, zip(*parts, strict=True)))
    if len(samples.priors) <= MAX_FIT_BOXES:
        return samples
    # Importance sampling bounds the cost: boxes that match a human box or score high are the likeliest to be kept.
    importance = np.maximum(samples.targets, compute_sigmoid(samples.priors)).max(1) + 0.05
    probabilities = (importance * MAX_FIT_BOXES / importance.sum()).clip(max=1)
    is_kept = np.random.default_rng(0).random(len(importance)) < probabilities
    return samples._replace(loss_weights=samples.loss_weights / probabilities[:, None]).select_rows(is_kept)


def fit_weights(samples: FitSamples) -> np.ndarray:
    """Fit one logistic regression per class, with the names-only logit as its offset."""
    from scipy.optimize import minimize  # slow to import, and only a run with human input needs it

    _, features, priors, targets, loss_weights = samples
    class_count, center = priors.shape[1], features.sum(0) / np.float32(max(len(features), 1))
    features, priors = features - center, priors.astype(np.float32)
    penalties = np.array([*[WEIGHT_PENALTY] * len(center), PRIOR_PENALTY, BIAS_PENALTY])

    def compute_loss_and_gradient(flat_weights: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat_weights.reshape(class_count, -1)
        logits = _compute_logits(weights.astype(np.float32), features, priors)
        softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))  # `logaddexp` is not vectorized
        loss = (loss_weights * (softplus - targets * logits)).sum(dtype=float) + (penalties * weights**2).sum()
        errors = loss_weights * (np.exp(logits - softplus) - targets)
        gradient = np.column_stack([errors.T @ features, (errors * priors).sum(0), errors.sum(0)])
        return loss, (gradient + 2 * penalties * weights).ravel()

    initial_weights, options = np.zeros(class_count * len(penalties)), {"maxiter": MAX_FIT_ITERATIONS, "ftol": 1e-5}
    # NumPy's and SciPy's thread pools would spin against each other, on products too small to gain from either.
    with threadpool_limits(1, "blas"):
        result = minimize(compute_loss_and_gradient, initial_weights, jac=True, method="L-BFGS-B", options=options)
    weights = result.x.reshape(class_count, -1)
    weights[:, -1] -= weights[:, :-2] @ center
    return weights.astype(np.float32)
