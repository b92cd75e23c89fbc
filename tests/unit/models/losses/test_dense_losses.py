"""The dense head's assignment and loss."""

import pytest
import torch
from torchvision.ops import box_iou

from lexidet.models.heads.dense import DenseHead
from lexidet.models.losses.assignment import assign_task_aligned_targets, is_center_in_box
from lexidet.models.losses.dense_losses import compute_dense_loss
from lexidet.models.losses.targets import DetectionTarget
from lexidet.models.ops import compute_cell_centers

from ....support.model_inputs import build_target


def test_a_tiny_box_is_assigned_a_cell_and_an_ignore_region_has_no_gradient():
    boxes, logits = torch.tensor([0.0, 0, 1, 1]).repeat(1, 16, 1), torch.zeros(1, 16, 2, requires_grad=True)
    tiny_box = torch.tensor([[0.26, 0.01, 0.27, 0.02]])
    candidate_mask = is_center_in_box(tiny_box, compute_cell_centers(4, tiny_box.device), 1 / 4)
    cell_indices, _, _, score = assign_task_aligned_targets(
        boxes[0], logits[0], tiny_box, torch.tensor([0]), candidate_mask, 13, 4
    )
    assert cell_indices.tolist() == [1] and score.tolist() == pytest.approx([0.2])
    ignored = DetectionTarget(torch.tensor([[0, 0, 1, 0.25]]), torch.tensor([1]), torch.tensor([False]))
    compute_dense_loss(boxes, logits, [ignored], torch.tensor([[False, True]])).backward()
    assert logits.grad[0].ne(0).tolist() == [[False, False]] * 4 + [[False, True]] * 12


def test_training_fits_a_small_box_among_large_ones():
    torch.manual_seed(0)
    features, head = torch.randn(1, 16, 16, 8), DenseHead(8, 32, 1, 1)
    xyxy = torch.tensor([[0, 0, 0.4, 0.4], [0.5, 0, 0.9, 0.4], [0, 0.5, 0.4, 0.9], [0.7, 0.7, 0.78, 0.78]])
    target, optimizer = build_target(xyxy.tolist()), torch.optim.Adam(head.parameters(), 3e-3)
    for _ in range(150):
        optimizer.zero_grad()
        boxes, logits = head(features, torch.ones(1, 1))
        compute_dense_loss(boxes, logits, [target], torch.ones(1, 1, dtype=torch.bool)).backward()
        optimizer.step()
    assert box_iou(xyxy, boxes[0, logits[0, :, 0] > 0]).amax(1).min() > 0.7


def test_background_weight_applies_only_far_from_every_box():
    boxes = torch.tensor([[0.0, 0, 0.2, 0.2], [0, 0, 0.2, 0.3], [0.6, 0.6, 1, 1], [0.6, 0.6, 1, 1]])[None]
    logits = torch.zeros(1, 4, 1, requires_grad=True)
    compute_dense_loss(boxes, logits, [build_target([[0, 0, 0.2, 0.2]])], torch.tensor([[True]]), 0.25).backward()
    assert logits.grad.flatten().tolist() == pytest.approx([-0.5, 0.5, 0.125, 0.125])
