"""Verdicts: a person's decision on one box. Unlike a correction, it says nothing about the rest of the image."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, FiniteFloat

from .box_matching import MATCH_IOU_THRESHOLD, find_best_overlaps, match_nearest_boxes
from .boxes import Boxes
from .class_names import get_name_key

MATCH_TOLERANCE_PIXELS = 0.02
SAME_OBJECT_IOU = 0.7  # boxes of two classes that overlap more cannot both be right, even if the classes nest

type Corners = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]


class Verdict(BaseModel, frozen=True):
    name: str  # the class that the box was shown as
    xyxy: Corners
    label: str | None  # its true class: `name` accepts the box, another class reassigns it, and None rejects it
    withdrawn: bool = False  # it only cancels an earlier verdict on the same `name` and `xyxy`


def merge_verdicts(earlier: Iterable[Verdict], later: Iterable[Verdict], reviewed: Collection[str]) -> list[Verdict]:
    """Return the latest verdict on each box. `reviewed` are the name keys of classes corrected since `earlier`."""
    remaining = []
    for verdict in earlier:
        label = None if verdict.label is None or get_name_key(verdict.label) in reviewed else verdict.label
        if get_name_key(verdict.name) not in reviewed:
            remaining.append(verdict.model_copy(update={"label": label}) if label != verdict.label else verdict)
        elif label is not None:
            remaining.append(verdict.model_copy(update={"name": label}))
    return list({(get_name_key(verdict.name), verdict.xyxy): verdict for verdict in (*remaining, *later)}.values())


def list_decisions(verdicts: Iterable[Verdict], canonicalize_name: Callable[[str], str]) -> list[dict[str, Any]]:
    """Return one box record per accepted or rejected class of a verdict. `confident` is true if accepted."""
    records = []
    for verdict in verdicts:
        label = verdict.label and canonicalize_name(verdict.label)
        names = () if verdict.withdrawn else dict.fromkeys(filter(None, (canonicalize_name(verdict.name), label)))
        records += [{"name": name, "xyxy": list(verdict.xyxy), "confident": name == label} for name in names]
    return records


def apply_decisions(human_boxes: Boxes, decisions: Boxes) -> Boxes:
    """Return `human_boxes` without those that were rejected, and with the accepted boxes that they do not cover."""
    accepted, rejected = decisions[decisions.confident], decisions[~decisions.confident]
    boxes = human_boxes[match_nearest_boxes(human_boxes, rejected, MATCH_TOLERANCE_PIXELS) < 0]
    for index in reversed(range(len(accepted))):  # of two accepted boxes on one object, the later is kept
        box = accepted[index : index + 1]
        if find_best_overlaps(box, boxes[~boxes.crowd], same_name=True)[1][0] <= MATCH_IOU_THRESHOLD:
            boxes = Boxes.concatenate([boxes, box])
    return boxes


def compute_decided_mask(candidates: Boxes, decisions: Boxes, classes: Sequence[str]) -> np.ndarray:
    """Return an (N,) mask of the `candidates` that a decision rejects, or replaces with a box of any of `classes`."""
    accepted = decisions[decisions.confident & decisions.match_names(classes)]
    is_decided = find_best_overlaps(candidates, decisions, same_name=True)[1] > MATCH_IOU_THRESHOLD
    return is_decided | (find_best_overlaps(candidates, accepted)[1] > SAME_OBJECT_IOU)
