"""Labels without detectors on coco/val, from the 80 names alone, in speed and AP50, beside the papers' crop recipe."""

import json
import shutil
import time
from pathlib import Path

from common import (
    COCO_ROOT,
    WITHOUT_DETECTORS,
    BoxesByImage,
    compute_ap50,
    create_parser,
    describe_machine,
    format_ap50,
    format_ap50_gain,
    format_precision_recall,
    link_images,
    read_classes,
    read_human_boxes,
    read_run_labels,
)
from crop_recipe import CropRecipe

import lexidet
from lexidet.pipeline.recipe import parse_assignments
from lexidet.schemas.boxes import Boxes


def run_crop_recipe(names: list[str], timed_count: int, cache_directory: Path) -> tuple[BoxesByImage, float]:
    """Return the baseline's labels and seconds per image. Labels are cached, except for `timed_count` images."""
    classes, labels, seconds = read_classes(), {}, []
    recipe, timed_names = CropRecipe(classes), names[:: max(len(names) // timed_count, 1)]
    cache_directory.mkdir(parents=True, exist_ok=True)
    recipe.label_image(COCO_ROOT / "val" / names[0])  # a warm-up
    for name in names:
        if not (path := cache_directory / f"{name}.json").exists() or name in timed_names:
            start_time, result = time.perf_counter(), recipe.label_image(COCO_ROOT / "val" / name)
            seconds.append((time.perf_counter() - start_time, result.pop("crops")))
            path.write_text(json.dumps(result))
        result = json.loads(path.read_text())
        labels[name] = Boxes.from_xyxy(
            result["xyxy"], name=[classes[label] for label in result["label"]], score=result["score"]
        )
    duration, crops = (sum(column) / len(seconds) for column in zip(*seconds, strict=True))
    print(f"crop recipe: {duration:.2f} s and {crops:.0f} crops per image, timed on {len(seconds)} images")
    return labels, duration


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--recipes", nargs="+", default=["default"])
    parser.add_argument("--photos", type=int, default=500, help="number of images, the first by name")
    parser.add_argument("--baseline-photos", type=int, default=500, help="number of those for the baseline")
    parser.add_argument("--timed-photos", type=int, default=30)
    parser.add_argument("--set", action="append", default=[], metavar="stage.key=value")
    arguments = parser.parse_args()
    classes = read_classes()
    ground_truth = dict(list(read_human_boxes(COCO_ROOT / "instances_val.json").items())[: arguments.photos])
    paired_ground_truth = dict(list(ground_truth.items())[: arguments.baseline_photos])
    source = link_images(
        arguments.work / f"val-{len(ground_truth)}", [COCO_ROOT / "val" / name for name in ground_truth]
    )

    settings = WITHOUT_DETECTORS | parse_assignments(arguments.set)
    print(describe_machine())
    baseline, baseline_seconds = run_crop_recipe(
        list(paired_ground_truth), arguments.timed_photos, arguments.work / "crop-recipe"
    )
    print(f"  AP50 {compute_ap50(paired_ground_truth, baseline, classes):.1f} on {len(paired_ground_truth)} images")
    for recipe in arguments.recipes:
        run_directory = arguments.work / f"labelling-{recipe}"
        shutil.rmtree(run_directory, ignore_errors=True)
        stages = lexidet.run(
            source, run_directory, classes, recipe=recipe, until="label", settings=settings, quiet=True
        ).stages
        seconds = sum(stages[stage]["seconds"] for stage in ("ingest", "propose", "embed", "label")) / len(ground_truth)
        predictions, confident = read_run_labels(run_directory), read_run_labels(run_directory, None)
        print(f"{recipe}: {seconds:.2f} s per image, {baseline_seconds / seconds:.1f}x the crop recipe's speed")
        print(f"  {format_ap50(ground_truth, predictions, classes)} on {len(ground_truth)} images")
        print(
            f"  against the crop recipe, on its {len(paired_ground_truth)} images: "
            f"{format_ap50_gain(paired_ground_truth, predictions, baseline, classes)}"
        )
        print(
            f"  confident boxes alone: AP50 {compute_ap50(ground_truth, confident, classes):.1f}, "
            f"{format_precision_recall(ground_truth, confident)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
