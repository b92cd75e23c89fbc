"""The strict open-vocabulary benchmark: coco/train with the boxes of 48 classes, its captions, and 17 more names."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import (
    COCO_AP,
    COCO_ROOT,
    BoxesByImage,
    EvaluationProtocol,
    create_evaluator,
    format_interval,
    link_images,
    read_human_boxes,
)

import lexidet
from lexidet.models.detectors.native import Detector
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.images.decoding import open_image
from lexidet.schemas.io.fingerprints import compute_content_id
from lexidet.schemas.records import Row, read_kept_rows
from lexidet.stages.evaluation.predict import MIN_SCORE
from lexidet.stages.feature_cache import FeatureExtractor
from lexidet.stages.labelling.fusion import fuse_labels
from lexidet.stages.training.data.transforms import AugmentedView

BASE_CLASSES: list[str] = """
apple backpack banana bear bed bench bicycle bird boat book bottle bowl broccoli car carrot chair clock donut
fork frisbee giraffe handbag horse kite laptop microwave motorcycle mouse orange oven person pizza refrigerator remote
sandwich sheep skis spoon suitcase surfboard toaster toilet toothbrush train truck tv vase zebra""".split()  # noqa: SIM905
NOVEL_CLASSES: list[str] = """
airplane bus cake cat couch cow cup dog elephant keyboard knife scissors sink skateboard snowboard tie
umbrella""".split()  # noqa: SIM905


def prepare_source(directory: Path, split: str, classes: list[str]) -> Path:
    """Create a source with the images and captions of `split`, and only the boxes of `classes`."""
    if not (directory / "instances.json").exists():
        link_images(directory, sorted((COCO_ROOT / split).iterdir()))
        (directory / "captions.json").write_bytes((COCO_ROOT / f"captions_{split}.json").read_bytes())
        coco = json.loads((COCO_ROOT / f"instances_{split}.json").read_text())
        coco["categories"] = [category for category in coco["categories"] if category["name"] in classes]
        category_ids = {category["id"] for category in coco["categories"]}
        coco["annotations"] = [box for box in coco["annotations"] if box["category_id"] in category_ids]
        (directory / "instances.json").write_text(json.dumps(coco))
    return directory


def run_variant(directory: Path, recipe: str, until: str, settings: dict[str, Any] | None = None) -> JobGraph:
    """Run `recipe` with `settings`. All variants use one run directory, so that they share unchanged results."""
    train = prepare_source(directory / "strict-train", "train", BASE_CLASSES)
    val = prepare_source(directory / "strict-val", "val", BASE_CLASSES + NOVEL_CLASSES)
    lexidet.run(
        train, directory / "strict", BASE_CLASSES + NOVEL_CLASSES, val, recipe, until, settings, quiet=True, reset=True
    )
    return JobGraph(RunStore(directory / "strict"))


def read_rows_by_name(job_graph: JobGraph, step: str, shards: str = "validation") -> dict[str, Row]:
    """Return the rows of `step` by file name."""
    rows = {}
    for shard in job_graph.list_shards(shards):
        names = {row["id"]: row["name"] for row in read_kept_rows(job_graph.get_result_path("ingest", shard.name))}
        rows |= {names[row["id"]]: row for row in read_kept_rows(job_graph.get_result_path(step, shard.name))}
    return rows


def read_step_boxes(job_graph: JobGraph, step: str, shards: str = "validation") -> BoxesByImage:
    return {name: row["boxes"] for name, row in read_rows_by_name(job_graph, step, shards).items()}


def read_ground_truth(split: str) -> BoxesByImage:
    return read_human_boxes(COCO_ROOT / f"instances_{split}.json")


class MetricEstimate:
    """A metric in percent, on a whole split (`value`) and on bootstrap samples (`draws`). Differences are paired."""

    def __init__(self, value: float, draws: np.ndarray, sign: str = "") -> None:
        self.value, self.draws, self.sign = value, draws, sign

    @classmethod
    def from_predictions(
        cls,
        ground_truth: BoxesByImage,
        predictions: BoxesByImage,
        classes: list[str],
        name: str = "AP50",
        protocol: EvaluationProtocol = COCO_AP,
    ) -> MetricEstimate:
        evaluator = create_evaluator(
            ground_truth, predictions, BASE_CLASSES + NOVEL_CLASSES, protocol, novel=classes, draws=200
        )
        return cls(100 * evaluator.metrics[f"{name}_novel"], 100 * evaluator.centered_draws[f"{name}_novel"])

    def __sub__(self, other: MetricEstimate) -> MetricEstimate:
        return MetricEstimate(self.value - other.value, self.draws - other.draws, "+")

    def __str__(self) -> str:
        return f"{self.value:{self.sign}.1f} {format_interval(self.draws, self.sign)}"


def read_fused_labels(job_graph: JobGraph, shards: str = "validation") -> BoxesByImage:
    encoder_labels = read_step_boxes(job_graph, "label", shards)
    return {
        name: fuse_labels(encoder_labels[name], row, job_graph.settings)
        for name, row in read_rows_by_name(job_graph, "ground", shards).items()
    }


def predict_validation(
    job_graph: JobGraph, step: str, get_class_names: Callable[[str], list[str]] | None = None, **head_attributes: Any
) -> BoxesByImage:
    """Return the predictions of the detector of `step` on coco/val, after setting `head_attributes` on its head.

    `get_class_names` maps a file name to the classes to detect. The default is every class.
    """
    detector, predictions = Detector.load(job_graph.get_result_path(step).with_suffix("")), {}
    vars(detector.head).update(head_attributes)
    feature_extractor = FeatureExtractor(detector, job_graph.store.cache_directory, job_graph.settings.train.cache_gb)
    for path in sorted((COCO_ROOT / "val").iterdir()):
        if class_names := get_class_names(path.name) if get_class_names else job_graph.classes:
            feature_maps = feature_extractor(
                [AugmentedView(compute_content_id(path.read_bytes()), path.read_bytes, detector.backbone.size)]
            )
            predictions[path.name] = detector.detect_from_features(
                feature_maps, [open_image(path, 1).size], class_names, MIN_SCORE
            )[0]
    return predictions
