"""Read the rows of CSV, TSV, Parquet and JSON Lines files."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import LexidetError, summarize_error
from ..io.text import MAX_LINE_CHARACTERS, parse_json, read_lines
from ..sources.signatures import read_head

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl")
SNIFF_ROW_COUNT = 200


csv.field_size_limit(MAX_LINE_CHARACTERS)  # Label Studio puts all of an image's regions in one cell


def read_delimited_rows(path: Path, delimiters: str = "\t,;|") -> Iterator[list[str]]:
    """Yield the nonblank rows of a CSV or TSV file, split at the one of `delimiters` that the most lines contain."""
    lines = list(islice(read_lines(path), SNIFF_ROW_COUNT))
    delimiter = max(delimiters, key=lambda candidate: sum(candidate in line for line in lines))
    options: dict[str, Any] = {"delimiter": delimiter, "strict": True, "skipinitialspace": True}
    if delimiter in "\t|" and not _is_quoted(path, options):
        options["quoting"] = csv.QUOTE_NONE
    reader = csv.reader(read_lines(path), **options)
    try:
        for row in reader:
            row = [cell.strip() for cell in row]
            if any(row) and not row[0].startswith("sep="):
                yield row
    except csv.Error as error:
        raise LexidetError(f"{path}, line {reader.line_num}: {error}; check the quotation marks") from error


def _is_quoted(path: Path, options: dict[str, Any]) -> bool:
    """Return whether the file uses CSV quoting. Many TSV writers do not, and an unmatched quote would merge rows."""
    try:
        cells = chain.from_iterable(csv.reader(read_lines(path), **options))
        return not any("\n" in cell and options["delimiter"] in cell for cell in cells)
    except csv.Error:
        return False


def read_json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the line number and object of each nonblank line."""
    for line_number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        record = parse_json(line, f"{path}, line {line_number},")
        if not isinstance(record, dict):
            raise LexidetError(f"{path}, line {line_number}: not a JSON object")
        yield line_number, record


def read_table_rows(path: Path, include_numeric: bool = False) -> Iterator[list[Any]]:
    """Yield the header, if there is one, and the rows. Parquet's numeric columns require `include_numeric`."""
    if path.suffix.lower() == ".parquet":
        try:
            file = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
            column_names = [
                field.name
                for field in file.schema_arrow
                if _is_text_type(field.type) or (include_numeric and _is_numeric_type(field.type))
            ]
            yield column_names
            for batch in file.iter_batches(1024, columns=column_names, use_threads=False):
                yield from map(list, zip(*(column.to_pylist() for column in batch.columns), strict=True))
        except (pa.ArrowException, OSError) as error:
            raise LexidetError(f"{path} is not valid Parquet: {summarize_error(error)}") from error
    elif path.suffix.lower() == ".jsonl":
        first_records = islice(read_json_lines(path), SNIFF_ROW_COUNT)
        column_names = list(dict.fromkeys(column_name for _, record in first_records for column_name in record))
        yield column_names
        yield from ([record.get(column_name) for column_name in column_names] for _, record in read_json_lines(path))
    else:
        yield from read_delimited_rows(path)


def describe_fields(path: Path) -> str:
    """Return text with the field names of a JSON Lines or Parquet file, as JSON keys."""
    if path.suffix.lower() != ".parquet":
        return read_head(path)
    return " ".join(f'"{name}":' for name in pq.read_schema(path).names)


def _is_numeric_type(arrow_type: pa.DataType) -> bool:
    return pa.types.is_primitive(arrow_type) and not pa.types.is_temporal(arrow_type)


def _is_text_type(arrow_type: pa.DataType) -> bool:
    arrow_type = getattr(arrow_type, "value_type", arrow_type)  # of a list or a dictionary
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())
