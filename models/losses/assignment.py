"""Task-aligned label assignment, and the loss weights that the one-stage heads share."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import box_iou

from .targets import DetectionTarget


def is_center_in_box(xyxy: Tensor, centers: Tensor, cell_size: Tensor | float) -> Tensor:
    """Return an (N, A) mask of the (A, 2) `centers` in each box, after enlarging boxes to at least `cell_size`."""
    center, half_size = (xyxy[:, :2] + xyxy[:, 2:]) / 2, ((xyxy[:, 2:] - xyxy[:, :2]) / 2).clamp(min=0.501 * cell_size)
    return ((centers - center[:, None]).abs() <= half_size[:, None]).all(-1)


def compute_class_loss_weights(
    targets: Sequence[DetectionTarget], class_mask: Tensor, centers: Tensor, cell_size: Tensor | float
) -> Tensor:
    """Return (B, A, C) weights: 1 for the classes in the (B, C) `class_mask`, except in their ignore regions."""
    weights = class_mask[:, None].float().repeat(1, len(centers), 1)
    for image_index, target in enumerate(targets):
        box_index, cell_index = (
            is_center_in_box(target.xyxy[~target.is_positive], centers, cell_size).nonzero().unbind(1)
        )
        weights[image_index, cell_index, target.label[~target.is_positive][box_index]] = 0
    return weights


@torch.no_grad()
def assign_task_aligned_targets(
    boxes: Tensor, logits: Tensor, xyxy: Tensor, label: Tensor, candidate_mask: Tensor, top_k: int, iou_power: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Assign to each ground-truth box the `top_k` cells of `candidate_mask` by score ** 0.5 * IoU ** `iou_power`.

    Return the positive cell indices and, for each, the ground-truth index, the alignment relative to that box's
    maximum, and the target score.
    """
    iou = box_iou(xyxy, boxes).nan_to_num().clamp(0, 1)  # (N, cells)
    alignment = (logits.sigmoid().T[label].sqrt() * iou**iou_power + 1e-12) * candidate_mask
    top_candidates = alignment.topk(min(top_k, len(boxes)), dim=1)
    positive_mask = torch.zeros_like(alignment, dtype=torch.bool).scatter(
        1, top_candidates.indices, top_candidates.values > 0
    )
    cell_indices = positive_mask.any(0).nonzero()[:, 0]
    # A cell that several boxes select is assigned to the one with the highest IoU.
    gt_indices = torch.where(positive_mask, iou, -1)[:, cell_indices].argmax(0)
    # The target score of a box's best-aligned cell is the box's maximum IoU, and the others are proportional. The lower
    # bound keeps a gradient for poorly localized boxes.
    relative_alignment = alignment[gt_indices, cell_indices] / alignment.amax(1)[gt_indices]
    return (
        cell_indices,
        gt_indices,
        relative_alignment,
        relative_alignment * (iou * positive_mask).amax(1).clamp(min=0.2)[gt_indices],
    )
