"""Write review batches for CVAT and Label Studio, and read their exports.

These tools preserve little metadata but an image's file name, so that name encodes the image's id and a checksum of
the exported boxes.
"""

import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from ..boxes import Boxes
from ..class_names import normalize_name
from ..errors import LexidetError, summarize_error
from ..formats import coco, label_studio
from ..formats.shapes import parse_image_size
from ..io.atomic import write_json, write_text
from ..io.fingerprints import compute_fingerprint
from ..io.text import read_json, wrap_parse_errors
from ..io.xml_text import escape_control_characters
from ..records import Row

REVIEW_IMAGE_NAME = re.compile(r"\d+-([0-9a-f]{24})-([0-9a-f]{8})")
MAX_STEM_CHARACTERS = 48  # of up to 4 bytes each, in a file name of at most 255
EXPORT_HINT = "export COCO 1.0 from CVAT, or JSON from Label Studio"


def _compute_box_checksum(boxes: Boxes) -> str:
    coordinates = (boxes.xyxy * 100).round().astype(int).tolist()  # CVAT keeps two decimals
    return compute_fingerprint(sorted(zip(map(normalize_name, boxes.name), coordinates, strict=True)))[:8]


def format_review_image_name(rank: int, image: Row, suffix: str) -> str:
    """Return a file name that ends with the photo's own, reduced to characters that every tool and URL accepts."""
    stem = re.sub(r"[^\w.-]", "_", PurePath(image["name"]).stem)[:MAX_STEM_CHARACTERS]
    return f"{rank:05d}-{image['id']}-{_compute_box_checksum(image['boxes'])}-{stem}.{suffix}"


def write_cvat(path: Path, images: Sequence[Row], classes: Sequence[str], image_directory: Path) -> None:
    """Write a zip in CVAT's "COCO 1.0" format, without extra fields, which CVAT would turn into attributes."""
    category_ids = {name: entry_id for entry_id, name in enumerate(classes, 1)}
    boxes = [
        {"image_id": entry_id, "category_id": category_ids[name], "bbox": bbox, "area": round(bbox[2] * bbox[3], 2)}
        for entry_id, image in enumerate(images, 1)
        for name, bbox in zip(image["boxes"].name, image["boxes"].xywh.round(2).tolist(), strict=True)
    ]
    data = {
        "info": {},
        "licenses": [],
        "categories": [{"id": entry_id, "name": name, "supercategory": ""} for name, entry_id in category_ids.items()],
        "images": [
            {"id": entry_id, "file_name": image["name"], "width": image["width"], "height": image["height"]}
            for entry_id, image in enumerate(images, 1)
        ],
        "annotations": [
            {"id": entry_id, **box, "segmentation": [], "iscrowd": 0} for entry_id, box in enumerate(boxes, 1)
        ],
    }
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("annotations/instances_default.json", json.dumps(data))
        for image in images:
            archive.write(image_directory / image["name"], f"images/default/{image['name']}")


def write_label_studio(path: Path, images: Sequence[Row], classes: Sequence[str], image_directory: Path) -> None:
    """Write tasks whose boxes are predictions to `path`, and their labelling interface beside it as XML."""
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true")
    labels = ElementTree.SubElement(view, "RectangleLabels", name="label", toName="image", canRotate="false")
    for name in classes:
        ElementTree.SubElement(labels, "Label", value=escape_control_characters(name))
    ElementTree.indent(view)
    write_text(path.with_suffix(".xml"), ElementTree.tostring(view, encoding="unicode") + "\n")
    tasks = [
        {
            "data": {
                "image": f"/data/local-files/?d={image_directory.name}/{quote(image['name'])}",
                "classes": list(classes),
            },
            "predictions": [{"model_version": "lexidet", "result": list(_iterate_regions(image))}],
        }
        for image in images
    ]
    write_json(path, tasks, indent=None)


def _iterate_regions(image: Row) -> Iterator[dict[str, Any]]:
    boxes, size = image["boxes"], [image["width"], image["height"]]
    for index, (name, xywh_percent) in enumerate(
        zip(boxes.name, (100 * boxes.xywh / (size * 2)).tolist(), strict=True)
    ):
        geometry = dict(zip(("x", "y", "width", "height"), xywh_percent, strict=True))
        yield {
            "id": f"box{index}",
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": size[0],
            "original_height": size[1],
            "image_rotation": 0,
            "value": {**geometry, "rotation": 0, "rectanglelabels": [escape_control_characters(name)]},
        }


@dataclass(frozen=True)
class ReviewedImage:
    """One image of an annotation tool's export."""

    file_name: str
    boxes: Boxes
    size: tuple[int, int] | None  # of the image that the boxes were drawn on
    complete: list[str]  # the labels that the tool offered
    is_reviewed: bool | None  # whether an annotation was submitted; None for CVAT, which does not record it

    @property
    def id(self) -> str | None:
        match = REVIEW_IMAGE_NAME.search(self.file_name)
        return match[1] if match else None

    @property
    def is_changed(self) -> bool:
        return f"{self.id}-{_compute_box_checksum(self.boxes)}" not in self.file_name


def read_reviewed_images(path: Path) -> list[ReviewedImage]:
    reviewed_images = []
    for data in _read_zip_export(path) if zipfile.is_zipfile(path) else [_read_json_export(path)]:
        if isinstance(data, list) and all(isinstance(task, dict) and "data" in task for task in data):
            with wrap_parse_errors(path, "Label Studio JSON"):
                reviewed_images += map(_parse_task, data)
        elif isinstance(data, dict) and data.keys() >= {"images", "annotations", "categories"}:
            with wrap_parse_errors(path, "COCO"):
                if (data.get("info") or {}).get("contributor") == "Label Studio":
                    raise LexidetError(f"{path} does not distinguish skipped images from empty ones; {EXPORT_HINT}")
                reviewed_images += _parse_coco(data)
    if not reviewed_images:
        raise LexidetError(f"{path} lists no images in a form that Lexidet reads; {EXPORT_HINT}")
    return reviewed_images


def _read_json_export(path: Path) -> Any:
    if path.is_dir() or path.suffix.lower() in (".xml", ".csv", ".tsv"):
        raise LexidetError(f"{path} is not a JSON or zip file; {EXPORT_HINT}")
    return read_json(path)


def _read_zip_export(path: Path) -> Iterator[Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if name.lower().endswith(".json") and not name.startswith("__MACOSX/"):
                    yield json.loads(archive.read(name))
    except (zipfile.BadZipFile, ValueError, RuntimeError) as error:
        raise LexidetError(f"{path} cannot be unpacked: {summarize_error(error)}") from error


def _parse_coco(data: dict[str, Any]) -> Iterator[ReviewedImage]:
    names = {category["id"]: str(category["name"]) for category in data["categories"]}
    annotations_by_image = defaultdict(list)
    for entry in data["annotations"]:
        annotations_by_image[entry["image_id"]].append(entry)
    if unknown_image_ids := annotations_by_image.keys() - {image["id"] for image in data["images"]}:
        raise ValueError(f"boxes refer to image id {unknown_image_ids.pop()!r}, which is not listed")
    for image in data["images"]:
        boxes = coco.build_boxes(annotations_by_image[image["id"]], names)
        size = _require_image_size(image["width"], image["height"])
        yield ReviewedImage(str(image["file_name"]), boxes, size, list(names.values()), is_reviewed=None)


def _parse_task(task: dict[str, Any]) -> ReviewedImage:
    """Return the image of a Label Studio task, with its latest annotation that was submitted and not skipped."""
    annotation = label_studio.get_latest_annotation(task)
    classes = [str(name) for name in task["data"].get("classes", ())]
    unescaped = {escape_control_characters(name): name for name in classes}
    file_name, records, size = str(task["data"]["image"]), [], None
    for region in annotation["result"] if annotation else ():
        if region["type"] == "rectanglelabels":
            value, size = region["value"], _require_image_size(region["original_width"], region["original_height"])
            if not value["rectanglelabels"]:
                raise ValueError(f"a box on {file_name} has no label")
            corners = label_studio.enclose_region(value, size)
            records += [{"xyxy": corners, "name": unescaped.get(name, str(name))} for name in value["rectanglelabels"]]
        elif "original_width" in region:  # ignoring it would label the object as background
            raise ValueError(f"{file_name} has a region of type {region['type']}, and only rectanglelabels is read")
    return ReviewedImage(file_name, Boxes.from_records(records), size, classes, is_reviewed=annotation is not None)


def _require_image_size(width: Any, height: Any) -> tuple[int, int]:
    if not (size := parse_image_size(width, height)):
        raise ValueError(f"an image cannot be {width} by {height} pixels")
    return size


def round_coordinates(boxes: Boxes) -> Boxes:
    return replace(boxes, xyxy=boxes.xyxy.round(2))
