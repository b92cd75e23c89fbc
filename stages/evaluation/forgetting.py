"""Forgetting: a fine-tuned detector's accuracy on the classes of `train.start_from`, before and after training."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Literal

from ...schemas import rows
from ...schemas.class_names import get_name_key
from ...schemas.metrics import build_evaluator
from ...schemas.samples import Sample
from ...schemas.settings import Settings
from ..job import Job
from .predict import list_validation_images, predict_boxes

PSEUDO_LABEL_SCORE_THRESHOLD = 0.35  # of the initial detector's predictions that replace missing human boxes


class PredictPreviousClassesStep:
    """Predicts the initial detector's classes, with that detector and with the trained one."""

    name = rows.PREDICT_PREVIOUS_CLASSES

    def __init__(self, settings: Settings) -> None:
        # Deferred because `evaluate` imports this module and does not need torch.
        from ...models import hub
        from ...models.detectors.native import Detector

        self.load_detector = lru_cache(1)(partial(Detector.load, precision=settings.train.precision))
        initial_directory = hub.get_model_directory(settings.train.start_from or "")
        self.initial_detector = Detector.load(initial_directory, settings.train.precision)

    def run(self, job: Job) -> list[rows.PreviousClassesRow]:
        trained_detector = self.load_detector(job.list_input_directories(rows.TRAIN)[0])
        class_names, images = self.initial_detector.classes, list_validation_images(job)
        silent_job = replace(job, report_progress=lambda *_: job.report_progress(0))  # each image counts once
        initial_boxes = predict_boxes(self.initial_detector, silent_job, images, class_names)
        trained_boxes = predict_boxes(trained_detector, job, images, class_names)
        return [
            {"id": image["id"], "classes": class_names, "before": before, "after": after}
            for image, before, after in zip(images, initial_boxes, trained_boxes, strict=True)
        ]


def measure_forgetting(
    images: list[rows.IngestRow], predictions_by_id: dict[str, rows.PreviousClassesRow]
) -> dict[str, Any] | None:
    """Return AP50 on the initial detector's classes before and after training, or None if no image has one.

    The ground truth is the human boxes of those classes, or if there are none, the initial detector's confident boxes.
    """
    prediction_rows = [predictions_by_id[image["id"]] for image in images]
    classes = prediction_rows[0]["classes"] if prediction_rows else []
    class_name_by_key = {get_name_key(name): name for name in classes}
    samples = [Sample("", image["boxes"], tuple(image["complete"])) for image in images]
    samples = [
        sample.rename_classes(lambda name: class_name_by_key.get(get_name_key(name), name)) for sample in samples
    ]
    if has_annotations := any(sample.boxes.match_names(classes).any() for sample in samples):
        ground_truth, evaluated_classes = [sample.boxes for sample in samples], [sample.complete for sample in samples]
    else:
        ground_truth = [row["before"][row["before"].score >= PSEUDO_LABEL_SCORE_THRESHOLD] for row in prediction_rows]
        evaluated_classes = [classes] * len(prediction_rows)
    if not (present_classes := {name for boxes in ground_truth for name in boxes.name} & set(classes)):
        return None

    def compute_ap50(phase: Literal["before", "after"]) -> float | None:
        pairs = zip(prediction_rows, evaluated_classes, strict=True)
        predictions = [row[phase][row[phase].match_names(names)] for row, names in pairs]
        return build_evaluator(ground_truth, predictions, classes).metrics["AP50"]

    return {
        "measure": "accuracy" if has_annotations else "agreement",
        "classes": len(present_classes),
        "of": len(classes),
        "before": compute_ap50("before"),
        "after": compute_ap50("after"),
    }
