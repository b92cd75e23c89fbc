"""Rescoring of a pretrained grounder's boxes."""

import numpy as np

from lexidet.schemas.boxes import Boxes
from lexidet.schemas.settings import GroundSettings
from lexidet.stages.labelling.ground_pretrained import combine_scores


def test_boxes_are_rescored_renamed_and_suppressed():
    xyxy = [[0, 0, 10, 10], [0, 0, 10, 9], [20, 20, 30, 30]]
    boxes = Boxes.from_xyxy(xyxy, name=["cat", "dog", "cat"], score=[0.9, 0.4, 0.2])
    probabilities = np.array([[0.1, 0.4], [0.1, 0.4], [0.2, 0.1]], dtype=np.float32)
    renamed = combine_scores(boxes, probabilities, ["cat", "dog"], GroundSettings())
    assert renamed.name.tolist() == ["dog", "cat"] and renamed.confident.tolist() == [True, False]
    assert renamed.score.tolist() == [0.6, 0.2] and renamed.name_score.tolist() == [0.4, 0.2]
    rescored = combine_scores(boxes, probabilities, ["cat", "dog"], GroundSettings(rename=False))
    assert rescored.score.tolist() == [0.4, 0.3, 0.2]
