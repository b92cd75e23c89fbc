"""Reuse an image's row from an earlier result of its shard, so that a changed image runs no model on the others.

Each row of a step that `reuses_rows` holds a hash of all that it was computed from.
"""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...schemas.boxes import Boxes
from ...schemas.records import (
    KEPT,
    CorruptFileError,
    Row,
    append_column,
    read_column_names,
    read_job_statistics,
    read_rows,
)
from ...schemas.rows import EMBED, GROUND, INGEST, LABEL, PROPOSE
from ...stages.job import Job
from ...stages.labelling.ground_queries import list_suspected_classes
from ..graph.steps import PIXELS, StepSpec

INPUT_HASH_COLUMN = "input_hash"
IGNORED_COLUMNS = {INPUT_HASH_COLUMN, "name", "member"}  # a renamed file has the same result
# By step and input: the only columns that it reads, where the others are large.
READ_COLUMNS: dict[tuple[str, str], list[str]] = {(EMBED, PROPOSE): ["id", "status", "boxes", "tiles"]}


def compute_input_hashes(step: StepSpec, job: Job) -> dict[str, str]:
    """Return the hash of each kept image's inputs, by id, in the order of the `ingest` rows."""
    inputs: dict[str, dict[str, Any]] = {}
    for row in job.read_rows(INGEST):
        inputs[row["id"]] = {INGEST: row["id"] if PIXELS in step.dependencies else row}
    for name, path in job.shard_inputs.items():
        for row in read_rows(path, READ_COLUMNS.get((step.name, name))) if name != INGEST else ():
            if row["id"] in inputs:
                # The grounder reads only which classes to look for, and not the scores, which any refit changes.
                is_query = (step.name, name) == (GROUND, LABEL)
                inputs[row["id"]][name] = sorted(list_suspected_classes(row["boxes"])) if is_query else row
    return {
        image_id: hashlib.sha256(repr((job.step_fingerprint, _canonicalize_value(value))).encode()).hexdigest()[:16]
        for image_id, value in inputs.items()
    }


def _canonicalize_value(value: Any) -> Any:
    """A row has None, or no boxes, for each column that only other rows of its file use; those are dropped."""
    if isinstance(value, Boxes):
        return [_canonicalize_value(column) for column in vars(value).values()] if len(value) else None
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype == object else value.tobytes()
    if isinstance(value, dict):
        items = ((key, _canonicalize_value(item)) for key, item in value.items() if key not in IGNORED_COLUMNS)
        return sorted((key, item) for key, item in items if item is not None)
    return value


def add_input_hashes(step: StepSpec, job: Job) -> None:
    """Make the rows of a finished job reusable, if it was stored without their hashes."""
    with suppress(CorruptFileError, FileNotFoundError):
        columns = read_column_names(path := job.output_directory.with_suffix(".parquet"))
        if columns and INPUT_HASH_COLUMN not in columns:
            append_column(path, INPUT_HASH_COLUMN, compute_input_hashes(step, job))


def find_reusable_rows(results: Iterable[Path], input_hashes: Mapping[str, str]) -> tuple[dict[str, Row], float]:
    """Return the kept rows of `results` whose inputs are unchanged, by id, and the seconds that they took."""
    rows, seconds = {}, 0.0
    for path in results:
        with suppress(CorruptFileError, FileNotFoundError):
            if INPUT_HASH_COLUMN not in read_column_names(path):
                continue
            stored = read_rows(path, ["id", "status", INPUT_HASH_COLUMN])
            ids = {
                row["id"]
                for row in stored
                if row["status"] == KEPT and input_hashes.get(row["id"]) == row[INPUT_HASH_COLUMN]
            }
            if ids := ids - rows.keys():
                rows |= {row["id"]: row for row in read_rows(path, ids=ids)}
                seconds += read_job_statistics(path).seconds * len(ids) / len(stored)
    return rows, seconds
