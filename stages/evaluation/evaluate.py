"""The `evaluate` step: a report of the labels', grounder's and detector's metrics on the validation images."""

from functools import partial
from statistics import median
from typing import Any

from ...schemas import rows
from ...schemas.boxes import Boxes
from ...schemas.io.atomic import write_json, write_text
from ...schemas.io.format_version import PUBLIC_FORMAT_VERSION
from ...schemas.metrics import resolve_class_names
from ...schemas.scoring.bootstrap import BOOTSTRAP_SAMPLE_COUNT
from ...schemas.scoring.evaluator import MultiProtocolEvaluator
from ...schemas.scoring.instances import FederatedLabels, GroundTruth, Instances
from ...schemas.scoring.mask_metrics import compute_mask_metrics, has_masks
from ...schemas.scoring.protocols import COCO, LVIS
from ...schemas.scoring.reports import format_markdown_report
from ...schemas.settings import Settings
from ..job import Job
from ..labelling.fusion import fuse_labels
from .forgetting import measure_forgetting
from .predict import list_validation_images

type PredictionsBySource = dict[str, dict[str, Boxes]]  # by key of the report's `results`, then by image id


class EvaluateStep:
    name = rows.EVALUATE

    def __init__(self, settings: Settings) -> None:
        self.settings, self.fuse_labels = settings.evaluate, partial(fuse_labels, settings=settings)

    def run(self, job: Job) -> list[rows.ImageRow]:
        images, predictions = list_validation_images(job), self.read_predictions(job)
        report = self.build_report(images, predictions, job.classes, self.list_novel_classes(job))
        if rows.BENCHMARK_LATENCY in job.inputs and (latency_rows := job.read_rows(rows.BENCHMARK_LATENCY)):
            report["seconds_an_image"] = {
                "labeller": median(row["labeler_seconds"] for row in latency_rows),
                "detector": median(row["detector_seconds"] for row in latency_rows),
            }
        if rows.PREDICT_PREVIOUS_CLASSES in job.inputs and (
            forgetting_metrics := measure_forgetting(images, job.read_rows_by_id(rows.PREDICT_PREVIOUS_CLASSES))
        ):
            report["forgetting"] = forgetting_metrics
        if mask_metrics := evaluate_masks(images, predictions.get("detector", {}), job.classes):
            report["masks"] = mask_metrics
        write_json(job.output_directory / "report.json", report)
        write_text(job.output_directory / "report.md", format_markdown_report(report))
        return [{"id": image["id"]} for image in images]

    def read_predictions(self, job: Job) -> PredictionsBySource:
        labels = {row["id"]: row["boxes"] for row in job.read_rows(rows.LABEL)}
        confident_labels = {image_id: boxes[boxes.confident] for image_id, boxes in labels.items()}
        predictions = {"labels": labels, "confident_labels": confident_labels}
        for source, step in (("grounder", rows.GROUND), ("detector", rows.DETECT)):
            if step in job.inputs:
                predictions[source] = {row["id"]: row["boxes"] for row in job.read_rows(step)}
        if rows.GROUND in job.inputs:
            predictions["fused_labels"] = {
                row["id"]: self.fuse_labels(labels[row["id"]], row) for row in job.read_rows(rows.GROUND)
            }
        return predictions

    def list_novel_classes(self, job: Job) -> list[str]:
        """Return `evaluate.novel`, or else the classes with no human box in training, if any class has one."""
        if self.settings.novel is not None:
            return resolve_class_names(job.classes, self.settings.novel, "evaluate.novel")
        class_rows = job.read_rows(rows.LIST_BASE_CLASSES) if rows.LIST_BASE_CLASSES in job.inputs else []
        base_classes = {row["name"] for row in class_rows}
        return [name for name in job.classes if name not in base_classes] if base_classes & set(job.classes) else []

    def build_report(
        self,
        images: list[rows.IngestRow],
        predictions_by_source: PredictionsBySource,
        classes: list[str],
        novel_classes: list[str],
    ) -> dict[str, Any]:
        """Report accuracy against human boxes, or if there are none, the detector's agreement with the labels."""
        if any(image["boxes"].match_names(classes).any() for image in images):
            measure, images = "accuracy", [image for image in images if image["complete"] or len(image["boxes"])]
            federated_labels = build_federated_annotations(images, classes)
            ground_truth = GroundTruth.from_boxes([image["boxes"] for image in images], classes, federated_labels)

            def filter_evaluated_boxes(image: rows.IngestRow, boxes: Boxes) -> Boxes:
                """Drop the classes that are not fully annotated in `image`, which can have no false positives."""
                return boxes if ground_truth.federated_labels else boxes[boxes.match_names(image["complete"])]

            scored_predictions = {
                source: [filter_evaluated_boxes(image, boxes_by_id[image["id"]]) for image in images]
                for source, boxes_by_id in predictions_by_source.items()
            }
        else:
            measure = "agreement"
            labels_by_id = predictions_by_source.get("fused_labels", predictions_by_source["labels"])  # as in training
            labels = [labels_by_id[image["id"]] for image in images]
            ground_truth = GroundTruth.from_boxes([boxes[boxes.confident] for boxes in labels], classes)
            scored_predictions = {
                source: [predictions_by_source[source][image["id"]] for image in images]
                for source in predictions_by_source.keys() & {"detector"}
            }
        evaluations = {
            source: MultiProtocolEvaluator(
                ground_truth,
                Instances.from_boxes(boxes, classes),
                k=self.settings.conditioned_k,
                novel=novel_classes,
                draws=BOOTSTRAP_SAMPLE_COUNT if self.settings.intervals else 0,
            )
            for source, boxes in scored_predictions.items()
            if len(ground_truth.boxes)
        }
        compared_sources = [
            name for name in ("grounder", "fused_labels", "detector") if evaluations.keys() >= {name, "labels"}
        ]
        return {
            "format": PUBLIC_FORMAT_VERSION,
            "measure": measure,
            "split": self.settings.split,
            "protocol": (LVIS if ground_truth.federated_labels else COCO).name,
            "images": len(images),
            "boxes": len(ground_truth.boxes),
            "novel": novel_classes,
            "results": {name: evaluation.summarize_metrics() for name, evaluation in evaluations.items()},
            "differences": {
                name: evaluations[name].compute_difference(evaluations["labels"]) for name in compared_sources
            },
        }


def evaluate_masks(
    images: list[rows.IngestRow], predictions: dict[str, Boxes], classes: list[str]
) -> dict[str, Any] | None:
    """Return mask AP on the images in which every human box has a mask, or None if no masks were predicted."""
    images = [image for image in images if has_masks(image["boxes"][image["boxes"].match_names(classes)])]
    if not images or not any(map(has_masks, predictions.values())):
        return None
    scored_predictions = [
        predictions[image["id"]][predictions[image["id"]].match_names(image["complete"])] for image in images
    ]
    sizes = [(image["width"], image["height"]) for image in images]
    return {
        "images": len(images),
        **compute_mask_metrics([image["boxes"] for image in images], scored_predictions, sizes, classes),
    }


def build_federated_annotations(images: list[rows.IngestRow], classes: list[str]) -> FederatedLabels | None:
    """Return LVIS's per-image class lists, if the source is LVIS or some class is only partly annotated."""
    class_to_index = {name: index for index, name in enumerate(classes)}
    negative_class_ids, non_exhaustive_class_ids, frequency_groups = [], [], {}
    for image in images:
        annotated, complete = (
            {class_to_index[name] for name in names if name in class_to_index}
            for names in (image["boxes"].name, image["complete"])
        )
        negative_class_ids.append(sorted(complete - annotated))
        non_exhaustive_class_ids.append(sorted(annotated - complete))
        frequency_groups |= {
            class_to_index[name]: group for name, group in image.get("frequencies") or () if name in class_to_index
        }
    if not frequency_groups and not any(non_exhaustive_class_ids):
        return None
    return FederatedLabels(negative_class_ids, non_exhaustive_class_ids, frequency_groups)
