"""Zero-shot classification of region embeddings, in NumPy float32 so that relabelling does not import torch.

All prompts share one softmax, and a class's probability is the sum of its prompts' probabilities.
"""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

LOGIT_SCALE = 85  # multiplies cosine similarities
# An example crop raises its class's logit above this similarity, which is the 90th percentile of unrelated pairs.
MIN_EXAMPLE_SIMILARITY = 0.65
EXAMPLE_LOGIT_SCALE = 30
MIN_LOGIT = -8  # applied before a correction, so that a few human boxes can restore a class that the encoder rejects
MIN_PROBABILITY = 1e-20  # keeps the logit of a class without prompts finite
MAX_BATCH_ELEMENTS = 2**23  # regions times prompts in one matrix product (32 MiB), unless one image has more
WEIGHT_PENALTY, BIAS_PENALTY = 0.05, 0.1  # the L2 coefficients of a correction
MAX_FIT_ITERATIONS = 100


class LogitCorrection(NamedTuple):
    """An affine term that is added to K of the C + 1 logits. It is fitted to human boxes."""

    class_indices: np.ndarray  # (K,)
    weights: np.ndarray  # (D + 1, K); the last row is the bias

    def correct_logits(self, logits: np.ndarray, region_embeddings: np.ndarray) -> np.ndarray:
        corrected = logits.copy()
        corrected[:, self.class_indices] = (
            logits[:, self.class_indices].clip(min=MIN_LOGIT) + region_embeddings @ self.weights[:-1] + self.weights[-1]
        )
        return corrected


class ClassGroups(NamedTuple):
    """The indices that sort items by class, so that `ufunc.reduceat` can reduce each class's items."""

    order: np.ndarray
    class_indices: np.ndarray  # of the classes that have an item
    starts: np.ndarray  # of each of those classes in `order`

    @classmethod
    def from_class_indices(cls, class_indices: np.ndarray) -> Self:
        order = np.argsort(class_indices, kind="stable")
        return cls(order, *np.unique(class_indices[order], return_index=True))


@dataclass
class ZeroShotClassifier:
    """A classifier of C classes. Class index C is the background, which includes distractors and look-alikes."""

    class_count: int
    prompt_embeddings: np.ndarray  # (K, D)
    logit_penalties: np.ndarray  # (K,) subtracted from the prompts' logits
    prompt_class_indices: np.ndarray  # (K,)
    example_embeddings: np.ndarray  # (E, D)
    example_class_indices: np.ndarray  # (E,)
    min_example_similarity: float = MIN_EXAMPLE_SIMILARITY
    example_logit_scale: float = EXAMPLE_LOGIT_SCALE
    correction: LogitCorrection | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._prompts = ClassGroups.from_class_indices(self.prompt_class_indices)
        self._examples = ClassGroups.from_class_indices(self.example_class_indices)
        self._sorted_weights = self.prompt_embeddings[self._prompts.order].astype(np.float32, copy=False)
        self._sorted_weights *= LOGIT_SCALE
        self._sorted_penalties = self.logit_penalties[self._prompts.order].astype(np.float32)
        self._sorted_examples = self.example_embeddings[self._examples.order].astype(np.float32)

    def with_correction(self, correction: LogitCorrection | None) -> Self:
        """Return a classifier that applies `correction` and shares this one's arrays."""
        classifier = copy(self)
        classifier.correction = correction
        return classifier

    def compute_logits(self, region_embeddings: np.ndarray) -> np.ndarray:
        """Return (N, C + 1) logits for (N, D) embeddings."""
        region_embeddings = region_embeddings.astype(np.float32, copy=False)
        scores = region_embeddings @ self._sorted_weights.T
        scores -= self._sorted_penalties
        scores -= scores.max(1, keepdims=True)
        probabilities = np.add.reduceat(np.exp(scores, out=scores), self._prompts.starts, axis=1)
        probabilities /= probabilities.sum(1, keepdims=True)
        if len(self._prompts.starts) <= self.class_count:  # some class has no prompt
            sums, probabilities = probabilities, np.zeros((len(scores), self.class_count + 1), np.float32)
            probabilities[:, self._prompts.class_indices] = sums
        logits = np.log(probabilities.clip(min=MIN_PROBABILITY, out=probabilities), out=probabilities)
        if len(self._sorted_examples):
            similarities = region_embeddings @ self._sorted_examples.T
            margins = np.maximum.reduceat(similarities, self._examples.starts, axis=1) - self.min_example_similarity
            logits[:, self._examples.class_indices] += self.example_logit_scale * margins.clip(min=0)
        return logits if self.correction is None else self.correction.correct_logits(logits, region_embeddings)

    def iterate_logits(self, embeddings_per_image: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield `compute_logits` of each image's embeddings. Consecutive images share one matrix product."""
        max_regions = MAX_BATCH_ELEMENTS // max(*self.prompt_embeddings.shape, len(self.example_embeddings))
        for batch in _iterate_batches(embeddings_per_image, max_regions):
            logits = self.compute_logits(np.concatenate(batch, dtype=np.float32))
            yield from np.split(logits, np.cumsum([len(embeddings) for embeddings in batch])[:-1])


def _iterate_batches(arrays: Iterable[np.ndarray], max_rows: int) -> Iterator[list[np.ndarray]]:
    """Yield runs of consecutive `arrays` with at most `max_rows` rows in total. A longer array is yielded alone."""
    batch, row_count = [], 0
    for array in arrays:
        if batch and row_count + len(array) > max_rows:
            yield batch
            batch, row_count = [], 0
        batch.append(array)
        row_count += len(array)
    if batch:
        yield batch


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of each row. `scipy.special` has one, but is slow to import."""
    return _compute_softmax_and_logsumexp(logits)[0]


def _compute_softmax_and_logsumexp(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    maxima = logits.max(1, keepdims=True)
    probabilities = np.exp(logits - maxima)
    sums = probabilities.sum(1, keepdims=True)
    probabilities /= sums
    return probabilities, (maxima + np.log(sums))[:, 0]


def fit_correction(
    logits: np.ndarray,
    region_embeddings: np.ndarray,
    target_mask: np.ndarray,
    sample_weights: np.ndarray,
    trainable_mask: np.ndarray,
) -> LogitCorrection:
    """Fit a correction to the columns of (N, C + 1) `logits` that are true in (C + 1,) `trainable_mask`.

    The loss of a region is the negative log of the total probability of its true columns in (N, C + 1) `target_mask`.
    A region that matches a human box has one such column; any other has every class that is not fully annotated.
    """
    from scipy.optimize import minimize  # slow to import, and only a run with human boxes needs it

    features = region_embeddings.astype(np.float32)
    center, columns = features.mean(0), np.flatnonzero(trainable_mask)
    features -= center
    scale = max(np.linalg.norm(features, axis=1).mean(), np.float32(1e-6))
    features = np.hstack([features / scale, np.ones((len(features), 1), np.float32)])
    penalties = np.array([*[WEIGHT_PENALTY] * len(center), BIAS_PENALTY])[:, None]
    initial_logits = np.where(trainable_mask, logits.clip(min=MIN_LOGIT), logits).astype(np.float32)
    sample_weights, total_weight = sample_weights.astype(np.float32), sample_weights.sum(dtype=np.float64)

    def compute_loss_and_gradient(flat_parameters: np.ndarray) -> tuple[float, np.ndarray]:
        parameters, corrected = flat_parameters.reshape(-1, len(columns)), initial_logits.copy()
        corrected[:, columns] += features @ parameters.astype(np.float32)
        probabilities, log_total = _compute_softmax_and_logsumexp(corrected)
        targets, log_target_total = _compute_softmax_and_logsumexp(np.where(target_mask, corrected, -np.inf))
        loss = (log_total - log_target_total).astype(np.float64) @ sample_weights + (penalties * parameters**2).sum()
        logit_gradient = (probabilities - targets)[:, columns] * sample_weights[:, None]
        gradient = features.T @ logit_gradient + 2 * penalties * parameters
        return loss / total_weight, gradient.ravel() / total_weight

    initial_parameters = np.zeros(len(penalties) * len(columns))
    options = {"maxiter": MAX_FIT_ITERATIONS, "gtol": 1e-7, "ftol": 3e-8}  # the loss has float32 precision
    result = minimize(compute_loss_and_gradient, initial_parameters, jac=True, method="L-BFGS-B", options=options)
    parameters = result.x.reshape(-1, len(columns))
    weights = parameters[:-1] / scale  # for embeddings that are neither centered nor scaled
    return LogitCorrection(columns, np.vstack([weights, parameters[-1] - center @ weights], dtype=np.float32))
