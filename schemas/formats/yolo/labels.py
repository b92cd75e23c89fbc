"""One YOLO label file: a row for each box, polygon, oriented box or pose."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...box_matching import match_nearest_boxes
from ...boxes import HUMAN, Boxes
from ...errors import LexidetError
from ...io.text import read_lines
from ...samples import Sample
from ..shapes import Corners

MATCH_TOLERANCE_FRACTION = 0.002  # of the image side: a tool that rewrites a box may round it to whole pixels
MAX_NORMALIZED_COORDINATE = 2  # shapes may extend past the image


def read_label_file(path: Path, names: dict[int, str], keypoint_value_count: int | None = None) -> Boxes:
    """Return boxes in normalized coordinates. `keypoint_value_count` is the product of a config's `kpt_shape`."""
    corners, classes = [], []
    for line_number, line in enumerate(read_lines(path), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            label, *values = map(float, line.split())
            corners.append(_enclose_row(values, keypoint_value_count))
            classes.append(names[int(label) if label.is_integer() else -1])
        except (ValueError, KeyError) as error:
            keypoints = f", then {keypoint_value_count} keypoint values" if keypoint_value_count else ""
            raise LexidetError(
                f"{path}, line {line_number}: expected a class below {len(names)} and fractions cx cy w h{keypoints}, "
                f"separated by spaces, not {line.strip()[:200]!r}"
            ) from error
    return Boxes.from_xyxy(corners, name=classes)


def _is_pose(values: list[float], keypoint_value_count: int | None) -> bool:
    """Return whether `values` has keypoints. Without `kpt_shape`, only visibility flags distinguish a polygon."""
    if keypoint_value_count:
        return len(values) - 4 - keypoint_value_count in (0, 1)
    flags = values[6::3]
    if len(values) % 3 != 1 or not all(flag in (0, 1, 2) for flag in flags):
        return False
    return len(values) % 2 == 1 or 2 in flags or len(flags) >= 4


def _enclose_row(values: list[float], keypoint_value_count: int | None) -> Corners:
    """Return the box that encloses a row's shape. A trailing confidence value is ignored."""
    is_box = len(values) in (4, 5) or _is_pose(values, keypoint_value_count)
    coordinates = values[:4] if is_box else values[: len(values) // 2 * 2]
    if len(coordinates) < 4 or not all(abs(value) < MAX_NORMALIZED_COORDINATE for value in coordinates):
        raise ValueError("too few values, or not fractions")
    if is_box:
        x, y, width, height = coordinates
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    if keypoint_value_count:
        raise ValueError("the row does not match kpt_shape")
    xs, ys = coordinates[::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def remove_model_labels(sample: Sample, record: dict[str, Any]) -> Sample:
    """Apply an export's `origins.jsonl` record. A box that has since been drawn, moved or renamed is human."""
    boxes, exported = sample.boxes, Boxes.from_records(record["boxes"])
    indexes = match_nearest_boxes(boxes, exported, MATCH_TOLERANCE_FRACTION)  # -1 selects the appended value
    is_human, crowd = np.append(exported.origin == HUMAN, True)[indexes], np.append(exported.crowd, False)[indexes]
    crowds = Boxes.from_records(record.get("crowds", ()))  # label files cannot express them
    boxes = Boxes.concatenate([replace(boxes, crowd=crowd)[is_human], crowds[crowds.origin == HUMAN]])
    return sample._replace(boxes=boxes, complete=tuple(record["complete"]), has_explicit_complete=True)
