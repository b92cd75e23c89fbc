"""The choice of the close-up views in which boxes are embedded."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from lexidet.models.encoders.close_ups import compute_context_windows, select_views
from lexidet.models.ops import compute_patch_overlaps

INTERVALS = st.tuples(st.floats(0, 0.98), st.floats(0.01, 1)).map(lambda pair: (pair[0], min(pair[0] + pair[1], 1)))
NORMALIZED_BOXES = st.lists(st.tuples(INTERVALS, INTERVALS), min_size=1, max_size=6).map(
    lambda pairs: torch.tensor(pairs).mT.flatten(1)
)


@given(NORMALIZED_BOXES, st.integers(1, 5000), st.integers(1, 5000))
def test_a_window_contains_its_box_and_is_inside_the_image(boxes, width, height):
    (windows,) = compute_context_windows(boxes[None], torch.tensor([[width, height]]).float())
    assert (windows[:, :2] <= boxes[:, :2] + 1e-6).all() and (windows[:, 2:] >= boxes[:, 2:] - 1e-6).all()
    assert windows.min() >= 0 and windows.max() <= 1
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    assert torch.allclose(compute_patch_overlaps(boxes, 5, 7).sum(1) / 35, areas, atol=1e-5)


def test_adjacent_boxes_share_a_view_and_boxes_with_low_objectness_get_none():
    boxes = torch.tensor([[0.1, 0.1, 0.2, 0.2], [0.15, 0.1, 0.25, 0.2], [0.8, 0.8, 0.9, 0.9], [0.5, 0.5, 0.6, 0.6]])
    objectness = torch.tensor([[1, 1, 1, 0.1], [1, 1, 1, 0.1], [0, 0, 0, 0]])
    batch = torch.stack([boxes, boxes, 0 * boxes])  # the last image has only padding
    _, quality = select_views(batch, objectness, torch.full((3, 2), 1000.0), max_views=[6, 1, 6], min_gain=0.1)
    assert [views[views.any(1)].tolist() for views in quality] == [[[1, 1, 0, 0], [0, 0, 1, 0]], [[1, 1, 0, 0]], []]
