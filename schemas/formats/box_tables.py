"""Tables with one box per row, such as the CSV formats of TensorFlow, Roboflow, RetinaNet and Open Images."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from ..io.disk_dict import create_scratch_database
from ..io.text import wrap_parse_errors
from ..samples import Sample, Source
from ..sources.image_lookup import ImageLocator, ImagePathResolver
from ..sources.sidecars import parse_captions
from ..sources.source_warnings import UnsupportedFileError
from ..sources.split_names import get_annotation_split, parse_split
from .box_columns import HEADER_HINT, AmbiguousTableError, BoxColumns, normalize_header
from .shapes import AnnotationShape, build_boxes, enclose_points, enclose_rectangle, parse_coordinate, parse_image_size
from .tables import read_delimited_rows

# A table with no larger coordinate is normalized. The limit exceeds 1 since boxes may extend past the image.
MAX_NORMALIZED_COORDINATE = 1.5
OPEN_IMAGES_LABEL = re.compile(r"/[mg]/\w+")
EMPTY_CELLS = ("", "na", "n/a", "nan", "null", "none")


class BoxRow(NamedTuple):
    image: str
    label: str  # empty in the row of an image that has no box
    x: float
    y: float
    x2_or_width: float  # the right edge or the width
    y2_or_height: float
    width: int | None
    height: int | None
    crowd: bool
    split: str
    caption: str


def add_box_table(
    source: Source, path: Path, rows: Iterable[list[Any]], columns: BoxColumns, locator: ImageLocator
) -> None:
    """Add a table's images. `rows` are all of its rows, including the header."""
    database = create_scratch_database(f"CREATE TABLE boxes ({', '.join(BoxRow._fields)})")
    database.executemany(
        f"INSERT INTO boxes VALUES ({', '.join('?' * len(BoxRow._fields))})", _parse_rows(path, rows, columns)
    )
    max_coordinate, has_inverted_corners = database.execute(
        "SELECT max(max(x, y, x2_or_width, y2_or_height)), max(x2_or_width < x OR y2_or_height < y) "
        "FROM boxes WHERE label != ''"
    ).fetchone()
    is_normalized = max_coordinate is not None and max_coordinate <= MAX_NORMALIZED_COORDINATE
    if is_normalized and columns.convention == "position":
        raise AmbiguousTableError(
            path,
            "x and y are normalized, and may be a box's center or its corner; name them cx and cy, or xmin and ymin",
        )
    if has_inverted_corners and not columns.headers:
        raise AmbiguousTableError(
            path, f"it has no header, and some rows are not `x1,y1,x2,y2` in order; {HEADER_HINT}"
        )
    labels = [label for (label,) in database.execute("SELECT DISTINCT label FROM boxes WHERE label != ''")]
    is_open_images = bool(labels) and all(map(OPEN_IMAGES_LABEL.fullmatch, labels))
    class_names = _read_open_images_names(path, labels) if is_open_images else {}
    first_names = [name for (name,) in database.execute("SELECT DISTINCT image FROM boxes LIMIT 100")]
    if not first_names:
        raise UnsupportedFileError(path, "it has box columns but no rows")
    images = ImagePathResolver(locator, path, first_names)

    def read_samples() -> Iterator[Sample]:
        sorted_rows = map(BoxRow._make, database.execute("SELECT * FROM boxes ORDER BY image, rowid"))
        for listed_path, group in groupby(sorted_rows, attrgetter("image")):
            if not (name := images.resolve_name(listed_path)):
                continue
            image_rows = list(group)
            first_row = image_rows[0]
            boxes = build_boxes(_build_shape(row, columns, class_names) for row in image_rows if row.label)
            yield Sample(
                name,
                boxes,
                # Open Images annotates only the classes that were verified in an image.
                complete=tuple(sorted(set(boxes.name))) if is_open_images else (),
                has_explicit_complete=is_open_images,
                texts=tuple(dict.fromkeys(parse_captions([row.caption for row in image_rows]))),
                size=None if is_normalized else parse_image_size(first_row.width, first_row.height),
                is_normalized=is_normalized,
                split=parse_split(first_row.split, get_annotation_split(source.get_relative_name(path), name)),
            )
        images.report_missing()

    source.classes += source.add_annotated_samples(read_samples())


def _build_shape(row: BoxRow, columns: BoxColumns, class_names: dict[str, str]) -> AnnotationShape:
    if columns.convention == "corners":
        corners = enclose_points([(row.x, row.y), (row.x2_or_width, row.y2_or_height)])
    else:
        offset = 0.5 if columns.convention == "center" else 0
        corners = enclose_rectangle(
            (row.x - offset * row.x2_or_width, row.y - offset * row.y2_or_height, row.x2_or_width, row.y2_or_height)
        )
    return AnnotationShape(class_names.get(row.label, row.label), corners, crowd=bool(row.crowd))


def _parse_rows(path: Path, rows: Iterable[list[Any]], columns: BoxColumns) -> Iterator[BoxRow]:
    caption_column = next((index for index, header in enumerate(columns.headers) if "caption" in header), None)
    for row in islice(rows, columns.first_row, None):
        cells = ["" if cell is None else str(cell).strip() for cell in row]
        is_comment = sum(map(bool, cells)) == 1 and cells[0].startswith(("#", "```"))
        is_header = (
            normalize_header(cells[0]) in columns.headers[:1] and list(map(normalize_header, cells)) == columns.headers
        )
        if is_comment or is_header:
            continue  # concatenated files repeat the header
        with wrap_parse_errors(f"{path}, row {','.join(cells)[:200]!r},", "as a box"):
            yield _parse_row(cells, columns, caption_column)


def _parse_row(cells: list[str], columns: BoxColumns, caption_column: int | None) -> BoxRow:
    def get_cell(index: int | None) -> str:
        return cells[index] if index is not None and index < len(cells) else ""

    if any(cells[len(columns.headers) or 6 :]):
        raise ValueError("it has more cells than the header; quote the cells that contain the separator")
    image, label = get_cell(columns.image).replace("\\", "/"), get_cell(columns.label)
    values = list(map(get_cell, columns.coordinates))
    if not image:
        raise ValueError("its image cell is empty")
    if all(value.lower() in EMPTY_CELLS for value in values):
        label, values = "", ["0"] * 4
    elif not label:
        raise ValueError("its class cell is empty")
    x, y, x2_or_width, y2_or_height = map(_parse_number, values)
    size = parse_image_size(
        *(_parse_number(get_cell(index) or "0") for index in (columns.image_width, columns.image_height))
    )
    width, height = size or (None, None)
    crowd = get_cell(columns.crowd).lower() in ("1", "1.0", "true", "yes")
    return BoxRow(
        image,
        label,
        x,
        y,
        x2_or_width,
        y2_or_height,
        width,
        height,
        crowd,
        get_cell(columns.split),
        get_cell(caption_column),
    )


def _parse_number(cell: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise ValueError(f"the comma in {cell!r} may separate decimals or thousands; write it with a decimal point")
    return parse_coordinate(cell.replace(",", "."))


def _read_open_images_names(path: Path, labels: list[str]) -> dict[str, str]:
    """Return display names by label, from the class descriptions that Open Images or FiftyOne saves."""
    names = {}
    for directory in (path.parent, path.parent.parent, path.parent.parent / "metadata"):
        for file in filter(Path.is_file, sorted(directory.glob("*class*.csv"))):
            names |= {row[0]: row[1] for row in read_delimited_rows(file) if len(row) == 2 and row[1]}
    if unknown_labels := [label for label in labels if label not in names]:
        raise AmbiguousTableError(
            path,
            f"the Open Images label {unknown_labels[0]} has no name; "
            "put class-descriptions-boxable.csv next to the file",
        )
    return names
