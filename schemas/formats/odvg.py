"""ODVG: one JSON line per image, with `detection` or `grounding`, and GroundingCap's `conversations`."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ..boxes import HUMAN, Boxes
from ..concepts import read_classes
from ..images.orientation import orient_boxes
from ..io.directory_index import is_in_export_directory
from ..io.local_paths import list_image_roots
from ..io.regular_files import open_regular_file
from ..io.text import wrap_parse_errors
from ..samples import Sample, Source
from ..sources.image_lookup import ImageLocator, ImagePathResolver
from ..sources.sidecars import parse_captions
from ..sources.split_names import get_path_split, parse_split
from .shapes import parse_image_size
from .tables import read_json_lines

MAX_PHRASE_CLASS_COUNT = 2000  # more distinct phrases are treated as free text, which the dictionary mines
MAX_NAME_WORDS = 5
CAPTION_INSTRUCTION = "<image>\nDescribe this image in detail."


def is_odvg(path: Path) -> bool:
    """Return whether the first line of `path` is an ODVG record. MMDetection's converters name these files `.json`."""
    if path.suffix.lower() not in (".json", ".jsonl"):
        return False
    try:
        with open_regular_file(path) as file:
            record = json.loads(file.readline(2**24).strip() or file.readline(2**24))
    except OSError, ValueError, RecursionError:
        return False
    return isinstance(record, dict) and "filename" in record and ("detection" in record or "grounding" in record)


def get_label_map_path(path: Path) -> Path:
    return path.with_name(f"{path.stem}_label_map.json")


def _find_images(path: Path, locator: ImageLocator) -> ImagePathResolver:
    with wrap_parse_errors(path, "ODVG"):
        records = [record for _, record in islice(read_json_lines(path), 100)]
        return ImagePathResolver(locator, path, list(map(_get_file_name, records)), list_image_roots(records[0]))


def _get_file_name(record: dict[str, Any]) -> str:
    return record["filename"].replace("\\", "/")


def add_odvg(source: Source, path: Path, locator: ImageLocator) -> None:
    images = _find_images(path, locator)
    images.use_directory_as_root()
    label_map_path = next(filter(Path.is_file, (get_label_map_path(path), path.with_name("label_map.json"))), None)
    labels: dict[str, int] = {}  # the label index of each class in the detection records
    phrases: dict[str, None] = {}
    file_split, is_exported = get_path_split(source.get_relative_name(path)), is_in_export_directory(path)

    def read_samples() -> Iterator[Sample]:
        for line_number, record in read_json_lines(path):
            with wrap_parse_errors(f"{path}, line {line_number},", "ODVG"):
                sample = (
                    _parse_detection(record, labels) if "detection" in record else _parse_grounding(record["grounding"])
                )
                answers = [turn["value"] for turn in record.get("conversations") or () if turn["from"] == "gpt"]
                if not (name := images.resolve_name(_get_file_name(record))):
                    continue
                boxes, size = sample.boxes, parse_image_size(record.get("width"), record.get("height"))
                if size and "exif_orientation" in record:
                    boxes, size = orient_boxes(boxes, size, record["exif_orientation"])
                split = parse_split(record.get("held_out_split"), file_split)
                sample = sample._replace(
                    name=name,
                    boxes=boxes,
                    texts=sample.texts + parse_captions(answers),
                    size=size,
                    split=parse_split(record.get("split")) if is_exported and split == "train" else split,
                )
            if "detection" not in record and len(phrases) <= MAX_PHRASE_CLASS_COUNT:
                phrases.update(dict.fromkeys([*sample.complete, *sample.boxes.name]))
            yield sample
        images.report_missing(is_required=True)

    source.add_annotated_samples(read_samples())
    source.classes += read_classes(label_map_path) if label_map_path else []
    source.classes += sorted(labels, key=labels.__getitem__)
    source.classes += phrases if len(phrases) <= MAX_PHRASE_CLASS_COUNT else []


def _parse_bboxes(bbox: Any) -> list[list[float]]:
    corners = np.array(bbox, dtype=float)
    if corners.size and (corners.shape[-1:] != (4,) or corners.ndim > 2 or not np.isfinite(corners).all()):
        raise ValueError(f"a bbox must be four numbers, or a list of such, not {bbox}")
    return corners.reshape(-1, 4).tolist()


def _parse_detection(record: dict[str, Any], labels: dict[str, int]) -> Sample:
    boxes = []
    for instance in (*record["detection"]["instances"], *record["detection"].get("crowds", ())):
        labels.setdefault(name := str(instance["category"]), int(instance["label"]))
        if instance.get("origin", HUMAN) == HUMAN:
            crowd = bool(instance.get("iscrowd"))
            boxes += [{"xyxy": xyxy, "name": name, "crowd": crowd} for xyxy in _parse_bboxes(instance["bbox"])]
    complete = record["detection"].get("complete")
    return Sample("", Boxes.from_records(boxes), tuple(complete or ()), has_explicit_complete=complete is not None)


def _parse_grounding(record: dict[str, Any]) -> Sample:
    """Return a sample whose boxes are named by their phrases.

    Classes are complete only if the text is a list of names, such as `cat. dog.`.
    """
    text, corners, names, phrases = record["caption"], [], [], []
    for region in record["regions"]:
        phrase = region.get("phrase") or ""
        name = " ".join((phrase if isinstance(phrase, str) else " ".join(phrase)).split())
        spans = [[int(start), int(end)] for start, end in region.get("tokens_positive") or ()]
        if not all(0 <= start < end <= len(text) for start, end in spans):
            raise ValueError(f"tokens_positive {spans} are not character spans of {text!r}")
        if not spans and (match := re.search(re.escape(name), text, re.IGNORECASE)) and name:
            spans = [list(match.span())]
        for xyxy in _parse_bboxes(region["bbox"]):
            phrases += [{"text": text, "spans": spans, "box": len(corners)}] if spans else []
            corners.append(xyxy)
            names.append(name or " ".join(text[start:end] for start, end in spans))
    boxes = Boxes.from_xyxy(corners, name=names)
    parts = tuple(dict.fromkeys(" ".join(part.split()) for part in re.split(r"\.(?:\s|$)", text) if part.strip()))
    if names and set(names) <= set(parts) and all(len(part.split()) <= MAX_NAME_WORDS for part in parts):
        return Sample("", boxes, parts, has_explicit_complete=True)
    return Sample("", boxes, texts=parse_captions(text), has_explicit_complete=True, phrases=tuple(phrases))
