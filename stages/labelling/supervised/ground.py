"""The `ground` step with a detector that was trained on the run's human boxes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from ....models.detectors.native import Detector
from ....schemas import rows
from ....schemas.box_matching import apply_class_nms
from ....schemas.boxes import Boxes
from ....schemas.settings import Settings
from ...feature_cache import FeatureExtractor
from ...job import Job
from .fusion import build_ground_row

MIN_SCORE = 0.01


class SupervisedGroundStep:
    name = rows.GROUND

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.load_detector = lru_cache(1)(partial(Detector.load, precision=settings.ground.precision))

    def run(self, job: Job) -> list[rows.GroundRow]:
        images, class_rows = job.read_rows(rows.INGEST), job.read_rows(rows.StepName[rows.ClassWeight](rows.GROUNDER))
        weights = {row["name"]: row["weight"] for row in class_rows if row["weight"] and row["name"] in job.classes}
        if not weights:
            job.report_progress(len(images))
            return [rows.GroundRow(id=image["id"], boxes=Boxes.from_xyxy()) for image in images]
        detector = self.load_detector(job.list_input_directories(rows.GROUNDER)[0])
        predictions = iterate_predictions(detector, job, images, list(weights), self.settings)
        return [build_ground_row(image["id"], boxes, weights) for image, boxes in zip(images, predictions, strict=True)]


def iterate_predictions(
    detector: Detector, job: Job, images: list[rows.IngestRow], names: list[str], settings: Settings
) -> Iterator[Boxes]:
    extractor = FeatureExtractor(detector, job.cache_directory, settings.train_grounder.cache_gb)
    for boxes in extractor.detect_boxes(job, images, names, MIN_SCORE):
        boxes = apply_class_nms(boxes, settings.label.nms_iou)
        yield replace(boxes, origin=np.full(len(boxes), "ground", dtype=object), confident=np.zeros(len(boxes), bool))
