"""The best boxes of a sample of the source, with which every box is compared. No human box is used.

The models err on single boxes, but objects of one class in one data set resemble each other.
"""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ....models.encoders.zero_shot import compute_softmax
from ....schemas.rows import StoredArray
from .evidence import MIN_LOG_PROBABILITY, Evidence, compute_margins, normalize_rows

MAX_REFERENCES, REFERENCES_PER_IMAGE = 2048, 20
MAX_SCORE_ELEMENTS = 2**22  # references times classes, which bounds the memory for a very large vocabulary
MAX_CANDIDATES_PER_IMAGE = 60
CLASS_BALANCE_EXPONENT = 0.5  # the n-th best box of a class competes with its score divided by n to this power
COMPONENT_COUNT = 48  # principal components of each source's vectors
NEIGHBOR_COUNT, NEIGHBOR_TEMPERATURE = 20, 0.1
MIN_NEIGHBOR_SCORE = 1e-4
HALF_WEIGHT_IMAGE_COUNT = 4  # with this many other images in the sample, the comparisons count half
SIZE_VARIANCE_OFFSET = 0.05


class Candidates(NamedTuple):
    """R boxes that may become references."""

    image_keys: np.ndarray  # (R,)
    vectors: np.ndarray  # (R, sum of D)
    log_sizes: np.ndarray  # (R,)
    log_scores: np.ndarray  # (R, C), as are the next two
    detector_logits: np.ndarray
    log_name_probabilities: np.ndarray


@dataclass(frozen=True)
class ReferenceSet:
    """R reference boxes, C classes, V sources of vectors and K = V * COMPONENT_COUNT components."""

    weight: np.ndarray  # () in [0, 1); 0 for a sample of one image
    centers: np.ndarray  # (V, D), padded with zeros like the next
    components: np.ndarray  # (V, D, COMPONENT_COUNT)
    features: np.ndarray  # (R, K) unit-length
    image_keys: np.ndarray  # (R,)
    scores: np.ndarray  # (R, C)
    class_logits: np.ndarray  # (R, C) both models' log-probabilities among the classes alone
    prototypes: np.ndarray  # (C, K)
    size_statistics: np.ndarray  # (2, C) mean and standard deviation of the log size
    class_priors: np.ndarray  # (2, C) the detectors' mean logit and the encoder's 95th percentile, over references

    @cached_property
    def log_best_scores(self) -> np.ndarray:
        return np.log(self.scores.max(1) + 1e-12)

    def project_boxes(self, evidence: Evidence) -> np.ndarray:
        """Return the boxes' (N, K) features, which are computed once for each `evidence`."""
        if evidence.projection.get("references") is not self:
            features = project_vectors(evidence.vectors, self.centers, self.components)
            evidence.projection.update(references=self, features=features)
        return evidence.projection["features"]

    def compare_boxes(self, evidence: Evidence, classes: np.ndarray) -> dict[str, np.ndarray]:
        """Return (N, len(classes)) features by name. They are 0 for a typical box of a class that both models find."""
        features = self.project_boxes(evidence)
        similarities = features @ self.features.T
        own_references = np.flatnonzero(self.image_keys == compute_image_key(evidence.image_id))
        similarities[:, own_references] = -2  # a box cannot vouch for itself
        count = min(NEIGHBOR_COUNT, len(self.features))
        neighbors = np.argpartition(similarities, -count, axis=1)[:, -count:]
        affinities = np.take_along_axis(similarities, neighbors, 1) / NEIGHBOR_TEMPERATURE

        def average_neighbors(logits: np.ndarray, values: np.ndarray) -> np.ndarray:
            return (compute_softmax(logits)[:, None] @ values.take(classes, axis=1).take(neighbors, axis=0))[:, 0]

        neighbor_scores = np.log(average_neighbors(affinities, self.scores) + MIN_NEIGHBOR_SCORE)
        neighbor_classes = compute_softmax(
            average_neighbors(affinities + self.log_best_scores[neighbors], self.class_logits)
        )
        prototype_similarities = features @ self.prototypes[classes].T
        (size_means, size_deviations), priors = self.size_statistics[:, classes], self.class_priors[:, classes]
        size_scores = (evidence.log_sizes.mean(1, keepdims=True) - size_means) / size_deviations
        comparisons = {
            "neighbor_score": neighbor_scores + 2,
            "neighbor_margin": compute_margins(neighbor_scores, -4, 3),
            "neighbor_class": np.log(neighbor_classes.clip(min=3e-4)),
            "prototype_similarity": prototype_similarities - 0.7,
            "size_deviation": np.abs(size_scores).clip(max=5) - 0.7,
            "centered_detector_margin": compute_margins(evidence.detector_logits[:, classes] - priors[0], -4, 1.5),
            "centered_name_margin": compute_margins(evidence.log_name_probabilities[:, classes] - priors[1], -4, 1.5),
        }
        return {name: self.weight * values for name, values in comparisons.items()}

    def to_arrays(self) -> list[StoredArray]:
        arrays = {field.name: getattr(self, field.name).astype("<f4") for field in fields(self)}
        return [StoredArray(name=name, shape=[*array.shape], float32=array.tobytes()) for name, array in arrays.items()]

    @classmethod
    def from_arrays(cls, arrays: list[StoredArray]) -> ReferenceSet:
        return cls(
            **{entry["name"]: np.frombuffer(entry["float32"], "<f4").reshape(entry["shape"]) for entry in arrays}
        )


def compute_image_key(image_id: str) -> int:
    return zlib.crc32(image_id.encode()) >> 8  # 24 bits, which float32 holds exactly


def project_vectors(vectors: Iterable[np.ndarray], centers: np.ndarray, components: np.ndarray) -> np.ndarray:
    """Return (N, K) unit-length features, in which each source has the same weight."""
    parts = [
        normalize_rows(source @ basis[: source.shape[1]] - center @ basis)
        for source, center, basis in zip(vectors, centers, components, strict=True)
    ]
    return np.hstack(parts) / np.float32(len(parts) ** 0.5)


def fit_references(images: Iterable[Evidence], image_count: int) -> ReferenceSet | None:
    """Return the references of at most `image_count` images, or None if they have no box."""
    parts, vector_sizes, max_count = [], [], 0
    for evidence in images:
        max_count = min(MAX_REFERENCES, MAX_SCORE_ELEMENTS // evidence.name_probabilities.shape[1])
        limit = int(np.clip(4 * max_count // image_count, 1, MAX_CANDIDATES_PER_IMAGE))
        if len(evidence.boxes):
            parts.append(_select_candidates(evidence, limit))
            vector_sizes = [vectors.shape[1] for vectors in evidence.vectors]
    if not parts:
        return None
    candidates = Candidates(*map(np.concatenate, zip(*parts, strict=True)))
    indices = _rank_candidates(candidates.log_scores)[: min(REFERENCES_PER_IMAGE * len(parts), max_count)]
    references = Candidates(*(values[indices] for values in candidates))
    vectors = np.split(references.vectors, np.cumsum(vector_sizes)[:-1], axis=1)
    centers, components = _fit_components(vectors)
    features = project_vectors(vectors, centers, components)
    class_weights = compute_softmax(2 * references.log_scores.T)  # (C, R)
    size_means = class_weights @ references.log_sizes
    size_variances = (class_weights * (references.log_sizes - size_means[:, None]) ** 2).sum(1)
    class_probabilities = compute_softmax(references.detector_logits + 2 * references.log_name_probabilities)
    leading = slice(max(len(indices) // 2, 1))
    return ReferenceSet(
        np.array((len(parts) - 1) / (len(parts) - 1 + HALF_WEIGHT_IMAGE_COUNT), np.float32),
        centers,
        components,
        features,
        references.image_keys,
        np.exp(references.log_scores).clip(max=1),
        np.log(class_probabilities + np.exp(np.float32(MIN_LOG_PROBABILITY))),
        normalize_rows(class_weights @ features),
        np.stack([size_means, np.sqrt(size_variances + SIZE_VARIANCE_OFFSET)]),
        np.stack(
            [
                references.detector_logits[leading].mean(0),
                np.quantile(references.log_name_probabilities[leading], 0.95, axis=0),
            ],
            dtype=np.float32,
        ),
    )


def _select_candidates(evidence: Evidence, limit: int) -> Candidates:
    indices = np.argsort(-evidence.log_scores.max(1), kind="stable")[:limit]
    return Candidates(
        np.full(len(indices), compute_image_key(evidence.image_id), np.float32),
        np.hstack([vectors[indices] for vectors in evidence.vectors]),
        evidence.log_sizes[indices].mean(1),
        evidence.log_scores[indices],
        evidence.detector_logits[indices],
        evidence.log_name_probabilities[indices],
    )


def _rank_candidates(log_scores: np.ndarray) -> np.ndarray:
    """Return the candidates' indices, best first, so that a frequent class does not crowd out the others."""
    best_scores, classes = log_scores.max(1), log_scores.argmax(1)
    order = np.lexsort((-best_scores, classes))
    ranks = np.arange(len(order)) - np.searchsorted(classes[order], classes[order]) + 1
    return order[np.argsort(CLASS_BALANCE_EXPONENT * np.log(ranks) - best_scores[order], kind="stable")]


def _fit_components(vectors: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    size = max(source.shape[1] for source in vectors)
    centers = np.zeros((len(vectors), size), np.float32)
    components = np.zeros((len(vectors), size, COMPONENT_COUNT), np.float32)
    for index, source in enumerate(vectors):
        centers[index, : source.shape[1]] = center = source.mean(0)
        centered = source - center
        # Eigenvalues ascend, and there are fewer nonzero ones than references.
        basis = np.linalg.eigh(centered.T @ centered)[1][:, ::-1][:, : min(COMPONENT_COUNT, len(source) - 1)]
        components[index, : basis.shape[0], : basis.shape[1]] = basis
    return centers, components
