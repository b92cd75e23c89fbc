"""The sweep and the k-d tree in `box_matching`, against all-pairs references."""

import tracemalloc
from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lexidet.schemas import box_matching
from lexidet.schemas.boxes import Boxes

box_tuples = st.tuples(*[st.integers(0, 4)] * 2, *[st.integers(0, 6)] * 2, st.sampled_from("ab"), st.integers(0, 3))
box_sets = st.lists(box_tuples, max_size=14).map(
    lambda rows: Boxes.from_xywh(
        [row[:4] for row in rows], name=[row[4] for row in rows], score=[row[5] for row in rows]
    )
)


def compute_same_name_iou(first, second):
    return first.compute_pairwise_iou(second) * (first.name[:, None] == second.name)


@given(box_sets, st.sampled_from([0, 0.3, 0.7]))
def test_nms_equals_the_all_pairs_reference(boxes, threshold):
    iou, expected = compute_same_name_iou(boxes, boxes), []
    for index in np.argsort(-boxes.score, kind="stable"):
        if not (iou[index, expected] > threshold).any():
            expected.append(index)
    with patch.object(box_matching, "PAIRS_PER_CHUNK", 5):
        assert box_matching.compute_nms_indices(boxes, threshold).tolist() == expected


@given(box_sets, box_sets)
def test_matching_equals_the_all_pairs_reference(predictions, others):
    ground_truth = Boxes.concatenate([others, predictions[::2]])
    iou, expected = compute_same_name_iou(predictions, ground_truth), []
    for row in iou:
        expected.append(row.argmax() if row.max(initial=0) >= 0.5 else -1)
        if expected[-1] >= 0:
            iou[:, expected[-1]] = 0
    assert box_matching.match_boxes(predictions, ground_truth).tolist() == expected


def test_identical_references_are_taken_in_order():
    references = Boxes.from_xyxy([[0, 0, 5, 5], [9, 9, 12, 12], [0, 0, 5, 5]], name="a")
    boxes = Boxes.from_xyxy([[0, 0, 5, 5.1]] * 4 + [[9, 9, 12, 13]], name=list("aaaba"))
    assert box_matching.match_nearest_boxes(boxes, references, 0.5).tolist() == [0, 2, 2, -1, -1]


def test_memory_is_not_quadratic_in_the_box_count():
    boxes = Boxes.from_xywh([(index % 100 * 10, index // 100 * 10, 8, 8) for index in range(6000)], name="a")
    box_matching.match_nearest_boxes(boxes[:1], boxes[:1], 0.1)  # imports SciPy
    tracemalloc.start()
    try:
        results = box_matching.match_boxes(boxes, boxes), box_matching.compute_nms_indices(boxes, 0.5)
        results += (box_matching.match_nearest_boxes(boxes, boxes, 0.1),)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert all(result.tolist() == list(range(6000)) for result in results)
    assert peak_bytes < 100e6  # one all-pairs matrix is 288 MB
