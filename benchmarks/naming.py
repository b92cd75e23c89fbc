"""The AP50 gain of each classification option, on the stored embeddings of the labelling benchmark's run."""

import json
from pathlib import Path

from common import (
    COCO_ROOT,
    DATA_ROOT,
    WITHOUT_DETECTORS,
    add_captions,
    compute_ap50,
    create_parser,
    format_ap50_gain,
    format_precision_recall,
    link_images,
    read_classes,
    read_human_boxes,
    read_run_labels,
    sample_images,
)

import lexidet
from lexidet.flows.api import Result
from lexidet.schemas import concepts
from lexidet.tests.support.coco_documents import to_coco


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    classes = read_classes()
    ground_truth = read_human_boxes(COCO_ROOT / "instances_val.json")
    run_directory = arguments.work / "labelling-default"
    image_paths = [COCO_ROOT / "val" / name for name in ground_truth]
    plain_source = link_images(arguments.work / "val-500", image_paths)
    captioned_source = link_images(arguments.work / "val-captioned", image_paths)

    def run_labelling(
        source: Path, class_list: list[str] | Path, until: str = "label", settings: dict | None = None
    ) -> Result:
        options = {"quiet": True, "reset": True, "allow_missing": True}
        settings = WITHOUT_DETECTORS | (settings or {})
        return lexidet.run(source, run_directory, class_list, until=until, settings=settings, **options)

    add_captions(captioned_source, "val", count=1)
    run_labelling(plain_source, classes)
    control = read_run_labels(run_directory)
    print(f"names only: AP50 {compute_ap50(ground_truth, control, classes):.1f}")

    def report_variant(title: str, source: Path, settings: dict) -> None:
        run_labelling(source, classes, settings=settings)
        confident = format_precision_recall(ground_truth, read_run_labels(run_directory, None))
        print(
            f"{title}: {format_ap50_gain(ground_truth, read_run_labels(run_directory), control, classes)}; {confident}",
            flush=True,
        )

    report_variant("definitions in the prompts", plain_source, {"dictionary.enrich": True})
    report_variant("one caption, its nouns only", captioned_source, {"label.completion": False})
    report_variant("one caption, with label completion", captioned_source, {})

    # Add fifty images of coco/train to the source, with their human boxes.
    human_boxes = sample_images(read_human_boxes(COCO_ROOT / "instances_train.json"), 50)
    mixed_source = link_images(
        arguments.work / "val-and-fifty", image_paths + [COCO_ROOT / "train" / name for name in human_boxes]
    )
    rows = [{"name": name, "width": 0, "height": 0, "boxes": boxes} for name, boxes in human_boxes.items()]
    (mixed_source / "fifty.json").write_text(json.dumps(to_coco(rows, classes)))
    report_variant("fifty human-labelled images", mixed_source, {"ingest.holdout": 0})

    # Every other image gets the next one's caption, which the image filter should reject.
    coco = json.loads((captioned_source / "captions.json").read_text())
    for entry, other in zip(coco["annotations"][::2], coco["annotations"][1::2], strict=True):
        entry["caption"] = other["caption"]
    (captioned_source / "captions.json").write_text(json.dumps(coco))
    run_labelling(captioned_source, classes, until="select", settings={"select.min_image_score": 0.3})
    labels = read_run_labels(run_directory)
    kept_counts = [sum(image["file_name"] in labels for image in coco["images"][offset::2]) for offset in (1, 0)]
    print(
        f"image filter at 0.3: keeps {kept_counts[0]} of 250 with their own caption, "
        f"{kept_counts[1]} of 250 with another's"
    )

    stages = run_labelling(plain_source, DATA_ROOT / "vocab/lvis_v1_categories.json").stages
    class_count = len(concepts.read_classes(DATA_ROOT / "vocab/lvis_v1_categories.json"))
    print(
        f"relabelling with {class_count} names: {len(ground_truth) / stages['label']['seconds']:.0f} images per second",
        flush=True,
    )

    false_positive_rates = {}
    for name in classes[::8]:
        run_labelling(plain_source, [name], settings={"ray.executor": "local"})
        has_false_positive = [
            bool(boxes)
            for image_name, boxes in read_run_labels(run_directory, None).items()
            if name not in ground_truth[image_name].name
        ]
        false_positive_rates[name] = sum(has_false_positive) / len(has_false_positive)
    print(
        "with a single class, images without it that get a box: "
        f"{sum(false_positive_rates.values()) / len(false_positive_rates):.1%} on average"
    )
    print("  " + ", ".join(f"{name} {rate:.1%}" for name, rate in false_positive_rates.items()))


if __name__ == "__main__":
    main()
