"""The distribution focal loss."""

import pytest
import torch

from lexidet.models.heads.yolo import DFL_BIN_COUNT
from lexidet.models.losses.yolo_losses import compute_distribution_focal_loss


def test_a_distance_is_split_between_its_two_adjacent_bins():
    edge_logits = torch.zeros(1, 4, DFL_BIN_COUNT, requires_grad=True)
    compute_distribution_focal_loss(edge_logits, torch.tensor([[2.25, 0, 99, -1]])).backward()
    bin_targets = 1 / DFL_BIN_COUNT - 4 * edge_logits.grad[0]
    assert bin_targets[0, 2:4].tolist() == pytest.approx([0.75, 0.25])
    assert bin_targets[1:].argmax(1).tolist() == [0, DFL_BIN_COUNT - 1, 0]
