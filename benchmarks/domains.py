"""Labels for the eight domains, or for COCO, from names only or with a few annotated images, beside stock OWL-ViT."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import (
    DATA_ROOT,
    DOMAIN_ROOTS,
    BoxesByImage,
    create_evaluator,
    create_parser,
    format_interval,
    link_images,
    read_classes,
    read_human_boxes,
    read_run_labels,
)
from model_cache import run_with_cache
from stock_owl import predict_cached

import lexidet
from lexidet.pipeline.recipe import parse_assignments
from lexidet.schemas.box_matching import match_boxes
from lexidet.schemas.boxes import Boxes
from lexidet.schemas.io.fingerprints import compute_fingerprint

BOOTSTRAP_DRAWS = 200
MAX_TRAINING_IMAGES = 80  # of any domain


class Scores(NamedTuple):
    """In percent."""

    ap50: float
    ap: float
    f1: float
    ap50_draws: np.ndarray


def read_ground_truth(root: Path, count: int) -> BoxesByImage:
    boxes = read_human_boxes(root / "instances_val.json")
    return {Path(name).name: boxes[name] for name in list(boxes)[:count]}


def score_predictions(
    truth: BoxesByImage, candidates: BoxesByImage, labels: BoxesByImage, classes: list[str]
) -> Scores:
    """Return the AP of every candidate, and the F1 at IoU 0.5 of the `labels`, over all classes together."""
    evaluator = create_evaluator(truth, candidates, classes, draws=BOOTSTRAP_DRAWS)
    true_count = box_count = 0
    for name, boxes in truth.items():
        predictions = labels[name][np.argsort(-labels[name].score, kind="stable")]
        true_count += (match_boxes(predictions, boxes[~boxes.crowd]) >= 0).sum()
        box_count += len(predictions) + (~boxes.crowd).sum()
    metrics = 100 * evaluator.metrics["AP50"], 100 * evaluator.metrics["AP"], 200 * true_count / box_count
    return Scores(*metrics, 100 * evaluator.centered_draws["AP50"])


def create_source(root: Path, directory: Path, names: list[str], annotated_count: int) -> Path:
    """Link the validation images, and add the first `annotated_count` training images with their boxes."""
    source = link_images(directory, [root / "val" / name for name in names])
    if annotated_count:
        coco = json.loads((root / "instances_train.json").read_text())
        images = coco["images"][:annotated_count]
        link_images(source / "annotated", [root / "train" / image["file_name"] for image in images])
        image_ids = {image["id"] for image in images}
        annotations = [annotation for annotation in coco["annotations"] if annotation["image_id"] in image_ids]
        (source / "annotated/boxes.json").write_text(json.dumps(coco | {"images": images, "annotations": annotations}))
    return source


def read_export(run: Path) -> BoxesByImage:
    """Return the boxes that `export` writes by default."""
    lexidet.export(run, "coco", path := run / "exported.json")
    coco = json.loads(path.read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    return {
        image["file_name"]: Boxes.from_xywh(
            [box["bbox"] for box in boxes],
            name=[names[box["category_id"]] for box in boxes],
            score=[box["score"] for box in boxes],
        )
        for image in coco["images"]
        for boxes in [[box for box in coco["annotations"] if box["image_id"] == image["id"]]]
    }


def score_run(
    root: Path, directory: Path, truth: BoxesByImage, annotated_count: int, settings: dict[str, Any], recipe: str
) -> Scores:
    classes, name = read_classes(root), f"{len(truth)}-{annotated_count}"
    source = create_source(root, directory / f"photos-{name}", list(truth), annotated_count)
    suffixes = [name, *[recipe] * (recipe != "default"), *[compute_fingerprint(settings)] * bool(settings)]
    run_with_cache(source, run := directory / f"run-{'-'.join(suffixes)}", classes, settings, recipe=recipe)
    return score_predictions(truth, read_run_labels(run), read_export(run), classes)


def score_peer(root: Path, directory: Path, truth: BoxesByImage, model: str) -> Scores:
    classes, paths = read_classes(root), [root / "val" / name for name in truth]
    candidates = predict_cached(model, paths, classes, directory / f"val-{Path(model).name}.json")
    labels = {name: boxes[boxes.confident] for name, boxes in candidates.items()}
    return score_predictions(truth, candidates, labels, classes)


def print_scores(title: str, scores: list[Scores], peer_scores: list[Scores]) -> None:
    for index, metric in enumerate(("AP50", "AP", "F1")):
        values = [entry[index] for entry in scores]
        print(f"{title:20} {metric:4}", *(f"{value:5.1f}" for value in values), f"| mean {np.mean(values):5.1f}")
    print(f"{title:20} mean AP50", format_interval(np.mean([entry.ap50_draws for entry in scores], axis=0)), flush=True)
    if peer_scores:
        gains = np.mean(
            [own.ap50_draws - peer.ap50_draws for own, peer in zip(scores, peer_scores, strict=True)], axis=0
        )
        gain = np.mean([own.ap50 - peer.ap50 for own, peer in zip(scores, peer_scores, strict=True)])
        print(f"{title:20} mean AP50 over the peer's: {gain:+.1f} {format_interval(gains, '+')}", flush=True)


def plot_learning_curves(ap50_by_count: dict[int, list[float]], domains: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    counts = sorted(ap50_by_count)
    values, figure = np.array([ap50_by_count[count] for count in counts]), Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(counts, values, marker=".", linewidth=1, label=[name.replace("_", " ") for name in domains])
    axes.plot(counts, values.mean(1), marker="o", linewidth=2.5, color="black", label="mean")
    axes.set_xscale("symlog", linthresh=1, linscale=0.4)
    axes.set_xticks(counts, ["all" if count >= MAX_TRAINING_IMAGES else str(count) for count in counts])
    axes.set(xlabel="annotated images", ylabel="AP50", ylim=(0, 100))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--domains", nargs="+", default=[root.name for root in DOMAIN_ROOTS], help="or coco")
    parser.add_argument("--annotated", nargs="+", type=int, default=[0, 10], help="numbers of annotated images")
    parser.add_argument(
        "--photos", type=int, default=500, help="maximum number of validation images, the first by name"
    )
    parser.add_argument("--peer", default="google/owlvit-base-patch32")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--set", action="append", default=[], metavar="stage.key=value")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw AP50 against the annotated images")
    arguments = parser.parse_args()
    roots = [DATA_ROOT / ("" if name == "coco" else "domains") / name for name in arguments.domains]
    inputs = [(root, arguments.work / root.name, read_ground_truth(root, arguments.photos)) for root in roots]
    print(*arguments.domains, sep=", ")
    peer_scores = [] if arguments.no_peer else [score_peer(*entry, arguments.peer) for entry in inputs]
    if peer_scores:
        print_scores("peer", peer_scores, [])
    ap50_by_count = {}
    for count in arguments.annotated:
        scores = [score_run(*entry, count, parse_assignments(arguments.set), arguments.recipe) for entry in inputs]
        print_scores(f"{count} annotated" if count else "names only", scores, peer_scores)
        ap50_by_count[count] = [entry.ap50 for entry in scores]
    if arguments.plot:
        plot_learning_curves(ap50_by_count, arguments.domains, arguments.plot)


if __name__ == "__main__":
    main()
