"""Shared benchmark code: command-line arguments, data subsets, metrics and paired bootstrap intervals."""

import argparse
import json
import os
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.outputs.labels import iterate_labeled_images
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.box_matching import match_boxes
from lexidet.schemas.boxes import Boxes
from lexidet.schemas.metrics import build_evaluator
from lexidet.schemas.scoring.bootstrap import compute_percentile_interval
from lexidet.schemas.scoring.evaluator import Evaluator
from lexidet.schemas.scoring.protocols import COCO as COCO_AP
from lexidet.schemas.scoring.protocols import EvaluationProtocol
from lexidet.schemas.sources.loader import read_source

DATA_ROOT = Path(os.environ.get("LEXIDET_DATA", Path(__file__).parents[2] / "shared" / "data"))
COCO_ROOT = DATA_ROOT / "coco"
DOMAIN_ROOTS = sorted(path.parent for path in DATA_ROOT.glob("domains/*/classes.txt"))
# The encoder names the proposer's boxes alone, as in the papers' recipes.
WITHOUT_DETECTORS = {"propose.detectors": [], "embed.model": "google/siglip-base-patch16-224"}
BoxesByImage = dict[str, Boxes]  # by file name


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--work", type=Path, default=Path(tempfile.gettempdir()) / "lexidet-benchmarks", help="directory for runs"
    )
    return parser


def read_classes(root: Path = COCO_ROOT) -> list[str]:
    return (root / "classes.txt").read_text().splitlines()


def read_human_boxes(source: Path) -> BoxesByImage:
    return {name: sample.boxes for name, sample in sorted(read_source(source).samples.items())}


def sample_images(ground_truth: BoxesByImage, count: int) -> BoxesByImage:
    return {
        name: ground_truth[name]
        for name in sorted(random.Random(0).sample(sorted(ground_truth), min(count, len(ground_truth))))
    }


def link_images(directory: Path, image_paths: Sequence[Path]) -> Path:
    """Create `directory` with a symbolic link to each of `image_paths`, and return it."""
    directory.mkdir(parents=True, exist_ok=True)
    for image_path in image_paths:
        if not (directory / image_path.name).exists():
            (directory / image_path.name).symlink_to(image_path.absolute())
    return directory


def add_captions(directory: Path, split: str, count: int) -> None:
    """Write `captions.json` in `directory`, with the first `count` human captions of each of its images."""
    coco = json.loads((COCO_ROOT / f"captions_{split}.json").read_text())
    images = [image for image in coco["images"] if (directory / image["file_name"]).exists()]
    captions = [
        [entry for entry in coco["annotations"] if entry["image_id"] == image["id"]][:count] for image in images
    ]
    (directory / "captions.json").write_text(json.dumps({"images": images, "annotations": sum(captions, [])}))


def read_run_labels(run: Path, min_score: float | None = 0) -> BoxesByImage:
    return {image["name"]: image["boxes"] for image in iterate_labeled_images(JobGraph(RunStore(run)), min_score)}


def create_evaluator(
    ground_truth: BoxesByImage,
    predictions: BoxesByImage,
    classes: list[str],
    protocol: EvaluationProtocol = COCO_AP,
    **options: Any,
) -> Evaluator:
    return build_evaluator(
        list(ground_truth.values()),
        [predictions.get(name, Boxes.from_xyxy()) for name in ground_truth],
        classes,
        protocol,
        **options,
    )


def compute_ap50(ground_truth: BoxesByImage, predictions: BoxesByImage, classes: list[str]) -> float:
    return 100 * create_evaluator(ground_truth, predictions, classes).metrics["AP50"]


def bootstrap_ap50(
    ground_truth: BoxesByImage, predictions: BoxesByImage, classes: list[str], draws: int = 200
) -> np.ndarray:
    """Return AP50 in percent on `draws` bootstrap samples. The seed is fixed, so two calls are paired."""
    return 100 * create_evaluator(ground_truth, predictions, classes, draws=draws).centered_draws["AP50"]


def format_interval(draws: np.ndarray, sign: str = "") -> str:
    low, high = compute_percentile_interval(draws)
    return f"[{low:{sign}.1f}, {high:{sign}.1f}]"


def format_ap50(ground_truth: BoxesByImage, predictions: BoxesByImage, classes: list[str]) -> str:
    return (
        f"AP50 {compute_ap50(ground_truth, predictions, classes):.1f} "
        f"{format_interval(bootstrap_ap50(ground_truth, predictions, classes))}"
    )


def format_ap50_gain(
    ground_truth: BoxesByImage, predictions: BoxesByImage, control: BoxesByImage, classes: list[str]
) -> str:
    difference = bootstrap_ap50(ground_truth, predictions, classes) - bootstrap_ap50(ground_truth, control, classes)
    return (
        f"{compute_ap50(ground_truth, predictions, classes) - compute_ap50(ground_truth, control, classes):+.1f} "
        f"{format_interval(difference, '+')}"
    )


def format_precision_recall(ground_truth: BoxesByImage, predictions: BoxesByImage) -> str:
    is_true_positive = [
        is_match
        for name, boxes in ground_truth.items()
        for is_match in match_boxes(predictions[name], boxes[~boxes.crowd]) >= 0
    ]
    box_count = sum((~boxes.crowd).sum() for boxes in ground_truth.values())
    return f"precision {np.mean(is_true_positive or [0]):.0%}, recall {sum(is_true_positive) / box_count:.0%}"


def describe_machine() -> str:
    import torch

    from lexidet.models.runtime.inference import select_compute_dtype, select_device

    device = select_device()
    name = torch.cuda.get_device_name() if device.type == "cuda" else torch.cpu.get_capabilities().get("cpu_name")
    return f"{name}, {psutil.cpu_count()} cores, {select_compute_dtype('auto', device)}"
