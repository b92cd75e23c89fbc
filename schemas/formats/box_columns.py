"""Identify the columns of a table of boxes from its header, or from its values if it has none."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..images.decoding import IMAGE_SUFFIXES
from ..sources.source_warnings import UnsupportedFileError

# `position` is a pair of columns named x and y, which are the top left corner only if the unit is pixels.
BoxConvention = Literal["corners", "top_left", "center", "position"]
CORNER_HEADERS = (
    "xmin ymin xmax ymax", "minx miny maxx maxy", "x0 y0 x1 y1", "x1 y1 x2 y2", "left top right bottom",
    "xtl ytl xbr ybr",
)  # fmt: skip
ORIGIN_HEADERS: dict[str, BoxConvention] = {
    **dict.fromkeys(
        ("cx cy", "xc yc", "xcenter ycenter", "centerx centery", "xcentre ycentre", "centrex centrey"), "center"
    ),
    **dict.fromkeys(("xmin ymin", "left top", "x0 y0", "x1 y1", "xtl ytl"), "top_left"),
    "x y": "position",
}
CLASS_HEADERS = (
    "classname", "labelname", "categoryname", "class", "label", "category", "classes", "labels", "object", "species",
    "tag", "name",
)  # fmt: skip
IMAGE_HEADERS = ("imageid", "image", "imagename", "imagepath", "filename", "filepath", "file", "path", "img", "frame")
BOX_PREFIX = re.compile(r"^(?:boundingbox|bbox|box|rect|bb)(?=.)")
HEADER_HINT = "add a header such as `filename,xmin,ymin,xmax,ymax,class`"


class AmbiguousTableError(UnsupportedFileError):
    """A table of boxes whose columns or coordinate convention cannot be determined."""


class BoxColumns(NamedTuple):
    """Column indexes. `headers` is empty for a table without a header."""

    first_row: int
    headers: list[str]
    convention: BoxConvention
    coordinates: list[int]
    image: int
    label: int
    image_width: int | None = None
    image_height: int | None = None
    crowd: int | None = None
    split: int | None = None


def normalize_header(header: Any) -> str:
    """Return `header` in lower case, without punctuation or a unit: `X-Min (px)` is `xmin`."""
    return re.sub(r"[\W_]|\(.*?\)|(?<=[ _])(?:px|pixels)$", "", str(header)[:100].lower())


def _has_image_suffix(cell: Any) -> bool:
    return isinstance(cell, str) and cell[cell.rfind(".") :].lower() in IMAGE_SUFFIXES


def _is_number(cell: Any) -> bool:
    return bool(re.fullmatch(r"-?\d+(?:[.,]\d+)?(?:[eE][+-]?\d+)?", str(cell)))


def find_box_columns(path: Path, first_rows: list[list[Any]]) -> BoxColumns | None:
    """Return the columns of a table of boxes, or None if `first_rows` are those of another kind of table."""
    for index, row in enumerate(first_rows):
        if any(map(_has_image_suffix, row)) and (index or sum(map(bool, row)) > 1 or len(row) > 1):
            return None if index else _find_headerless_columns(path, first_rows)
        if columns := _match_header(path, list(map(normalize_header, row)), index + 1, first_rows[index + 1 :]):
            return columns
    return None


def _find_headerless_columns(path: Path, rows: list[list[Any]]) -> BoxColumns | None:
    """Return the columns of RetinaNet's `path,x1,y1,x2,y2,class`, the only conventional headerless layout."""
    box_rows = [row for row in rows if sum(map(_is_number, row)) >= 4]
    if not box_rows:
        return None
    row = box_rows[0]
    if len(row) >= 6 and not any(row[6:]) and _has_image_suffix(row[0]) and all(map(_is_number, row[1:5])):
        return BoxColumns(0, [], "corners", [1, 2, 3, 4], image=0, label=5)
    raise AmbiguousTableError(path, f"it has no header, and its rows are not `path,x1,y1,x2,y2,class`; {HEADER_HINT}")


def _match_header(path: Path, headers: list[str], first_row: int, rows: Sequence[list[Any]]) -> BoxColumns | None:
    indexes = {header: index for index, header in reversed(list(enumerate(headers)))}
    prefixed = {BOX_PREFIX.sub("", header): index for header, index in indexes.items() if BOX_PREFIX.match(header)}
    box_indexes = indexes | prefixed  # `bbox_width` is the box's width even where `width` is the image's
    layouts: dict[str, BoxConvention] = dict.fromkeys(CORNER_HEADERS, "corners")
    for origin, origin_convention in ORIGIN_HEADERS.items():
        layouts[f"{origin} w h"] = layouts[f"{origin} width height"] = origin_convention
    matches = [key for key in layouts if set(key.split()) <= box_indexes.keys()]
    if not matches:
        header = next((header for header in ("bbox", "box", "boxes", "bboxes") if header in indexes), None)
        if header and sum(map(bool, headers)) > 1:  # a single cell is a title above the header
            raise AmbiguousTableError(
                path, f"the column `{header}` has an unknown box convention; use columns xmin, ymin, xmax and ymax"
            )
        return None
    if "x3" in box_indexes or "angle" in box_indexes or "rotation" in box_indexes:
        raise AmbiguousTableError(
            path, "its boxes are rotated, by an unknown convention; use xmin, ymin, xmax and ymax"
        )
    layout = matches[0].split()
    coordinates = [box_indexes[header] for header in layout]
    if repeated := [headers[index] for index in coordinates if headers.count(headers[index]) > 1]:
        raise AmbiguousTableError(path, f"it has several columns named `{repeated[0]}`; rename all but the box's")

    def find_column(candidates: Iterable[str], *used_indexes: int) -> int | None:
        matching = (indexes[header] for header in candidates if header in indexes)
        return next((index for index in matching if index not in (*coordinates, *used_indexes)), None)

    def count_paths(index: int) -> tuple[int, int]:
        cells = [row[index] for row in rows if index < len(row) and _has_image_suffix(row[index])]
        return len(cells), sum("/" in cell and "://" not in cell for cell in cells)

    image = max(range(len(headers)), key=count_paths)
    if (image := image if count_paths(image)[0] else find_column(IMAGE_HEADERS)) is None:
        raise AmbiguousTableError(path, "it has box columns but no column of images; name that column `filename`")
    if (label := find_column(CLASS_HEADERS, image)) is None:
        raise AmbiguousTableError(path, "it has box columns but no column of class names; name that column `class`")
    return BoxColumns(
        first_row,
        headers,
        layouts[matches[0]],
        coordinates,
        image,
        label,
        image_width=find_column(
            ("imagewidth", "imgwidth", "imgw", *(["width"] if "width" not in layout or prefixed else []))
        ),
        image_height=find_column(
            ("imageheight", "imgheight", "imgh", *(["height"] if "height" not in layout or prefixed else []))
        ),
        crowd=find_column(("iscrowd", "crowd", "isgroupof", "difficult")),
        split=find_column(("split", "subset", "set")),
    )
