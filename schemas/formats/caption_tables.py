"""Tables of image paths and captions."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..class_names import get_name_key
from ..errors import LexidetError
from ..images.decoding import IMAGE_SUFFIXES
from ..samples import Sample, Source
from ..sources.image_lookup import ImageLocator, ImagePathResolver
from ..sources.sidecars import parse_captions
from ..sources.source_warnings import UnsupportedFileError, strip_path_prefix
from ..sources.split_names import get_path_split
from .tables import SNIFF_ROW_COUNT, read_table_rows

CAPTION_HEADERS = (
    "caption", "captions", "text", "texts", "txt", "alt", "alt text", "comment", "description", "sentence", "prompt",
    "title",
)  # fmt: skip


class NoImagePathsError(UnsupportedFileError):
    """A table without a column of local image paths."""


class MalformedTableError(UnsupportedFileError):
    """A table of captions with a row that cannot be parsed."""


def _is_image_path(cell: Any) -> bool:
    return isinstance(cell, str) and "://" not in cell and cell[cell.rfind(".") :].lower() in IMAGE_SUFFIXES


def _detect_columns(path: Path, rows: list[list[Any]], caption_header: str | None) -> tuple[int, int, int | None, int]:
    """Return the indexes of the first data row, the path column and the caption column, and the column count."""
    column_count = max(map(len, rows), default=0)
    counts = [sum(_is_image_path(row[column]) for row in rows if column < len(row)) for column in range(column_count)]
    if not any(counts):
        raise NoImagePathsError(
            path, "it has no column of image paths; for URLs or embedded images, make tars with img2dataset first"
        )
    # Prefer a column of paths to one of bare file names.
    path_column = max(
        range(column_count), key=lambda index: (counts[index], sum("/" in str(row[index : index + 1]) for row in rows))
    )
    first_row = next(
        row_index for row_index, row in enumerate(rows) if any(map(_is_image_path, row[path_column : path_column + 1]))
    )
    for header in reversed(rows[:first_row]):  # a title row may precede the header
        column_names = [get_name_key(str(cell).replace("-", " ")) for cell in header]
        expected_names = [get_name_key(caption_header.replace("-", " "))] if caption_header else CAPTION_HEADERS
        candidates = [column_names.index(column_name) for column_name in expected_names if column_name in column_names]
        candidates += [
            column for column, column_name in enumerate(column_names) if "caption" in column_name and not caption_header
        ]
        if column := [column for column in candidates if column != path_column]:
            return first_row, path_column, column[0], len(header)
    if caption_header:
        raise UnsupportedFileError(path, f"it has no column {caption_header!r}, which ingest.caption_column names")
    other_columns = {
        column for row in rows[first_row:] for column, cell in enumerate(row) if cell and column != path_column
    }
    if not other_columns:
        return first_row, path_column, None, column_count
    if (
        not first_row
        and len(other_columns) == 1
        and any(" " in cell for row in rows for cell in row[min(other_columns) :][:1])
    ):
        return first_row, path_column, other_columns.pop(), column_count
    raise UnsupportedFileError(
        path,
        "it has no column of captions or boxes; name the box columns xmin, ymin, xmax and ymax, or the caption "
        "column `caption`, or select it with --set ingest.caption_column=NAME",
    )


def add_caption_table(
    source: Source, path: Path, locator: ImageLocator, caption_header: str | None, requires_captions: bool = False
) -> None:
    """Add the images of a table, each with the captions of its rows."""
    rows = _read_caption_rows(path)
    first_rows = list(islice(rows, SNIFF_ROW_COUNT))
    first_row, path_column, caption_column, column_count = _detect_columns(path, first_rows, caption_header)
    if requires_captions and (caption_column is None or not first_row):
        raise UnsupportedFileError(path, "it has no column of captions")

    def get_listed_path(row: list[Any]) -> str:
        return str(row[path_column] or "").replace("\\", "/") if path_column < len(row) else ""

    images = ImagePathResolver(locator, path, list(map(get_listed_path, first_rows[first_row:])))
    split = get_path_split(source.get_relative_name(path))
    for row in filter(get_listed_path, chain(first_rows[first_row:], rows)):
        listed_path = get_listed_path(row)
        if any(row[column_count:]) and caption_column is not None:
            raise MalformedTableError(
                path, f"the row of {listed_path} has more cells than the header; quote its caption"
            )
        if name := images.resolve_name(listed_path):
            row_captions = (
                parse_captions(row[caption_column]) if caption_column is not None and caption_column < len(row) else ()
            )
            source.add_sample(Sample(name, texts=row_captions, split=split))
    images.report_missing()


def _read_caption_rows(path: Path) -> Iterator[list[Any]]:
    try:
        yield from read_table_rows(path)
    except LexidetError as error:
        raise MalformedTableError(path, strip_path_prefix(error, path)) from error
