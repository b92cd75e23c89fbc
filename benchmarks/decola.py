"""DECOLA on the strict benchmark: conditioning, fused labels, phase 2 against plain self-training, and its speed."""

import time
from pathlib import Path

import numpy as np
from common import COCO_AP, COCO_ROOT, DATA_ROOT, BoxesByImage, create_parser, describe_machine
from strict import (
    BASE_CLASSES,
    NOVEL_CLASSES,
    MetricEstimate,
    predict_validation,
    read_fused_labels,
    read_ground_truth,
    read_rows_by_name,
    read_step_boxes,
    run_variant,
)

from lexidet.models.detectors.native import Detector
from lexidet.schemas.concepts import read_classes

BASE_ONLY = {"train_grounder.pseudo_labels": False, "train_grounder.epochs": 6}
UNCONDITIONED = {"train_grounder.conditioned": False}
PHASE_ONE_VARIANTS = {
    "base boxes alone": BASE_ONLY,
    "base boxes and confident labels": {},
}  # the paper's, and the recipe's


def benchmark_conditioning(directory: Path, ground_truth: BoxesByImage) -> None:
    def compute_conditioned_map(settings: dict) -> MetricEstimate:
        job_graph = run_variant(directory, "decola", "train-grounder", settings)
        predictions = predict_validation(
            job_graph, "grounder", lambda name: sorted(set(ground_truth[name].name) & set(job_graph.classes))
        )
        return MetricEstimate.from_predictions(
            ground_truth, predictions, NOVEL_CLASSES, "c-mAP", COCO_AP.to_conditioned(20)
        )

    for title, settings in PHASE_ONE_VARIANTS.items():
        conditioned, control = compute_conditioned_map(settings), compute_conditioned_map(settings | UNCONDITIONED)
        low, high = np.percentile(conditioned.draws / control.draws, [2.5, 97.5])
        ratio = f"{conditioned.value / control.value:.2f}x [{low:.2f}, {high:.2f}]"
        print(f"Novel c-mAP at 20, from {title}: {conditioned}; unconditioned {control}; {ratio}", flush=True)


def benchmark_labels(directory: Path, ground_truth: BoxesByImage) -> None:
    job_graph = run_variant(directory, "decola", "ground")
    encoder_metric = MetricEstimate.from_predictions(ground_truth, read_step_boxes(job_graph, "label"), NOVEL_CLASSES)
    print(f"Novel AP50 of the labels: encoder {encoder_metric}")
    for title, predictions in (
        ("grounder", read_step_boxes(job_graph, "ground")),
        ("fused", read_fused_labels(job_graph)),
    ):
        metric = MetricEstimate.from_predictions(ground_truth, predictions, NOVEL_CLASSES)
        print(f"  {title} {metric}, {metric - encoder_metric}", flush=True)


def benchmark_phase_two(directory: Path, ground_truth: BoxesByImage) -> None:
    for title, phase_one_settings in PHASE_ONE_VARIANTS.items():
        print(f"With a phase 1 from {title}:")
        compare_with_self_training(directory, ground_truth, phase_one_settings)


def compare_with_self_training(directory: Path, ground_truth: BoxesByImage, phase_one_settings: dict) -> None:
    metrics = []
    for title, settings in (("Plain self-training", UNCONDITIONED), ("Phase 2", {})):
        job_graph = run_variant(directory, "decola", "train", phase_one_settings | settings)
        predictions = predict_validation(job_graph, "train")
        metrics.append(
            [
                MetricEstimate.from_predictions(ground_truth, predictions, classes)
                for classes in (NOVEL_CLASSES, BASE_CLASSES)
            ]
        )
        seconds = [round(job_graph.get_status()[stage]["seconds"]) for stage in ("train-grounder", "train")]
        print(f"{title}: novel AP50 {metrics[-1][0]}, base {metrics[-1][1]}; trained in {seconds} s", flush=True)
    print(f"  difference: novel {metrics[1][0] - metrics[0][0]}, base {metrics[1][1] - metrics[0][1]}")


def benchmark_speed(directory: Path) -> None:
    job_graph = run_variant(directory, "decola", "train")
    detector = Detector.load(job_graph.get_result_path("train").with_suffix(""))
    vocabularies = [read_classes(COCO_ROOT / "classes.txt"), read_classes(DATA_ROOT / "vocab/lvis_v1_categories.json")]
    seconds = []
    for name in list(read_rows_by_name(job_graph, "ingest"))[
        :21
    ]:  # the first also embeds the names, so it is a warm-up
        for names in vocabularies:
            start_time = time.perf_counter()
            detector.predict(COCO_ROOT / "val" / name, names)
            seconds.append(time.perf_counter() - start_time)
    coco_seconds, lvis_seconds = np.median(np.reshape(seconds, (-1, 2))[1:], axis=0)
    print(
        f"Per image: {coco_seconds:.2f} s with 80 names, "
        f"{lvis_seconds:.2f} s with 1,203; {lvis_seconds / coco_seconds:.2f}x"
    )


if __name__ == "__main__":
    print(describe_machine())
    directory = create_parser(__doc__).parse_args().work
    for benchmark in (benchmark_conditioning, benchmark_labels, benchmark_phase_two):
        benchmark(directory, read_ground_truth("val"))
    benchmark_speed(directory)
