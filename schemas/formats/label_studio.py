"""Label Studio's own exports: JSON, JSON-MIN, and the CSV or TSV form of JSON-MIN."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from ..images.decoding import IMAGE_SUFFIXES
from ..io.text import wrap_parse_errors
from ..samples import Sample, Source
from ..sources.image_lookup import ImageLocator, ImagePathResolver
from ..sources.source_warnings import UnsupportedFileError
from ..sources.split_names import get_annotation_split
from .shapes import (
    AnnotationShape,
    Corners,
    build_boxes,
    describe_skipped_shapes,
    enclose_ellipse,
    enclose_points,
    enclose_rectangle,
    parse_image_size,
)

Record = dict[str, Any]
GEOMETRY_KEYS = frozenset(("x", "points", "rle"))
FORMAT_NAME = "Label Studio"


class LabelStudioTask(NamedTuple):
    image: str
    regions: list[Record] | None  # in JSON-MIN's flat form; None if no annotation was submitted


def is_label_studio(data: Any) -> bool:
    records = data if isinstance(data, list) else [data]
    return any(isinstance(record, dict) and (_is_full_task(record) or _list_flat_regions(record)) for record in records)


def is_label_studio_table(first_rows: list[list[Any]]) -> bool:
    headers = first_rows[0] if first_rows else []
    has_regions = any(isinstance(cell, str) and '"original_width"' in cell for row in first_rows for cell in row)
    return has_regions or ("annotation_id" in headers and "annotator" in headers and "lead_time" in headers)


def parse_table_rows(path: Path, rows: Iterator[list[Any]]) -> list[Record]:
    """Return the rows of a CSV export as JSON-MIN records."""
    headers = next(rows)
    with wrap_parse_errors(path, f"{FORMAT_NAME} CSV"):
        return [
            {
                header: json.loads(cell) if str(cell).startswith("[{") else cell
                for header, cell in zip(headers, row, strict=False)
            }
            for row in rows
        ]


def get_latest_annotation(task: Record) -> Record | None:
    """Return the latest annotation that was submitted and not skipped."""
    annotations = task.get("annotations") or task.get("completions") or ()
    submitted = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    return max(reversed(submitted), key=lambda annotation: annotation.get("updated_at") or "", default=None)


def read_label_studio(source: Source, path: Path, data: Any, locator: ImageLocator) -> list[Sample]:
    """Return the samples of the annotated tasks, and add the images of the others to `source`."""
    images, samples = ImagePathResolver(locator, path), []
    with wrap_parse_errors(path, FORMAT_NAME):
        records = sorted(data if isinstance(data, list) else [data], key=lambda record: str(record.get("updated_at")))
        # JSON-MIN has a record for each annotation of a task; the latest replaces the others.
        tasks = {task.image: task for task in map(_parse_task, records) if task.regions is not None}
        if isinstance(data, list) and not any(task.regions for task in tasks.values()):
            raise UnsupportedFileError(
                path, f"its {FORMAT_NAME} tasks have no submitted regions; predictions are not read"
            )
        for task in ({task.image: task for task in map(_parse_task, records)} | tasks).values():
            if not (name := images.resolve_name(task.image)):
                continue
            sample = Sample(name, split=get_annotation_split(source.get_relative_name(path), name))
            if task.regions is None:
                source.add_sample(sample)
            else:
                samples.append(_add_regions(source, path, sample, task.regions))
    images.report_missing()
    return samples


def _is_full_task(record: Record) -> bool:
    has_results = not record.keys().isdisjoint({"annotations", "completions", "predictions"})
    return has_results and isinstance(record.get("data"), dict)


def _list_flat_regions(record: Record) -> list[Record]:
    entries = chain.from_iterable(value for value in record.values() if isinstance(value, list))
    return [
        entry
        for entry in entries
        if isinstance(entry, dict)
        and not GEOMETRY_KEYS.isdisjoint(entry)
        and any(key == "original_width" or key.endswith("labels") for key in entry)
    ]


def _parse_task(record: Record) -> LabelStudioTask:
    if not isinstance(record.get("data"), dict):
        regions = _list_flat_regions(record)
        return LabelStudioTask(_find_image_path(record), regions if regions or record.get("annotation_id") else None)
    if not (annotation := get_latest_annotation(record)):
        return LabelStudioTask(_find_image_path(record["data"]), None)
    flattened = ({**result, **result.get("value", {})} for result in annotation["result"])
    return LabelStudioTask(
        _find_image_path(record["data"]), [region for region in flattened if GEOMETRY_KEYS & region.keys()]
    )


def _find_image_path(fields: Record) -> str:
    """Return the path in a task's image URL, such as `/data/local-files/?d=site/a%20b.jpg`."""
    for value in (fields.get("image"), *fields.values()):
        if isinstance(value, str):
            url_path, _, query = value.partition("?")
            path = unquote(query[2:] if query.startswith("d=") else url_path).replace("\\", "/")
            if path[path.rfind(".") :].lower() in IMAGE_SUFFIXES:
                return path
    if "image" in fields:
        return str(fields["image"])[:200]
    raise ValueError(f"a task has no image path among its fields {list(fields)}")


def enclose_region(region: Record, size: tuple[int, int]) -> Corners | None:
    """Return a region's box in pixels of an image of `size`, or None for a key point or a brush stroke."""

    def scale_point(x: Any, y: Any) -> tuple[float, float]:
        return float(x) * size[0] / 100, float(y) * size[1] / 100

    if "points" in region:
        return enclose_points(scale_point(*point) for point in region["points"])
    if "radiusX" in region:
        radii = scale_point(region["radiusX"], region["radiusY"])
        return enclose_ellipse(scale_point(region["x"], region["y"]), radii, region.get("rotation"))
    if "height" in region or "rectanglelabels" in region:
        xywh = (*scale_point(region["x"], region["y"]), *scale_point(region["width"], region["height"]))
        return enclose_rectangle(xywh, region.get("rotation"), pivot=0)
    return None


def _list_labels(region: Record) -> Iterable[str]:
    return (str(label) for key, labels in region.items() if key.endswith("labels") for label in labels)


def _add_regions(source: Source, path: Path, sample: Sample, regions: list[Record]) -> Sample:
    sizes = (parse_image_size(region.get("original_width"), region.get("original_height")) for region in regions)
    size = next(filter(None, sizes), None)
    # A <Rectangle> with separate <Labels>, and each per-region attribute, repeats the geometry in another region.
    labels_by_box: dict[Corners, dict[str, None]] = {}
    for region in regions:
        if not size and region.get("rotation"):
            raise ValueError(f"a rotated region of {sample.name} has no original_width and original_height")
        if corners := enclose_region(region, size or (1, 1)):
            labels_by_box.setdefault(corners, {}).update(dict.fromkeys(_list_labels(region)))
        else:
            source.add_warning(path, describe_skipped_shapes("brush" if "rle" in region else "keypoint"))
    has_unlabeled_box = not all(labels_by_box.values())
    if has_unlabeled_box:
        source.add_warning(path, "regions without a label were skipped")
    boxes = build_boxes(
        AnnotationShape(label, corners) for corners, labels in labels_by_box.items() for label in labels
    )
    # With a skipped object in the image, no class is known to be complete.
    is_partial = has_unlabeled_box or any("rle" in region for region in regions)
    return sample._replace(boxes=boxes, size=size, is_normalized=not size, has_explicit_complete=is_partial)
