"""Write a data set in COCO format."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

from .. import masks
from ..formats.coco import EXPORT_DESCRIPTION
from ..io.disk_dict import DiskDict
from ..records import Row


def iterate_coco_json(images: DiskDict[Row], classes: Sequence[str], header: dict[str, str]) -> Iterator[str]:
    """Yield a COCO data set as JSON fragments. `header` goes into `info`, and locates the images.

    Each of `images` has `name`, `width`, `height` and `boxes`, and optionally `complete` and `split`.
    """
    encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
    yield '{"info": ' + encode({"description": EXPORT_DESCRIPTION, **header})
    for key, entries in _build_sections(images, classes).items():
        yield f', "{key}": ['
        yield from ((", " if index else "") + encode(entry) for index, entry in enumerate(entries))
        yield "]"
    yield "}"


def _build_sections(images: DiskDict[Row], classes: Sequence[str]) -> dict[str, Iterable[dict[str, Any]]]:
    # Ids start at 1, since COCO's metrics use 0 for "unmatched".
    category_ids = {name: category_id for category_id, name in enumerate(classes, 1)}
    return {
        "licenses": [],
        "images": (
            _build_image_entry(entry_id, image, category_ids) for entry_id, image in enumerate(images.values(), 1)
        ),
        "annotations": _iterate_annotations(images.values(), category_ids),
        "categories": [{"id": entry_id, "name": name} for name, entry_id in category_ids.items()],
    }


def _build_image_entry(image_id: int, image: Row, category_ids: dict[str, int]) -> dict[str, Any]:
    entry = {"id": image_id, "file_name": image["name"]}
    entry |= {key: image[key] for key in ("width", "height", "split", "exif_orientation") if key in image}
    if "complete" in image:
        entry["complete_category_ids"] = [category_ids[name] for name in image["complete"]]
    return entry


def _iterate_annotations(images: Iterable[Row], category_ids: dict[str, int]) -> Iterator[dict[str, Any]]:
    annotation_ids = count(1)
    for image_id, image in enumerate(images, 1):
        for box, bbox in zip(image["boxes"].to_records(), image["boxes"].xywh.round(4).tolist(), strict=True):
            yield {
                "id": next(annotation_ids),
                "image_id": image_id,
                "category_id": category_ids[box["name"]],
                "bbox": bbox,
                "area": box.get("area", round(bbox[2] * bbox[3], 4)),
                "iscrowd": int(box["crowd"]),
                "origin": box["origin"],
                **({"segmentation": masks.to_coco_segmentation(box["mask"], bbox)} if "mask" in box else {}),
                **{
                    key: box[key]
                    for key in ("score", "objectness", "name_score", "label_score", "ground_score", "detector_scores")
                    if key in box
                },
            }
