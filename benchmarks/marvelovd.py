"""MarvelOVD on the strict benchmark: the proposer's recall, the paper's cumulative ablation, and the mined labels."""

from pathlib import Path

import numpy as np
from common import COCO_ROOT, BoxesByImage, create_parser, describe_machine, format_precision_recall
from strict import (
    BASE_CLASSES,
    NOVEL_CLASSES,
    MetricEstimate,
    predict_validation,
    read_ground_truth,
    read_step_boxes,
    run_variant,
)

from lexidet.models.proposers.rpn import TrainedProposer
from lexidet.models.proposers.tiled import propose_with_tiling
from lexidet.models.runtime.views import to_view
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.schemas.boxes import Boxes
from lexidet.schemas.images.decoding import open_image

NO_MINING = {f"mining.{part}": False for part in ("strong_views", "stratified", "online", "reweight")}
BASE_ONLY, CONTROL = "base boxes alone", "thresholded pseudo-labels"
RECIPE = "+ the frozen encoder's scores"  # the paper's variants do not use it
VARIANTS = {BASE_ONLY: NO_MINING | {"train.pseudo_labels": False}, CONTROL: NO_MINING}
for title, key in (
    ("+ weak and strong views", "mining.strong_views"),
    ("+ stratified assignment", "mining.stratified"),
    ("+ online mining", "mining.online"),
    ("+ reweighting", "mining.reweight"),
    (RECIPE, None),
):
    VARIANTS[title] = {other_key: value for other_key, value in list(VARIANTS.values())[-1].items() if other_key != key}


def filter_classes(labels: BoxesByImage, classes: list[str]) -> BoxesByImage:
    return {name: boxes[boxes.match_names(classes)] for name, boxes in labels.items()}


def compute_recall(ground_truth: BoxesByImage, proposals: BoxesByImage) -> MetricEstimate:
    """Return the recall at IoU 0.5 of each image's 100 highest-scoring proposals."""
    counts = []
    for name, boxes in ground_truth.items():
        top_proposals = proposals[name][np.argsort(-proposals[name].score)[:100]]
        is_recalled = (boxes[~boxes.crowd].compute_pairwise_iou(top_proposals) >= 0.5).any(1)
        counts.append((is_recalled.sum(), len(is_recalled)))
    samples = np.random.default_rng(0).choice(counts, (200, len(counts))).sum(1)
    return MetricEstimate(100 * np.divide(*np.sum(counts, 0)), 100 * samples[:, 0] / samples[:, 1])


def benchmark_tiled_recall(directory: Path, ground_truth: BoxesByImage) -> None:
    """Print the recall of novel objects when the proposer also runs on each image's four quarters."""
    job_graph = run_variant(directory, "marvelovd", "train-rpn", {"propose.tile_size": 400})
    ground_truth = {name: boxes for name, boxes in filter_classes(ground_truth, NOVEL_CLASSES).items() if boxes}
    proposals = {}
    proposer = TrainedProposer(job_graph.get_result_path("rpn").with_suffix(""), "auto")
    for name in ground_truth:
        image = open_image(COCO_ROOT / "val" / name).pixels
        views = [to_view(image, proposer.detector.device)]
        (result,) = propose_with_tiling(proposer, views, proposer.propose_batch(views), job_graph.settings.propose)
        corners, objectness = result.proposals
        proposals[name] = Boxes.from_xyxy(corners.numpy() * (image.size * 2), score=objectness.numpy())
    print(
        f"Recall of novel objects with 100 boxes, from tiles too: {compute_recall(ground_truth, proposals)}", flush=True
    )


def benchmark_mined_labels(job_graph: JobGraph) -> None:
    ground_truth = filter_classes(read_ground_truth("train"), NOVEL_CLASSES)
    for title, step in (("before", "select"), ("after", "mine")):
        labels = {
            name: boxes[boxes.confident]
            for name, boxes in filter_classes(read_step_boxes(job_graph, step, "source"), NOVEL_CLASSES).items()
        }
        print(f"Novel pseudo-labels of coco/train {title} mining: {format_precision_recall(ground_truth, labels)}")


def main(directory: Path) -> None:
    ground_truth, metrics = read_ground_truth("val"), {}
    proposals = predict_validation(run_variant(directory, "marvelovd", "train-rpn"), "rpn", lambda _: ["object"])
    for title, classes in (("novel", NOVEL_CLASSES), ("base", BASE_CLASSES)):
        print(
            f"Recall of {title} objects with 100 boxes: "
            f"{compute_recall(filter_classes(ground_truth, classes), proposals)}"
        )
    benchmark_tiled_recall(directory, ground_truth)
    print("| | Novel AP50 | against thresholded | Base AP50 | against base alone | Training, s |")
    for title, settings in VARIANTS.items():
        job_graph = run_variant(directory, "marvelovd", "train", settings)
        predictions = predict_validation(job_graph, "train", **({} if title == RECIPE else {"encoder_weight": 0}))
        novel, base = metrics[title] = [
            MetricEstimate.from_predictions(ground_truth, predictions, classes)
            for classes in (NOVEL_CLASSES, BASE_CLASSES)
        ]
        gain = novel - metrics[CONTROL][0] if CONTROL in metrics else ""
        seconds = job_graph.get_status()["train"]["seconds"]
        print(f"| {title} | {novel} | {gain} | {base} | {base - metrics[BASE_ONLY][1]} | {seconds:.0f} |", flush=True)
    benchmark_mined_labels(run_variant(directory, "marvelovd", "train"))


if __name__ == "__main__":
    print(describe_machine())
    main(create_parser(__doc__).parse_args().work)
