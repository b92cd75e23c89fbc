"""The ATSS assignment."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from lexidet.models.losses.atss_losses import assign_atss_targets
from lexidet.models.ops import compute_cell_centers
from lexidet.schemas.boxes import Boxes


@given(st.tuples(*[st.floats(0, 0.5)] * 2, *[st.floats(0.001, 0.5)] * 2))
def test_every_box_is_assigned_cells_near_its_center(xywh):
    xyxy, centers = torch.tensor(Boxes.from_xywh(xywh).xyxy).float(), compute_cell_centers(16, torch.device("cpu"))
    cell_indices, gt_indices = assign_atss_targets(xyxy, centers)
    assert 1 <= len(cell_indices) <= 9 and not gt_indices.any()
    assert (centers[cell_indices] - xyxy.view(2, 2).mean(0)).abs().max() <= 2 / 16
