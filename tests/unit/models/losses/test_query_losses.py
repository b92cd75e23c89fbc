"""Hungarian matching and the query head's loss."""

import torch

from lexidet.models.losses.query_losses import compute_query_loss, match_queries

from ....support.model_inputs import build_target


def test_matching_is_one_to_one_and_an_absent_class_is_all_background():
    boxes = torch.tensor([[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.6], [0.5, 0.5, 1, 1]])
    present = build_target([[0.5, 0.5, 1, 1], [0, 0, 0.5, 0.5]])
    assert [indices.tolist() for indices in match_queries(boxes, torch.zeros(3, 1), present.xyxy, present.label)] == [
        [0, 2],
        [1, 0],
    ]
    logits, ignored = torch.zeros(3, 3, 1, requires_grad=True), build_target([[0.5, 0.5, 1, 1]], is_positive=False)
    groups, class_mask = [present, present[torch.tensor([False, False])], ignored], torch.ones(3, 1, dtype=torch.bool)
    compute_query_loss(
        boxes.expand(3, 3, 4), logits, groups, class_mask, torch.zeros(3, 0, dtype=torch.long)
    ).backward()
    assert logits.grad[..., 0].sign().tolist() == [[-1, 1, -1], [1, 1, 1], [1, 1, 0]]
