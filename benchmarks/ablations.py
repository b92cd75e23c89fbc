"""YOLO-World's and DetCLIP's ablations on the strict benchmark. Each variant has the schedule of its control."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from common import COCO_ROOT, create_parser, describe_machine
from strict import BASE_CLASSES, NOVEL_CLASSES, MetricEstimate, predict_validation, read_ground_truth, run_variant

from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.schemas.scoring.mask_metrics import compute_mask_metrics, has_masks
from lexidet.schemas.settings import IngestSettings
from lexidet.schemas.sources.loader import read_source

SHORT_SCHEDULE = {"train.steps": 450, "train.size": 320, "train.mosaic": 0}
YOLO_WORLD_VARIANTS = {
    "plain neck": {"train.text_gates": False, "train.image_pooling": False},
    "text to image": {"train.image_pooling": False},
    "image to text": {"train.text_gates": False},
    "both directions": {},
}
DETCLIP_VARIANTS = {
    "names alone": {"dictionary.enrich": False, "train.dictionary_negatives": False, "label.completion": False},
    "+ enrichment": {"train.dictionary_negatives": False, "label.completion": False},
    "+ negative sampling": {"label.completion": False},
    "+ label completion": {},
    "+ a tuned text encoder": {"train.text_learning_rate": 1e-4},
}


def print_ablation(directory: Path, recipe: str, variants: dict[str, dict], schedule: dict, cumulative: bool) -> None:
    """Print each variant's AP50 and its difference from the previous variant if `cumulative`, or else the first."""
    ground_truth, metrics = read_ground_truth("val"), []
    for title, settings in variants.items():
        predictions = predict_validation(run_variant(directory, recipe, "train", schedule | settings), "train")
        metrics.append(
            [
                MetricEstimate.from_predictions(ground_truth, predictions, classes)
                for classes in (NOVEL_CLASSES, BASE_CLASSES)
            ]
        )
        control = metrics[-2 if cumulative and len(metrics) > 1 else 0]
        novel, base = (
            f"{metric}, {metric - control_metric}" for metric, control_metric in zip(metrics[-1], control, strict=True)
        )
        print(f"{recipe}, {title}: novel AP50 {novel}; base {base}", flush=True)


def benchmark_yolo_world(directory: Path) -> None:
    tuned_variant = {"with a tuned text encoder": {"train.text_learning_rate": 1e-4}}
    print_ablation(directory, "yolo-world", YOLO_WORLD_VARIANTS, SHORT_SCHEDULE, cumulative=False)
    print_ablation(directory, "yolo-world", {"both directions": {}} | tuned_variant, SHORT_SCHEDULE, cumulative=True)
    benchmark_masks(run_variant(directory, "yolo-world", "train", SHORT_SCHEDULE))


def benchmark_masks(job_graph: JobGraph) -> None:
    """Print mask metrics on the images that have polygons. The control is the same boxes as filled masks."""
    samples = read_source(COCO_ROOT / "instances_val.json", IngestSettings(masks=True)).samples.values()
    masked_samples = [sample for sample in samples if sample.size and has_masks(sample.boxes)]
    predictions_by_name = predict_validation(job_graph, "train")
    ground_truth = [sample.boxes for sample in masked_samples]
    sizes = [sample.size or (0, 0) for sample in masked_samples]
    predictions = [predictions_by_name[Path(sample.name).name] for sample in masked_samples]
    filled_boxes = [replace(boxes, mask=np.full(len(boxes), "", dtype=object)) for boxes in predictions]
    for title, boxes in (("masks", predictions), ("filled boxes", filled_boxes)):
        print(
            f"{title}, on {len(masked_samples)} images: "
            f"{compute_mask_metrics(ground_truth, boxes, sizes, BASE_CLASSES + NOVEL_CLASSES)}"
        )


def benchmark_detclip(directory: Path) -> None:
    print_ablation(directory, "detclip", DETCLIP_VARIANTS, {"train.epochs": 2}, cumulative=True)
    print_ablation(directory, "detclip", {"the recipe, on its whole schedule": {}}, {}, cumulative=False)


if __name__ == "__main__":
    print(describe_machine())
    for benchmark in (benchmark_yolo_world, benchmark_detclip):
        benchmark(create_parser(__doc__).parse_args().work)
