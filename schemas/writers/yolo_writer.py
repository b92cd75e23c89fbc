"""Write a data set in YOLO format."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path, PurePosixPath

import numpy as np
import yaml

from ..boxes import Boxes
from ..formats.yolo.configs import ORIGINS_FILE
from ..masks import join_polygons
from ..records import Row


def get_image_directory(image: Row) -> str:
    return f"images/{image['split']}"


def write_yolo(output_directory: Path, images: Iterable[Row], classes: Sequence[str], polygons: bool = False) -> None:
    """Write the labels of images whose `name` is that of a file in their `get_image_directory`.

    With `polygons`, every row is one, since a segmentation data set cannot mix the two kinds of row.
    """
    splits = ["train", "val", *["test"] * (output_directory / "images/test").is_dir()]
    config = {split: f"images/{split}" for split in splits} | {"nc": len(classes), "names": [*classes]}
    config_text = yaml.safe_dump(config | {"origins": ORIGINS_FILE}, sort_keys=False, allow_unicode=True)
    (output_directory / "data.yaml").write_text(config_text, encoding="utf-8")
    for subdirectory, split in product(("images", "labels"), splits):
        (output_directory / subdirectory / split).mkdir(parents=True, exist_ok=True)
    labels = {name: label for label, name in enumerate(classes)}
    with open(output_directory / ORIGINS_FILE, "w", encoding="utf-8") as origins:
        for image in images:
            stem, size = PurePosixPath(image["name"]).stem, [image["width"], image["height"]]
            boxes = replace(image["boxes"], xyxy=(image["boxes"].xyxy / [*size, *size]).clip(0, 1))
            objects, crowds = boxes[~boxes.crowd], boxes[boxes.crowd]  # a label line is always one object
            if polygons:
                outlines = list(map(join_polygons, objects.mask, objects.xywh, strict=True))
                label_rows = [outline.ravel().tolist() for outline in outlines]
                # A reader derives each box from its polygon, and must find that box in the origins.
                extents = [[*outline.min(0), *outline.max(0)] for outline in outlines]
                objects = replace(objects, xyxy=np.reshape(extents, (-1, 4)))
            else:
                label_rows = np.hstack([(objects.xyxy[:, :2] + objects.xyxy[:, 2:]) / 2, objects.xywh[:, 2:]]).tolist()
            lines = (
                f"{labels[name]} {' '.join(f'{value:.10f}' for value in values)}\n"
                for name, values in zip(objects.name, label_rows, strict=True)
            )
            (output_directory / "labels" / image["split"] / f"{stem}.txt").write_text("".join(lines))
            record = {"image": stem, "complete": image["complete"], "boxes": _make_records(objects)}
            origins.write(json.dumps(record | {"crowds": _make_records(crowds)}, ensure_ascii=False) + "\n")


def _make_records(boxes: Boxes) -> list[Row]:
    return [{key: box[key] for key in ("xyxy", "name", "origin", "score", "crowd")} for box in boxes.to_records()]
