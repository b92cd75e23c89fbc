"""The classes that a grounder is queried with, and the rule that keeps one box for each."""

from dataclasses import replace

import numpy as np

from ...schemas.boxes import Boxes

MIN_CANDIDATE_SCORE = 0.02
MAX_SUSPECTED_CLASSES = 16


def list_suspected_classes(candidates: Boxes) -> list[str]:
    """Return the classes of the top `candidates`, which must be ordered by descending score."""
    is_plausible = candidates.confident | (candidates.score >= MIN_CANDIDATE_SCORE)
    return list(dict.fromkeys(candidates.name[is_plausible]))[:MAX_SUSPECTED_CLASSES]


def keep_top_box_per_class(boxes: Boxes) -> Boxes:
    """Return the first of each class's `boxes`, as confident whatever its score: DECOLA's rule for tagged images.

    `boxes` must be ordered by descending score.
    """
    top_boxes = boxes[np.sort(np.unique(boxes.name.astype(str), return_index=True)[1])]
    return replace(top_boxes, confident=np.ones(len(top_boxes), dtype=bool))
