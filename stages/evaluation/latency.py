"""The `benchmark_latency` step: the seconds per image of the labelling steps and of the trained detector."""

import time
from functools import lru_cache, partial
from pathlib import Path

from PIL import Image

from ...models.detectors.native import Detector
from ...schemas import rows
from ...schemas.records import read_job_statistics
from ...schemas.settings import Precision, Settings
from ..job import Job
from .predict import list_validation_images

TIMED_IMAGES_PER_SHARD = 2
LABELER_STEPS = (rows.PROPOSE, rows.EMBED, rows.FUSE, rows.LABEL, rows.GROUND)


class BenchmarkLatencyStep:
    """Times the detector from file to boxes. The labelling steps' times come from their results' statistics."""

    name = rows.BENCHMARK_LATENCY

    def __init__(self, settings: Settings) -> None:
        self.load_detector = lru_cache(1)(partial(_load_warm_detector, precision=settings.train.precision))

    def run(self, job: Job) -> list[rows.LatencyRow]:
        if not (images := list_validation_images(job)[:TIMED_IMAGES_PER_SHARD]):
            return []
        detector = self.load_detector(job.list_input_directories(rows.TRAIN)[0])
        start_time = time.perf_counter()
        for image in images:
            detector.predict(job.load_image(image, detector.size))
        detector_seconds = (time.perf_counter() - start_time) / len(images)
        job_statistics = [read_job_statistics(job.inputs[step][0]) for step in LABELER_STEPS if step in job.inputs]
        labeler_seconds = sum(statistics.seconds / max(statistics.kept, 1) for statistics in job_statistics)
        return [{"labeler_seconds": labeler_seconds, "detector_seconds": detector_seconds}]


def _load_warm_detector(directory: Path, precision: Precision) -> Detector:
    detector = Detector.load(directory, precision)
    detector.predict(Image.new("RGB", (64, 64)))
    return detector
