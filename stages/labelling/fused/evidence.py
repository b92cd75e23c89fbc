"""Every source's score for each box and class of an image, from the stored vectors."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ....schemas.boxes import Boxes, compute_iou
from ....schemas.settings import Settings
from ...job import Job
from ..classifier_inputs import get_mentioned_indices, load_classifier
from ..label import compute_class_probabilities
from ..stored_images import StoredImage
from .detector_classifier import load_detector_classifier

MIN_LOG_PROBABILITY = -15
OBJECTNESS_OFFSET = 0.02  # so that a box that the proposer missed keeps a finite score
DEFAULT_OBJECTNESS = 0.3  # of every box, in a run without a class-agnostic proposer
OBJECTNESS_EXPONENT = SUPPORT_EXPONENT = 0.3
# For the encoder. SigLIP 2 finds unrelated boxes more similar than SigLIP does: up to 0.8 at the 90th percentile.
MIN_EXAMPLE_SIMILARITY, EXAMPLE_LOGIT_SCALE = 0.8, 20


@dataclass(frozen=True)
class Evidence:
    """N boxes, S detectors and C classes."""

    image_id: str
    image_size: tuple[int, int]  # width and height
    boxes: Boxes
    log_sizes: np.ndarray  # (N, 2) of the width and height, as fractions of the image's
    source_logits: np.ndarray  # (N, S, C)
    name_probabilities: np.ndarray  # (N, C) the encoder's; the rest of each row's sum to 1 is the background's
    statistics: np.ndarray  # (N, 3) the detectors' max and mean logit over generic prompts, and their support
    vectors: tuple[np.ndarray, ...]  # (N, D) unit-length, from the encoder and each late-fusion detector
    projection: dict[str, Any] = field(default_factory=dict, init=False)  # the cache of `ReferenceSet.project_boxes`

    @cached_property
    def detector_logits(self) -> np.ndarray:
        return self.source_logits.mean(1)

    @cached_property
    def log_name_probabilities(self) -> np.ndarray:
        return np.log(self.name_probabilities.clip(min=np.exp(np.float32(MIN_LOG_PROBABILITY))))

    @cached_property
    def log_objectness(self) -> np.ndarray:
        return np.log(
            np.nan_to_num(self.boxes.objectness, nan=DEFAULT_OBJECTNESS) + OBJECTNESS_OFFSET, dtype=np.float32
        )

    @cached_property
    def log_scores(self) -> np.ndarray:
        """(N, C) log of `detector score x name probability x (objectness x support) ^ 0.3`."""
        box_terms = OBJECTNESS_EXPONENT * self.log_objectness + SUPPORT_EXPONENT * np.log(self.statistics[:, 2])
        logits = self.detector_logits
        log_sigmoid = np.minimum(logits, 0) - np.log1p(np.exp(-np.abs(logits)))  # `logaddexp` is not vectorized
        return self.log_name_probabilities + log_sigmoid + box_terms[:, None]

    @cached_property
    def pairwise_iou(self) -> np.ndarray:
        corners = np.ascontiguousarray(self.boxes.xyxy.T, dtype=np.float32)
        return compute_iou(corners[:, :, None], corners[:, None])


class EvidenceBuilder:
    def __init__(self, job: Job, settings: Settings) -> None:
        self.settings, self.late_fusion_count = settings.label, len(settings.propose.detectors)
        self.encoder_classifier = replace(
            load_classifier(job, corrected=False),
            min_example_similarity=MIN_EXAMPLE_SIMILARITY,
            example_logit_scale=EXAMPLE_LOGIT_SCALE,
        )
        self.detector_classifier = load_detector_classifier(job, settings.propose)

    def build_evidence(self, stored: StoredImage) -> Evidence:
        image, boxes = stored.image, stored.proposals["boxes"]
        box_vectors = stored.embeddings["box_vectors"].astype(np.float32)
        detector_vectors, statistics = (
            np.asarray(stored.proposals.get(key), dtype=np.float32)
            for key in ("detector_vectors", "detector_statistics")
        )
        logits = self.encoder_classifier.compute_logits(box_vectors)
        mentioned_indices = get_mentioned_indices(stored.mentions, image["id"])
        return Evidence(
            image["id"],
            (image["width"], image["height"]),
            boxes,
            np.log(boxes.xywh[:, 2:] / [image["width"], image["height"]], dtype=np.float32),
            self.detector_classifier.compute_logits(detector_vectors, statistics[..., 0]),
            compute_class_probabilities(logits, mentioned_indices, self.settings),
            statistics[..., 1:].mean(1),
            (box_vectors, *(normalize_rows(detector_vectors[:, index]) for index in range(self.late_fusion_count))),
        )


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.einsum("nd,nd->n", vectors, vectors)).clip(min=1e-12)[:, None]


def compute_margins(scores: np.ndarray, lower: float, upper: float) -> np.ndarray:
    """Return each of (N, C) `scores` minus the best other of its row, clipped, and minus `upper`.

    So the result is 0 for a clear winner, and also where there is only one class.
    """
    if scores.shape[1] == 1:
        return np.zeros_like(scores)
    second, best = np.partition(scores, -2, axis=1)[:, -2:].T[:, :, None]
    return (scores - np.where(scores == best, second, best)).clip(lower, upper) - upper
