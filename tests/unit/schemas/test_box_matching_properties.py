"""Property tests of NMS and of the search for each box's highest IoU."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import batched_nms

from lexidet.schemas.box_matching import apply_class_nms, compute_nms_indices, find_best_overlaps
from lexidet.schemas.boxes import Boxes

SEEDS = st.integers(0, 2**32)


def create_random_boxes(random, count):
    columns = {"name": random.choice(["cat", "cup"], count), "score": random.random(count)}
    return Boxes.from_xywh(random.uniform(1, 30, (count, 4)), confident=random.random(count) < 0.5, **columns)


@given(st.integers(0, 60), st.floats(0, 1), SEEDS)
def test_candidates_do_not_change_which_confident_boxes_nms_keeps(count, iou_threshold, seed):
    boxes = create_random_boxes(np.random.default_rng(seed), count)
    kept = apply_class_nms(boxes, iou_threshold)
    assert kept[kept.confident].to_records() == apply_class_nms(boxes[boxes.confident], iou_threshold).to_records()


@given(st.integers(0, 200), st.integers(1, 5), st.floats(0, 1), SEEDS)
def test_nms_equals_torchvision_even_with_tied_scores(count, class_count, iou_threshold, seed):
    random = np.random.default_rng(seed)
    labels, scores = random.integers(0, class_count, count), random.random(count).round(2)
    boxes = Boxes.from_xywh(random.uniform(1, [20, 20, 60, 60], (count, 4)), name=labels.astype(str), score=scores)
    expected = batched_nms(*map(torch.tensor, (boxes.xyxy, scores, labels)), iou_threshold)
    assert compute_nms_indices(boxes, iou_threshold).tolist() == expected.tolist()


@given(st.integers(0, 6), st.integers(0, 6), st.booleans(), SEEDS)
def test_best_overlaps_in_chunks_equal_those_of_the_full_matrix(count, other_count, same_name, seed):
    random = np.random.default_rng(seed)
    boxes, other_boxes = create_random_boxes(random, count), create_random_boxes(random, other_count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lexidet.schemas.box_matching.PAIRS_PER_CHUNK", 8)
        indices, ious = find_best_overlaps(boxes, other_boxes, same_name)
    expected = boxes.compute_pairwise_iou(other_boxes) * ((boxes.name[:, None] == other_boxes.name) | (not same_name))
    assert ious.tolist() == expected.max(1, initial=0).tolist()
    assert expected[ious > 0, indices[ious > 0]].tolist() == ious[ious > 0].tolist()
