"""What verdicts teach, and how many corrupted human boxes are found, on the eight domains.

Verdicts are simulated from the human boxes of the training images. The accuracy is that of the validation images,
which are in the same run and never get a verdict.
"""

import json
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from common import (
    DATA_ROOT,
    DOMAIN_ROOTS,
    BoxesByImage,
    create_parser,
    format_interval,
    link_images,
    read_classes,
    read_human_boxes,
    read_run_labels,
)
from domains import Scores, read_export, read_ground_truth, score_predictions
from model_cache import run_with_cache

import lexidet
from lexidet.pipeline.outputs.verification.crops import Crop
from lexidet.pipeline.outputs.verification.verifier import PAGE_SIZE
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.box_matching import MATCH_IOU_THRESHOLD, match_boxes
from lexidet.schemas.boxes import Boxes, compute_iou
from lexidet.schemas.corrections import CORRECTIONS_DIRECTORY
from lexidet.schemas.verdicts import Verdict

VERDICT_COUNT = 200
CORRUPTED_FRACTION, LOOSE_IOU_RANGE, SEEDS = 0.05, (0.3, 0.5), range(3)
TRAINING_DIRECTORY = "pool"
SETTINGS = {"train-grounder.enabled": False}


def read_training_set(root: Path, count: int) -> dict:
    coco = json.loads((root / "instances_train.json").read_text())
    image_ids = {image["id"] for image in coco["images"][:count]}
    annotations = [annotation for annotation in coco["annotations"] if annotation["image_id"] in image_ids]
    return coco | {"images": coco["images"][:count], "annotations": annotations}


def simulate_verdict(crop: Crop, truth: Boxes) -> tuple[str, Verdict]:
    """Accept a box on a human box of its class, reassign one on another class's, and reject any other."""
    iou = compute_iou(np.array(crop.xyxy)[:, None], truth.xyxy.T)
    names = truth.name[np.argsort(-iou)][: (iou >= MATCH_IOU_THRESHOLD).sum()].tolist()
    label = crop.name if crop.name in names else next(iter(names), None)
    return crop.image_id, Verdict(name=crop.name, xyxy=crop.xyxy, label=label)


def select_actively(verifier: lexidet.Verifier, name: str) -> list[Crop]:
    crops = verifier.select_crops(name, 20 * PAGE_SIZE)
    return [crop for crop in crops if crop.file_name.startswith(TRAINING_DIRECTORY)][:PAGE_SIZE]


def select_randomly(verifier: lexidet.Verifier, name: str, min_score: float) -> list[Crop]:
    """Sample the candidates that reach `min_score` after the verdicts so far, or the best if too few do."""
    crops = [crop for crop in verifier.list_crops(name) if crop.file_name.startswith(TRAINING_DIRECTORY)]
    plausible_count = max(sum(crop.score >= min_score for crop in crops), min(PAGE_SIZE, len(crops)))
    return [crops[index] for index in np.random.default_rng(len(crops)).permutation(plausible_count)[:PAGE_SIZE]]


def score_verdicts(
    root: Path, directory: Path, count: int, select: Callable[[lexidet.Verifier, str], list[Crop]] | None
) -> tuple[Scores, list[float]]:
    """Return the scores after round-robin pages of verdicts, and the absolute error of the per-class precision."""
    classes, truth, run = read_classes(root), read_ground_truth(root, 500), directory / f"run-verdicts-{count}"
    source = link_images(directory / f"photos-verdicts-{count}", [root / "val" / name for name in truth])
    paths = [root / "train" / image["file_name"] for image in read_training_set(root, count)["images"]]
    link_images(source / TRAINING_DIRECTORY, paths)
    RunStore(run).remove_paths([run / CORRECTIONS_DIRECTORY])
    run_with_cache(source, run, classes, SETTINGS)
    human_boxes = {Path(name).name: boxes for name, boxes in read_human_boxes(root / "instances_train.json").items()}
    verifier = lexidet.Verifier(run)
    for name in islice(cycle(classes), VERDICT_COUNT // PAGE_SIZE if select else 0):
        crops = select(verifier, name) if select else []
        verifier.add_verdicts(simulate_verdict(crop, human_boxes[Path(crop.file_name).name]) for crop in crops)
    estimates = verifier.estimate_classes()
    lexidet.resume(run, until="select", quiet=True)
    labels = read_run_labels(run, None)
    errors = [
        100 * abs(estimate.precision - precision)
        for estimate in estimates
        if estimate.precision is not None and (precision := measure_precision(labels, truth, estimate.name)) is not None
    ]
    return score_predictions(truth, read_run_labels(run), read_export(run), classes), errors


def measure_precision(labels: BoxesByImage, truth: BoxesByImage, name: str) -> float | None:
    """Return the precision of a class's labels, or None if it has fewer than ten."""
    matches = np.concatenate([match_boxes(labels[key][labels[key].name == name], truth[key]) for key in truth])
    return float((matches >= 0).mean()) if len(matches) >= 10 else None


def corrupt_annotations(coco: dict, generator: np.random.Generator) -> tuple[dict, list[tuple[int, Boxes]]]:
    """Remove, loosen or swap boxes, in turn. Return the new file, and each one's image id with its old and new box."""
    annotations, corrupted = [dict(annotation) for annotation in coco["annotations"]], []
    category_ids = sorted({annotation["category_id"] for annotation in annotations})
    kinds = cycle(["missing", "loose", "swapped"][: 2 + (len(category_ids) > 1)])
    indices = generator.permutation(len(annotations))[: round(CORRUPTED_FRACTION * len(annotations))]
    for annotation, kind in zip((annotations[index] for index in indices), kinds, strict=False):
        original = xyxy = Boxes.from_xywh(annotation["bbox"]).xyxy[0]
        while kind == "loose" and not LOOSE_IOU_RANGE[0] <= compute_iou(xyxy, original) <= LOOSE_IOU_RANGE[1]:
            xyxy = original + np.tile(annotation["bbox"][2:], 2) * generator.uniform(-0.4, 0.4, 4)
        if kind == "swapped":
            annotation["category_id"] = int(generator.choice([*{*category_ids} - {annotation["category_id"]}]))
        annotation |= {"bbox": Boxes.from_xyxy(xyxy).xywh[0].tolist(), "is_removed": kind == "missing"}
        corrupted.append((annotation["image_id"], Boxes.from_xyxy([original, xyxy])))
    return coco | {"annotations": [entry for entry in annotations if not entry.get("is_removed")]}, corrupted


def score_mistakes(root: Path, directory: Path, count: int, seed: int) -> float:
    """Return the percentage of the corrupted boxes that are among as many top-ranked mistakes."""
    coco, corrupted = corrupt_annotations(read_training_set(root, count), np.random.default_rng(seed))
    names = {image["id"]: image["file_name"] for image in coco["images"]}
    source = link_images(directory / f"photos-mistakes-{count}", [root / "train" / name for name in names.values()])
    (source / "boxes.json").write_text(json.dumps(coco))
    run_with_cache(source, run := directory / f"run-mistakes-{count}", read_classes(root), SETTINGS, "label")
    crops = [mistake.crop for mistake in lexidet.find_mistakes(run, len(corrupted))]
    found = {
        index
        for crop in crops
        for index, (image_id, boxes) in enumerate(corrupted)
        if crop.file_name == names[image_id]
        and compute_iou(np.array(crop.xyxy)[:, None], boxes.xyxy.T).max() >= MATCH_IOU_THRESHOLD
    }
    return 100 * len(found) / len(corrupted)


def print_row(title: str, values: list[float]) -> None:
    print(f"{title:24}", *(f"{value:5.1f}" for value in values), f"| mean {np.mean(values):5.1f}", flush=True)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--domains", nargs="+", default=[root.name for root in DOMAIN_ROOTS])
    parser.add_argument("--photos", type=int, default=80, help="maximum number of training images, the first listed")
    parser.add_argument("--parts", nargs="+", default=["verdicts", "mistakes"], choices=["verdicts", "mistakes"])
    arguments = parser.parse_args()
    inputs = [(DATA_ROOT / "domains" / name, arguments.work / name, arguments.photos) for name in arguments.domains]
    print(*arguments.domains, sep=", ")
    if "verdicts" in arguments.parts:
        controls = {
            "random": partial(select_randomly, min_score=0),
            "plausible": partial(select_randomly, min_score=0.1),
        }
        draws = {}
        for title, select in {"names only": None, **controls, "selected": select_actively}.items():
            scores, errors = zip(*(score_verdicts(*entry, select) for entry in inputs), strict=True)
            draws[title] = np.mean([entry.ap50_draws for entry in scores], axis=0)
            print_row(f"{title}, AP50", [entry.ap50 for entry in scores])
            print_row(f"{title}, F1", [entry.f1 for entry in scores])
            if select:
                print(f"{title}: estimated precision is off by {np.mean(sum(errors, [])):.1f} points on average")
        for title in controls:
            print(f"selected over {title}, mean AP50:", format_interval(draws["selected"] - draws[title], "+"))
    if "mistakes" in arguments.parts:
        print_row("mistakes found, %", [np.mean([score_mistakes(*entry, seed) for seed in SEEDS]) for entry in inputs])


if __name__ == "__main__":
    main()
