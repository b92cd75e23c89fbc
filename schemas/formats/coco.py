"""Read COCO and LVIS JSON: instance files and caption files."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .. import masks
from ..boxes import HUMAN, Boxes
from ..errors import LexidetError
from ..images.orientation import orient_boxes
from ..io.directory_index import is_in_export_directory
from ..io.local_paths import list_image_roots
from ..io.text import wrap_parse_errors
from ..samples import NO_BOXES, Sample, Source
from ..sources.image_lookup import ImageLocator, ImagePathResolver
from ..sources.sidecars import parse_captions
from ..sources.signatures import read_head
from ..sources.source_warnings import UnsupportedFileError
from ..sources.split_names import get_path_split, parse_split
from .shapes import enclose_rectangle, parse_coordinate, parse_image_size

EXPORT_DESCRIPTION = f"Written by Lexidet. Boxes whose origin is not {HUMAN!r} are model-labelled."
SPLIT_FILE = re.compile(r"(?:instances|captions)_(.+)\.json", re.IGNORECASE)
MODEL_ORIGINS = ("label", "ground", "mine", "detector")  # exported boxes with these are never read as human boxes

wrap_coco_errors = partial(wrap_parse_errors, format="COCO")


def is_coco(data: Any) -> bool:
    return isinstance(data, dict) and isinstance(data.get("images"), list) and "annotations" in data


def is_export(path: Path) -> bool:
    return EXPORT_DESCRIPTION in read_head(path)[:200]


def get_file_name(image: dict[str, Any]) -> str:
    """Return an image's relative path. LVIS v1 has only a URL, which ends like `val2017/000000000139.jpg`."""
    if "file_name" not in image and "coco_url" in image:
        return "/".join(image["coco_url"].split("/")[-2:])
    return image["file_name"].replace("\\", "/")


def _find_images(path: Path, data: dict[str, Any], locator: ImageLocator) -> ImagePathResolver:
    """Look in `X/` for `instances_X.json`, then in the conventional directories, then by name."""
    split = SPLIT_FILE.fullmatch(path.name)
    candidate_directories = list_image_roots(_get_info(data)) + ([split[1], f"images/{split[1]}"] if split else [])
    images = data["images"][:: len(data["images"]) // 100 + 1]
    names = [get_file_name(image) for image in images]
    if "neg_category_ids" in images[0]:  # LVIS annotates COCO's images, whose file names are unique
        parts = ("", "val2017", "train2017", "val", "train", "images")
        candidate_directories += [f"{base}/{part}" for part in parts for base in (".", "coco")]
        names += [name.rpartition("/")[2] for name in names]
    return ImagePathResolver(locator, path, names, candidate_directories)


def _get_info(data: dict[str, Any]) -> dict[str, Any]:
    return data["info"] if isinstance(data.get("info"), dict) else {}


def get_bbox(annotation: dict[str, Any]) -> list[float]:
    """Return an annotation's `bbox`, or the enclosing axis-aligned box if it has a CVAT rotation."""
    bbox = annotation["bbox"]
    if len(bbox) != 4 or not np.isfinite(np.array(bbox, dtype=float)).all():
        raise ValueError(f"a bbox must be four numbers, not {bbox}")
    if not (rotation := _get_attributes(annotation).get("rotation")):
        return list(map(parse_coordinate, bbox))
    left, top, right, bottom = enclose_rectangle(bbox, rotation)
    return [left, top, right - left, bottom - top]


def is_crowd(annotation: dict[str, Any]) -> bool:
    """Return whether `annotation` is a crowd. CVAT sets `iscrowd` on every brush mask, only to mark it as RLE."""
    attributes = _get_attributes(annotation)
    if "occluded" in attributes and isinstance(annotation.get("segmentation"), dict):
        return any(attributes.get(key) in (True, "true") for key in ("is_crowd", "iscrowd"))
    return bool(int(annotation.get("iscrowd") or 0))


def _get_attributes(annotation: dict[str, Any]) -> dict[str, Any]:
    return annotation["attributes"] if isinstance(annotation.get("attributes"), dict) else {}


def build_boxes(annotations: Sequence[dict[str, Any]], names: dict[Any, str], with_masks: bool = False) -> Boxes:
    """Return the human boxes of one image's `annotations`."""
    bboxes = list(map(get_bbox, annotations))
    areas = np.array([annotation.get("area") for annotation in annotations], dtype=float)
    polygons = (annotation.get("segmentation") for annotation in annotations)
    return Boxes.from_xywh(
        bboxes,
        name=[names[annotation["category_id"]] for annotation in annotations],
        crowd=list(map(is_crowd, annotations)),
        area=np.where(np.isfinite(areas), areas, np.nan),
        mask=list(map(masks.encode_polygons, polygons, bboxes, strict=True)) if with_masks else "",
    )


def _list_categories(data: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the categories without Roboflow's first: the project name, an unused supercategory of the others."""
    categories = data.get("categories", [])
    if len(categories) < 2:
        return categories
    first, *other_categories = categories
    is_root = (
        first.get("supercategory") != first["name"]
        and all(category.get("supercategory") == first["name"] for category in other_categories)
        and all(annotation.get("category_id") != first["id"] for annotation in data["annotations"])
    )
    return other_categories if is_root else categories


def add_coco(source: Source, path: Path, data: dict[str, Any], locator: ImageLocator) -> None:
    """Add an instance or caption file to a source."""
    if not data["images"]:
        if data["annotations"]:
            raise LexidetError(f"{path} is not valid COCO: it has annotations, but `images` is empty")
        return
    is_exported = is_in_export_directory(path)
    with wrap_coco_errors(path):
        if any("segments_info" in annotation for annotation in data["annotations"][:1]):
            raise UnsupportedFileError(path, "COCO's panoptic format is not supported; use its instances file")
        images = _find_images(path, data, locator)
        images.use_directory_as_root()
        file_split = parse_split(_get_info(data).get("held_out_split"), get_path_split(source.get_relative_name(path)))
        categories = _list_categories(data)
        names = {category["id"]: str(category["name"]) for category in categories}
        frequency_by_name = {names[category["id"]]: str(category.get("frequency", "")) for category in categories}
        texts, human_annotations, pseudo_labeled = defaultdict(list), defaultdict(list), defaultdict(set)
        present_names = {}
        for annotation in data["annotations"]:
            if "bbox" not in annotation and "caption" in annotation:
                texts[annotation["image_id"]].append(annotation["caption"].strip())
            elif annotation.get("origin") in MODEL_ORIGINS:
                pseudo_labeled[annotation["image_id"]].add(names[annotation["category_id"]])
            else:
                human_annotations[annotation["image_id"]].append(annotation)
                present_names[names[annotation["category_id"]]] = None
        if unknown_image_ids := human_annotations.keys() - {image["id"] for image in data["images"]}:
            raise ValueError(f"boxes refer to image id {unknown_image_ids.pop()!r}, which is not listed")
        for image in data["images"]:
            if not (name := images.resolve_name(_get_listed_path(images.directory, image))):
                continue
            boxes = (
                build_boxes(human_annotations[image["id"]], names, source.keep_masks)
                if image["id"] in human_annotations
                else NO_BOXES
            )
            size = parse_image_size(image.get("width"), image.get("height"))
            if size and "exif_orientation" in image:
                boxes, size = orient_boxes(boxes, size, image["exif_orientation"])
            explicit_names = _get_explicit_complete_classes(image, boxes, names)
            pseudo_names = pseudo_labeled.get(image["id"], ())
            inferred_names = (
                (name for name in present_names if name not in pseudo_names) if len(boxes) or not pseudo_names else ()
            )
            sample = Sample(
                name=name,
                boxes=boxes,
                complete=tuple(inferred_names if explicit_names is None else explicit_names),
                texts=tuple(texts.get(image["id"], parse_captions(image.get("caption")))),
                split=parse_split(image.get("split")) if is_exported and file_split == "train" else file_split,
                has_explicit_complete=explicit_names is not None,
            )
            if "neg_category_ids" in image:
                sample = sample._replace(
                    frequencies=tuple((name, frequency_by_name[name]) for name in sorted(set(boxes.name)))
                )
            source.add_sample(sample._replace(size=size) if sample.is_annotated else sample)
    images.report_missing(is_required=True)
    source.classes += names.values()


def _get_listed_path(directory: Path | None, image: dict[str, Any]) -> str:
    name = get_file_name(image)
    is_flat = directory and "file_name" not in image and not (directory / name).parent.is_dir()
    return name.rpartition("/")[2] if is_flat else name


def _get_explicit_complete_classes(image: dict[str, Any], boxes: Boxes, names: dict[Any, str]) -> list[str] | None:
    """Return the classes that the file declares complete in `image`, or None if it declares none.

    In LVIS, those are exhaustively annotated or verified absent. An export lists them in `complete_category_ids`.
    """
    if "complete_category_ids" in image:
        return [names[category_id] for category_id in image["complete_category_ids"]]
    if "neg_category_ids" not in image:
        return None
    not_exhaustive = {names[category_id] for category_id in image.get("not_exhaustive_category_ids", ())}
    return sorted({*boxes.name, *(names[category_id] for category_id in image["neg_category_ids"])} - not_exhaustive)
