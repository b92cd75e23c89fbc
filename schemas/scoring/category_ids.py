"""Diagnosing a results list whose category ids are not those of the ground truth."""

from collections.abc import Collection
from typing import Any

import hotcoco
import numpy as np

from .instances import Instances

INSPECTED_BOX_COUNT = 100
MIN_MATCHED_BOX_COUNT = 5
MIN_SHIFTED_FRACTION = 0.8
MAX_CORRECT_FRACTION = 0.05


def describe_unknown_ids(used_ids: Collection[Any], known_ids: Collection[Any]) -> str:
    """Name a category id that `known_ids` lacks, and the offset that would explain it."""
    unknown_id = next(category_id for category_id in used_ids if category_id not in known_ids)
    message = f"category_id {unknown_id!r} is not among the ids of `categories`"
    sorted_known, sorted_used = (
        sorted(int(value) for value in ids if _is_integer(value)) for ids in (known_ids, used_ids)
    )
    if not sorted_known or len(sorted_used) < len(used_ids):
        return message
    message += f", which run from {sorted_known[0]} to {sorted_known[-1]}"
    message += f" while the boxes' run from {sorted_used[0]} to {sorted_used[-1]}"
    for offset in (1, -1):
        if {value + offset for value in sorted_used} <= set(sorted_known):
            return f"{message}; {_describe_offset(offset)}"
    if sorted_used[0] >= 0 and sorted_used[-1] <= len(set(sorted_known)):
        return f"{message}; the boxes may have class indices in place of category ids"
    return message


def find_id_offset(ground_truth: Instances, predictions: Instances, category_ids: list[Any]) -> str | None:
    """Describe an offset of one between ids that are all valid, if the best-scoring boxes consistently show it.

    `category_ids` holds the id of each class index.
    """
    if len(predictions) < MIN_MATCHED_BOX_COUNT or not all(map(_is_integer, category_ids)):
        return None
    count = min(INSPECTED_BOX_COUNT, len(predictions))
    top_predictions = predictions[np.argpartition(-predictions.score, count - 1)[:count]]
    if not len(candidates := ground_truth[np.isin(ground_truth.image, top_predictions.image)]):
        return None
    iou = np.asarray(hotcoco.mask.iou(top_predictions.xywh, candidates.xywh, [False] * len(candidates)))
    iou = iou * (top_predictions.image[:, None] == candidates.image)
    is_matched = iou.max(1) >= 0.5
    predicted, expected = top_predictions.label[is_matched], candidates.label[iou.argmax(1)][is_matched]
    if len(predicted) < MIN_MATCHED_BOX_COUNT or np.mean(predicted == expected) > MAX_CORRECT_FRACTION:
        return None
    ids = np.array(category_ids, dtype=float)
    for offset in (1, -1):
        is_shifted = ids[predicted] + offset == ids[expected]
        # A detector may confuse one real class with its neighbor.
        is_systematic = len(set(predicted[is_shifted])) > 1 or not np.isin(predicted, ground_truth.label).any()
        if is_systematic and is_shifted.mean() >= MIN_SHIFTED_FRACTION:
            return (
                f"of {len(predicted)} high-scoring boxes that overlap a ground-truth box, {is_shifted.sum()} have "
                f"the id next to its own; {_describe_offset(offset)}"
            )
    return None


def _is_integer(value: Any) -> bool:
    return value.isdecimal() if isinstance(value, str) else isinstance(value, int | float) and value == int(value)


def _describe_offset(offset: int) -> str:
    return f"the category ids appear to be off by one: {'add 1 to' if offset > 0 else 'subtract 1 from'} each box's"
