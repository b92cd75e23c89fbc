"""Summaries of a run's result files, and their comparison with the committed ones."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from lexidet.dashboard.data.loss_curves import read_loss_curves

EXPECTED_DIRECTORY = Path(__file__).parent / "expected"
BOX_COUNT = 3  # pinned in each list of boxes
RELATIVE_TOLERANCE = 0.002
ABSOLUTE_TOLERANCES = {"xyxy": 0.1, "bbox": 0.1, "vector_start": 2e-3, "correction": 0.02}  # by key; otherwise 1e-5
# Columns that depend on the machine, on the time, or on how an image or a record is encoded.
IGNORED_COLUMNS = {"id", "input_hash", "mtime", "image_offset", "image_size", "record_offset", "record_size", "bytes"}


def read_losses(run_directory, step):
    """Return each loss of a training step's only result, at each optimizer step."""
    (result_path,) = run_directory.glob(f"stages/{step}/*.parquet")
    return {tag: points[:, 1].tolist() for tag, points in read_loss_curves(result_path.with_suffix("")).items()}


def read_step_rows(run_directory, step):
    """Return a step's rows by image name, or by index if they are not about images."""

    def read_rows(name):
        paths = sorted(run_directory.glob(f"stages/{name}/*.parquet"))
        return [row for path in paths for row in pq.read_table(path).to_pylist()]

    image_names = {row["id"]: row["name"] for row in read_rows("ingest")}
    return {
        image_names.get(row.get("id"), str(index)): {
            column: summarize_value(value) for column, value in row.items() if column not in IGNORED_COLUMNS
        }
        for index, row in enumerate(read_rows(step))
    }


def summarize_value(value):
    if isinstance(value, dict) and "float16" in value:
        return {"shape": value["shape"], "vector_start": np.frombuffer(value["float16"], "<f2")[:4].tolist()}
    if isinstance(value, list) and value and isinstance(value[0], dict) and "xyxy" in value[0]:
        boxes = [{key: box[key] for key in ("xyxy", "name", "score", "origin", "confident")} for box in value]
        confident_count = sum(box["confident"] for box in boxes)
        return {"count": len(boxes), "confident_count": confident_count, **summarize_boxes(boxes)}
    return value


def summarize_boxes(boxes):
    boxes = sorted(boxes, key=lambda box: -box["score"])
    return {"best_scores": [box["score"] for box in boxes[: 3 * BOX_COUNT]], "boxes": boxes}


def list_differences(actual, expected, path=(), tolerance=RELATIVE_TOLERANCE):
    """Return a line for each mismatch. Keys that only `actual` has are ignored, and so is the order of `boxes`."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        pairs = [(key, actual.get(key, "<missing>"), value) for key, value in expected.items()]
        return [
            line for key, first, second in pairs for line in list_differences(first, second, (*path, key), tolerance)
        ]
    if isinstance(expected, list) and isinstance(actual, list) and expected and path[-1] == "boxes":
        return [
            f"{'/'.join(path)}: no box matches {box}"
            for box in expected
            if all(list_differences(candidate, box, path, tolerance) for candidate in actual)
        ]
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return [
            line for pair in zip(actual, expected, strict=True) for line in list_differences(*pair, path, tolerance)
        ]
    if isinstance(expected, float):
        expected = pytest.approx(expected, tolerance, ABSOLUTE_TOLERANCES.get(path[-1], 1e-5))
    return [] if actual == expected else [f"{'/'.join(path)}: got {actual}, expected {expected}"]


def shorten_value(value, key=None):
    """Round the numbers, and keep only the highest-scoring boxes."""
    if isinstance(value, dict):
        return {key: shorten_value(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [shorten_value(item) for item in (value[:BOX_COUNT] if key == "boxes" else value)]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def format_json(sections):
    """Return one line for each entry of each section, so that a diff shows which image or loss changed."""
    blocks = []
    for section, entries in shorten_value(sections).items():
        lines = ",\n".join(f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(entries.items()))
        blocks.append(f"  {json.dumps(section)}: {{\n{lines}\n  }}")
    return "{\n" + ",\n".join(blocks) + "\n}\n"


def assert_matches_reference(name, sections, tolerance=RELATIVE_TOLERANCE):
    path = EXPECTED_DIRECTORY / f"{name}.json"
    assert all(sections.values())
    if os.environ.get("LEXIDET_UPDATE_REFERENCE") == "1":
        path.write_text(format_json(sections))
    expected = json.loads(path.read_text())
    assert {key: set(entries) for key, entries in sections.items()} == {key: set(expected[key]) for key in expected}
    differences = list_differences(sections, expected, tolerance=tolerance)
    assert not differences, f"{len(differences)} differences from {path.name}:\n" + "\n".join(differences[:20])
