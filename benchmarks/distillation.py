"""The default recipe on coco/train with no human box: its labels before and after fusion, and its detectors."""

from pathlib import Path

from common import (
    COCO_ROOT,
    WITHOUT_DETECTORS,
    BoxesByImage,
    bootstrap_ap50,
    compute_ap50,
    create_evaluator,
    create_parser,
    describe_machine,
    format_ap50,
    format_ap50_gain,
    format_interval,
    format_precision_recall,
    link_images,
    read_classes,
    sample_images,
)
from strict import predict_validation, read_ground_truth, read_step_boxes

import lexidet
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore

SETTINGS = {"caption.enabled": False, "ingest.holdout": 0}
HUMAN_ONLY = {"ground.enabled": False, "label.fit_images": 0, "train.pseudo_labels": False}
REAL_TIME = "real-time"


def run_recipe(
    source: Path, directory: Path, until: str, recipe: str = "default", overrides: dict | None = None
) -> JobGraph:
    lexidet.run(
        source,
        directory,
        COCO_ROOT / "classes.txt",
        None,
        recipe,
        until,
        WITHOUT_DETECTORS | SETTINGS | (overrides or {}),
        quiet=True,
        reset=True,
        allow_missing=True,
    )
    return JobGraph(RunStore(directory))


def benchmark_fusion(job_graph: JobGraph, ground_truth: BoxesByImage) -> None:
    classes, fused = read_classes(), read_step_boxes(job_graph, "select", "source")
    print(
        f"{len(ground_truth)} images: fused AP50 {compute_ap50(ground_truth, fused, classes):.1f}; "
        f"{format_confident_metrics(ground_truth, fused)}"
    )
    for step in ("label", "ground"):
        unfused = read_step_boxes(job_graph, step, "source")
        print(
            f"  {format_ap50_gain(ground_truth, fused, unfused, classes)} over {step}; "
            f"{format_confident_metrics(ground_truth, unfused)}",
            flush=True,
        )


def format_confident_metrics(ground_truth: BoxesByImage, predictions: BoxesByImage) -> str:
    return format_precision_recall(ground_truth, {name: boxes[boxes.confident] for name, boxes in predictions.items()})


def main(directory: Path) -> None:
    ground_truth, small_sample = read_ground_truth("train"), sample_images(read_ground_truth("train"), 6)
    benchmark_fusion(run_recipe(COCO_ROOT / "train", directory / "distillation", "select"), ground_truth)
    benchmark_fusion(
        run_recipe(
            link_images(directory / "six", [COCO_ROOT / "train" / name for name in small_sample]),
            directory / "fused",
            "select",
        ),
        small_sample,
    )
    benchmark_detectors(directory)


def benchmark_detectors(directory: Path) -> None:
    ground_truth, classes, draws = read_ground_truth("val"), read_classes(), []
    for title, *arguments in (
        ("From human boxes", COCO_ROOT / "instances_train.json", directory / "human", "train", "default", HUMAN_ONLY),
        ("default", COCO_ROOT / "train", directory / "distillation", "train"),
        (REAL_TIME, COCO_ROOT / "train", directory / "distillation", "train", REAL_TIME),
    ):
        predictions = predict_validation(job_graph := run_recipe(*arguments), "train")
        draws.append(bootstrap_ap50(ground_truth, predictions, classes))
        print(f"{title}: {format_ap50(ground_truth, predictions, classes)},", end=" ")
        print(f"AP {100 * create_evaluator(ground_truth, predictions, classes).metrics['AP']:.1f},", end=" ")
        print(
            f"{format_interval(100 * draws[-1] / draws[0])}% of the first; "
            f"{job_graph.get_status()['train']['seconds']:.0f} s"
        )


if __name__ == "__main__":
    print(describe_machine())
    main(create_parser(__doc__).parse_args().work)
