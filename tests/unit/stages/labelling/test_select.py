"""Image scores and the merging of human boxes in the `select` step."""

import tracemalloc

import pytest

from lexidet.schemas.boxes import Boxes
from lexidet.stages.labelling.select import compute_image_score, merge_human_boxes


def test_the_image_score_uses_only_confident_boxes():
    boxes = Boxes.from_xyxy([[0, 0, 9, 9]] * 2, name_score=[0.4, 0.2], confident=[True, False])
    assert compute_image_score(0.9, boxes) == pytest.approx(0.6) and compute_image_score(0.9, boxes[1:]) == 0


def test_merging_with_50000_human_boxes_takes_little_memory():
    xywh = [[10 * (index % 250), 10 * (index // 250), 8, 8] for index in range(50_000)]
    human_boxes = Boxes.from_xywh(xywh, name="cat")
    candidates = Boxes.from_xyxy(human_boxes.xyxy[::250], name=["cat", "cup"] * 100, origin="label")
    tracemalloc.start()
    boxes = merge_human_boxes({"boxes": human_boxes, "complete": []}, candidates, ["cat", "cup"])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert boxes.name[boxes.origin == "label"].tolist() == ["cup"] * 100
    assert peak_bytes < 50e6  # one matrix of all the pairs takes 80 MB
