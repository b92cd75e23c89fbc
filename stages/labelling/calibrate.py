"""The `calibrate` step: fit a logit correction and per-class thresholds to human boxes, from stored embeddings."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np

from ...models.encoders.zero_shot import LogitCorrection, ZeroShotClassifier, fit_correction
from ...schemas import rows
from ...schemas.box_matching import find_best_overlaps
from ...schemas.boxes import Boxes
from ...schemas.io.atomic import write_json
from ...schemas.io.format_version import PUBLIC_FORMAT_VERSION
from ...schemas.settings import Settings
from ..job import Job
from .classifier_inputs import get_mentioned_indices, load_classifier, read_mentions
from .label import compute_class_probabilities, label_proposals
from .stored_images import iterate_stored_images
from .thresholds import fit_thresholds

FOLD_COUNT = 4
# A proposal whose IoU with the nearest human box is between these two is ignored.
POSITIVE_IOU_THRESHOLD, NEGATIVE_IOU_THRESHOLD = 0.5, 0.3
MIN_POSITIVE_WEIGHT = 0.5
MIN_SAMPLE_WEIGHT = 0.05  # proposals with no more weight than this are left out of the fit
MIN_PREDICTION_SCORE = 0.01  # of the predictions that thresholds are fitted to


class AnnotatedImage(NamedTuple):
    row: rows.IngestRow
    proposals: Boxes
    embeddings: np.ndarray  # (N, D)


class CalibrationSample(NamedTuple):
    """One annotated image's proposals, with the target classes of each.

    Only the K classes that have human boxes can be corrected, so the other classes' logits are pooled. The columns are:
    those K classes; the others that are not fully annotated in this image; the others that are; and the background.
    """

    logits: np.ndarray  # (N, K + 3)
    embeddings: np.ndarray  # (N, D)
    target_mask: np.ndarray  # (N, K + 3)
    weights: np.ndarray  # (N,)


class CalibrateStep:
    name = rows.CALIBRATE

    def __init__(self, settings: Settings) -> None:
        self.settings = settings.label

    def run(self, job: Job) -> list[rows.CalibrationRow]:
        images = list(islice(iterate_annotated_images(job), self.settings.fit_images))
        annotated_names = {name for image in images for name in image.row["boxes"].name}
        annotated_indices = [index for index, name in enumerate(job.classes) if name in annotated_names]
        if not annotated_indices:
            write_thresholds(job, {})
            return []
        classifier, class_count = load_classifier(job), len(job.classes)
        logits_per_image = classifier.iterate_logits(image.embeddings for image in images)
        samples = [
            create_calibration_sample(image, logits, job.classes, annotated_indices)
            for image, logits in zip(images, logits_per_image, strict=True)
        ]
        # Cross-validation: precision and recall are measured on images that the correction was not fitted to.
        mentions, predictions = read_mentions(job), []
        for fold in range(min(FOLD_COUNT, len(images))):
            train_samples = [sample for index, sample in enumerate(samples) if index % FOLD_COUNT != fold]
            corrected = classifier.with_correction(fit_logit_correction(train_samples, annotated_indices, class_count))
            predictions += self.predict_labels(corrected, images[fold::FOLD_COUNT], job.classes, mentions)
        thresholds = fit_thresholds(job.classes, predictions)
        write_thresholds(job, thresholds)
        background_row = rows.CalibrationRow()
        calibration_rows = [row | {"correction": None} for row in (*thresholds.values(), background_row)]
        if correction := fit_logit_correction(samples, annotated_indices, class_count):
            for index, weights in zip(correction.class_indices.tolist(), correction.weights.T.tolist(), strict=True):
                calibration_rows[index]["correction"] = weights
        return calibration_rows

    def predict_labels(
        self,
        classifier: ZeroShotClassifier,
        images: list[AnnotatedImage],
        classes: list[str],
        mentions: dict[str, rows.MentionsRow],
    ) -> Iterator[tuple[rows.IngestRow, Boxes]]:
        """Yield each image with the labels that `label` would give it at a threshold of `MIN_PREDICTION_SCORE`."""
        class_names, thresholds = np.array(classes, dtype=object), np.full(len(classes), MIN_PREDICTION_SCORE)
        logits_per_image = classifier.iterate_logits(image.embeddings for image in images)
        for image, logits in zip(images, logits_per_image, strict=True):
            mentioned_indices = get_mentioned_indices(mentions, image.row["id"])
            probabilities = compute_class_probabilities(logits, mentioned_indices, self.settings)
            boxes = label_proposals(image.proposals, probabilities, class_names, thresholds, self.settings)
            yield image.row, boxes[boxes.confident]


def write_thresholds(job: Job, thresholds: Mapping[str, Mapping[str, object]]) -> None:
    write_json(job.output_directory / "thresholds.json", {"format": PUBLIC_FORMAT_VERSION, "classes": thresholds})


def iterate_annotated_images(job: Job) -> Iterator[AnnotatedImage]:
    """Yield each training image in which some class is fully annotated, reading one shard at a time."""
    for stored in iterate_stored_images(job, lambda image: bool(image["complete"]) and image["split"] == "train"):
        yield AnnotatedImage(stored.image, stored.proposals["boxes"], stored.embeddings["box_vectors"])


def create_calibration_sample(
    image: AnnotatedImage, logits: np.ndarray, classes: list[str], annotated_indices: list[int]
) -> CalibrationSample:
    """Pool (N, C + 1) `logits`. `annotated_indices` are the indices of the K classes that have human boxes."""
    target_mask, weights = assign_targets(image.row, image.proposals, [classes[index] for index in annotated_indices])
    complete_names = set(image.row["complete"])
    is_complete = np.array([name in complete_names for name in classes])
    pool_masks = np.column_stack([~is_complete, is_complete]).astype(np.float32)
    pool_masks[annotated_indices] = 0
    with np.errstate(divide="ignore"):  # the logit of an empty pool is -inf
        pooled_logits = np.log(np.exp(logits[:, :-1]) @ pool_masks)
    is_unmatched = target_mask[:, -1:]
    return CalibrationSample(
        np.hstack([logits[:, annotated_indices], pooled_logits, logits[:, -1:]]),
        image.embeddings,
        np.hstack([target_mask[:, :-1], is_unmatched, np.zeros_like(is_unmatched), is_unmatched]),
        weights,
    )


def assign_targets(image: rows.IngestRow, proposals: Boxes, classes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return an (N, len(classes) + 1) mask of the classes that each proposal may have, and its (N,) loss weight."""
    class_to_index, complete_names = {name: index for index, name in enumerate(classes)}, set(image["complete"])
    ground_truth = image["boxes"][image["boxes"].match_names(classes)]
    target_mask = np.tile([name not in complete_names for name in classes] + [True], (len(proposals), 1))
    weights = proposals.objectness
    if len(ground_truth):
        nearest_indices, iou = find_best_overlaps(proposals, ground_truth)
        is_matched = (iou >= POSITIVE_IOU_THRESHOLD) & ~ground_truth.crowd[nearest_indices]
        matched_classes = [class_to_index[name] for name in ground_truth.name[nearest_indices[is_matched]]]
        target_mask[is_matched] = False
        target_mask[np.flatnonzero(is_matched), matched_classes] = True
        is_negative = (iou < NEGATIVE_IOU_THRESHOLD) & (not ground_truth.crowd.any())
        weights = np.where(is_matched, weights.clip(min=MIN_POSITIVE_WEIGHT), weights * is_negative)
    return target_mask, weights.astype(np.float32)


def fit_logit_correction(
    samples: list[CalibrationSample], annotated_indices: list[int], class_count: int
) -> LogitCorrection | None:
    """Return the correction for the classes that have a matched proposal, or None if no class has one."""
    if not samples:
        return None
    logits, embeddings, target_mask, weights = map(np.concatenate, zip(*samples, strict=True))
    trainable_mask, is_kept = target_mask[~target_mask[:, -1]].any(0), weights > MIN_SAMPLE_WEIGHT
    if not trainable_mask.any():
        return None
    # The background is corrected only if every class is: raising its logit would suppress a class with no example.
    trainable_mask[-1] = trainable_mask.sum() == class_count
    correction = fit_correction(
        logits[is_kept], embeddings[is_kept], target_mask[is_kept], weights[is_kept], trainable_mask
    )
    class_index_by_column = np.array([*annotated_indices, -1, -1, class_count])  # the two pools are never trainable
    return correction._replace(class_indices=class_index_by_column[correction.class_indices])
