"""The `detect` step: the trained detector's predictions on the validation images, which `evaluate` scores."""

from functools import lru_cache, partial
from typing import Any

from ...schemas import rows
from ...schemas.boxes import Boxes
from ...schemas.settings import Settings
from ..job import Job

MIN_SCORE = 0.005  # AP is computed over ranked predictions, so it needs the low-scoring ones too


def list_validation_images(job: Job) -> list[rows.IngestRow]:
    return [image for image in job.read_rows(rows.INGEST) if image["split"] == job.evaluation_split]


def predict_boxes(detector: Any, job: Job, images: list[rows.IngestRow], names: list[str]) -> list[Boxes]:
    """Return the boxes of each of `images`, from a `TrainedDetector`."""

    def preprocess_image(image: rows.IngestRow) -> tuple[Any, tuple[int, int]]:
        return detector.preprocess_image(job.load_image(image, detector.size))[0], (image["width"], image["height"])

    boxes_by_id = {
        image["id"]: boxes
        for batch, model_inputs in job.iterate_batches(images, preprocess_image, detector.batch_runner.batch_size)
        for image, boxes in zip(batch, detector.detect_batch(model_inputs, names, MIN_SCORE), strict=True)
    }
    return [boxes_by_id[image["id"]] for image in images]


class DetectStep:
    """Its imports are deferred because `evaluate` imports this module and does not need torch."""

    name = rows.DETECT

    def __init__(self, settings: Settings) -> None:
        from ...models.detectors.loader import load_detector

        self.load_detector: Any = lru_cache(1)(partial(load_detector, precision=settings.train.precision))
        self.cache_gb, self.is_native_detector = settings.train.cache_gb, not settings.llmdet.detector

    def run(self, job: Job) -> list[rows.BoxesRow]:
        from ..feature_cache import FeatureExtractor

        detector, images = self.load_detector(job.list_input_directories(rows.TRAIN)[0]), list_validation_images(job)
        if self.is_native_detector:
            extractor = FeatureExtractor(detector, job.cache_directory, self.cache_gb)
            predictions = extractor.detect_boxes(job, images, job.classes, MIN_SCORE)
        else:
            predictions = predict_boxes(detector, job, images, job.classes)
        return [{"id": image["id"], "boxes": boxes} for image, boxes in zip(images, predictions, strict=True)]
