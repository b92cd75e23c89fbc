"""The `calibrate` step with detectors: learn from human boxes and verdicts, on the stored vectors."""

from collections import Counter
from collections.abc import Callable

from .....schemas import rows
from .....schemas.records import read_kept_rows
from .....schemas.settings import Settings
from ....job import Job
from ...calibrate import write_thresholds
from ..adapt import read_automatic_thresholds
from .cross_validation import fit_with_validation, list_annotated_classes
from .targets import read_annotated_images

VERDICT_IMAGE_FACTOR = 4  # times `label.fit_images`; an image with only verdicts adds few boxes to the fit


class FusedCalibrateStep:
    name = rows.CALIBRATE

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def run(self, job: Job) -> list[rows.CalibrationRow]:
        is_selected, images = make_image_filter(self.settings.label.fit_images), []
        for ingest_path, fusion_path in zip(job.inputs[rows.INGEST], job.inputs[rows.FUSE], strict=True):
            images += read_annotated_images(fusion_path, filter(is_selected, read_kept_rows(ingest_path)))
        if not len(list_annotated_classes((image.row for image in images), job.classes)):
            write_thresholds(job, {})
            return []
        thresholds = read_automatic_thresholds(job.inputs[rows.ADAPT][0])
        class_rows = fit_with_validation(images, job.classes, thresholds, self.settings.label.nms_iou).class_rows
        report = {
            name: {key: value for key, value in row.items() if key not in ("correction", "edges")}
            for name, row in zip(job.classes, class_rows, strict=True)
        }
        write_thresholds(job, report)
        return [*class_rows, rows.CalibrationRow()]  # the background has no correction


def make_image_filter(max_image_count: int) -> Callable[[rows.IngestRow], bool]:
    """Return a predicate that accepts the first training images with a complete class, and the first with verdicts."""
    counts, limits = Counter[bool](), {True: max_image_count, False: VERDICT_IMAGE_FACTOR * max_image_count}

    def is_selected(image: rows.IngestRow) -> bool:
        if image["split"] != "train" or not ((is_complete := bool(image["complete"])) or image.get("decisions")):
            return False
        counts[is_complete] += 1
        return counts[is_complete] <= limits[is_complete]

    return is_selected
