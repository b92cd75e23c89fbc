"""Result files: one Parquet file per job, with one row for each image that reached the step."""

import json
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from . import migrations
from .boxes import BOX_COLUMNS, Boxes, boxes_from_arrow, boxes_to_arrow
from .errors import LexidetError, summarize_error
from .io.atomic import list_visible_files, write_atomically
from .io.format_version import FORMAT_VERSION, require_format_version
from .io.object_store import is_bucket_path, open_bytes

Row = Mapping[str, Any]  # of any type in `rows.py`; values are JSON-like, `Boxes`, or arrays of embeddings
KEPT: Final = "kept"
DROPPED: Final = "dropped"
FAILED: Final = "failed"
# No reader filters by column statistics, which take a third of the time to write.
PARQUET_OPTIONS: dict[str, Any] = {"compression": "zstd", "write_page_checksum": True, "write_statistics": False}
FOOTER_BYTES = 2**16  # what Arrow reads from the end of a file to find its footer


class CorruptFileError(LexidetError):
    """A file of the run differs from what was written."""


@dataclass(frozen=True)
class JobStatistics:
    """A job's row counts and timing, stored in its file's footer."""

    kept: int
    dropped: int
    failed: int
    started: float  # Unix time
    seconds: float
    device: str = ""  # where its model ran; empty if that was not recorded


def to_table(rows: Sequence[Row]) -> pa.Table:
    """Convert rows to Arrow columns. A row may omit fields; an array is stored as float16 with its shape."""
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        example = next((value for value in values if value is not None), None)
        if isinstance(example, Boxes):
            columns[name] = boxes_to_arrow([Boxes.from_xyxy() if value is None else value for value in values])
        elif isinstance(example, np.ndarray):
            columns[name] = pa.array([None if value is None else _pack_array(value) for value in values])
        else:
            columns[name] = pa.array(values)
    return pa.table(columns)


def _pack_array(vectors: np.ndarray) -> dict[str, Any]:
    return {"shape": list(vectors.shape), "float16": vectors.astype("<f2", copy=False).tobytes()}


def _is_packed_array(arrow_type: pa.DataType) -> bool:
    return pa.types.is_struct(arrow_type) and "float16" in arrow_type.names


def _decode_column(column: pa.ChunkedArray) -> list[Any]:
    arrow_type = column.type
    if (
        pa.types.is_list(arrow_type)
        and pa.types.is_struct(arrow_type.value_type)
        and "xyxy" in arrow_type.value_type.names
    ):
        return boxes_from_arrow(column)
    if _is_packed_array(arrow_type):
        return [
            packed and np.frombuffer(packed["float16"], "<f2").reshape(packed["shape"]) for packed in column.to_pylist()
        ]
    return column.to_pylist()


def write_rows(path: Path, rows: Sequence[Row], **footer: Any) -> None:
    table = to_table(rows).replace_schema_metadata({"lexidet": json.dumps({"format": FORMAT_VERSION, **footer})})
    _write_table(path, table)


def _write_table(path: Path, table: pa.Table) -> None:
    # Compressing vectors would save a tenth of their size, for twice the time to write and read them.
    has_vectors = any(map(_is_packed_array, table.schema.types))
    options = PARQUET_OPTIONS | (
        {"compression": "none", "use_dictionary": _list_box_columns(table)} if has_vectors else {}
    )
    write_atomically(path, partial(pq.write_table, table, **options))


def _list_box_columns(table: pa.Table) -> list[str]:
    return [f"{name}.list.element.{field}" for name in table.column_names for field in BOX_COLUMNS]


def write_result(path: Path, rows: Sequence[Row], start_time: float, duration_seconds: float, device: str = "") -> None:
    """Commit a job, with the size and checksum of each of its other files. `status` defaults to kept."""
    rows = [{"status": KEPT, "reason": "", **row} for row in rows]
    counts = Counter(row["status"] for row in rows)
    statistics = JobStatistics(counts[KEPT], counts[DROPPED], counts[FAILED], start_time, duration_seconds, device)
    files = {
        file.name: [file.stat().st_size, compute_checksum(file)] for file in list_visible_files(path.with_suffix(""))
    }
    write_rows(path, rows, tally=asdict(statistics), files=files)


def compute_checksum(path: Path) -> int:
    checksum = 0
    with open_bytes(path) as file:
        while block := file.read(2**23):
            checksum = zlib.crc32(block, checksum)
    return checksum


@contextmanager
def _open_parquet(path: Path) -> Iterator[tuple[pq.ParquetFile, dict[str, Any]]]:
    try:
        with (
            open_bytes(path, FOOTER_BYTES) if is_bucket_path(path) else nullcontext(path) as source,
            pq.ParquetFile(source, page_checksum_verification=True) as file,
        ):
            footer = json.loads((file.metadata.metadata or {})[b"lexidet"])
            require_format_version(footer["format"], path)
            yield file, footer
    except (ValueError, KeyError, OSError) as error:
        if getattr(error, "errno", None):  # an operating system error; Arrow's errors about content have no errno
            raise
        raise CorruptFileError(f"{path} is damaged ({summarize_error(error)}); delete it and resume") from error


def _read_table(path: Path, columns: Sequence[str] | None, ids: Collection[str] | None) -> pa.Table:
    with _open_parquet(path) as (file, footer):
        is_format_1, row_mask = footer["format"] == 1, None
        if ids is not None and file.metadata.num_rows:
            row_mask = [image_id in ids for image_id in file.read(["id"])["id"].to_pylist()]
            if not any(row_mask):
                return file.schema_arrow.empty_table()
        table = file.read(
            migrations.add_format_1_columns(columns) if columns and is_format_1 else columns, use_threads=False
        )
    table = table.filter(row_mask) if row_mask else table
    return migrations.upgrade_table(table) if is_format_1 else table


def read_rows(path: Path, columns: Sequence[str] | None = None, ids: Collection[str] | None = None) -> list[Any]:
    """Return a file's rows as dictionaries, or only those of `ids`. The caller annotates their type."""
    table = _read_table(path, columns, ids)
    values = [_decode_column(column) for column in table.columns]
    return [dict(zip(table.column_names, row, strict=True)) for row in zip(*values, strict=True)]


def copy_rows(path: Path, destination: Path, ids: Collection[str]) -> None:
    """Copy a file with only the rows of these images."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(_read_table(path, None, set(ids)), destination)


def append_column(path: Path, name: str, values_by_id: Mapping[str, str]) -> None:
    table = _read_table(path, None, None)
    values = [values_by_id.get(image_id) for image_id in table["id"].to_pylist()]
    _write_table(path, table.append_column(name, pa.array(values, pa.string())))


def read_column_names(path: Path) -> list[str]:
    with _open_parquet(path) as (file, _):
        return file.schema_arrow.names


def read_file_checksums(path: Path) -> dict[str, int]:
    """Return the CRC-32 that a result recorded for each of its other files."""
    with _open_parquet(path) as (_, footer):
        return {name: checksum for name, (_, checksum) in footer.get("files", {}).items()}


def read_kept_rows(path: Path) -> list[Any]:
    return [row for row in read_rows(path) if row["status"] == KEPT]


def read_job_statistics(path: Path) -> JobStatistics:
    with _open_parquet(path) as (_, footer):
        return JobStatistics(**footer["tally"])


def verify_result(path: Path, verify_checksums: bool) -> tuple[JobStatistics, list[str]]:
    """Return a result's statistics and the names of its other files.

    Raises `CorruptFileError` if its footer or a file's size is wrong, or with `verify_checksums` any byte.
    """
    with _open_parquet(path) as (table, footer):
        if verify_checksums:
            table.read(use_threads=False)
    for name, (size, checksum) in footer.get("files", {}).items():
        file = path.with_suffix("") / name
        if (
            not file.exists()
            or file.stat().st_size != size
            or (verify_checksums and compute_checksum(file) != checksum)
        ):
            raise CorruptFileError(f"{file} is damaged or missing")
    return JobStatistics(**footer["tally"]), list(footer.get("files", ()))
