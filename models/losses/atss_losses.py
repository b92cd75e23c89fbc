"""DetCLIP's losses on the ATSS assignment: focal alignment, centerness and GIoU."""

import math

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou, generalized_box_iou_loss, sigmoid_focal_loss

from ..ops import compute_cell_centers
from .assignment import compute_class_loss_weights, is_center_in_box
from .targets import InstanceTarget

ANCHOR_SIZES_CELLS = (4, 8, 16)  # three anchor sizes on one feature map replace three pyramid levels
TOP_K_CANDIDATES = 9
BOX_LOSS_WEIGHT = 2


@torch.no_grad()
def assign_atss_targets(xyxy: Tensor, centers: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices of the positive cells, and the ground-truth index of each.

    A box's candidates are the anchors nearest to its center. Those inside it are positive if their IoU reaches the
    candidates' mean plus standard deviation. The best one is always positive, so that a small box has one.
    """
    cell_size, box_centers = 1 / math.isqrt(len(centers)), (xyxy[:, :2] + xyxy[:, 2:]) / 2
    candidate_indices = (
        torch.cdist(box_centers, centers).topk(min(TOP_K_CANDIDATES, len(centers)), largest=False).indices
    )
    anchors = [
        torch.cat([centers - anchor_size * cell_size / 2, centers + anchor_size * cell_size / 2], dim=1)
        for anchor_size in ANCHOR_SIZES_CELLS
    ]
    # (N, TOP_K_CANDIDATES, anchor sizes)
    iou = torch.stack([box_iou(xyxy, level_anchors).gather(1, candidate_indices) for level_anchors in anchors], dim=2)
    iou_threshold = iou.mean((1, 2)) + iou.std((1, 2))
    candidate_iou = iou.amax(2) * is_center_in_box(xyxy, centers, cell_size).gather(1, candidate_indices)
    candidate_iou = candidate_iou * (candidate_iou >= 0.999 * iou_threshold.minimum(candidate_iou.amax(1))[:, None])
    max_iou, gt_indices = xyxy.new_zeros(len(xyxy), len(centers)).scatter(1, candidate_indices, candidate_iou).max(0)
    cell_indices = max_iou.nonzero()[:, 0]
    return cell_indices, gt_indices[cell_indices]


def compute_centerness(centers: Tensor, xyxy: Tensor) -> Tensor:
    """Return (N,) values that fall from 1 at a box's center. The lower bound applies to a point outside the box."""
    left_top, right_bottom = centers - xyxy[:, :2], xyxy[:, 2:] - centers
    return (left_top.minimum(right_bottom) / left_top.maximum(right_bottom)).clamp(min=0.1).prod(1).sqrt()


def compute_atss_losses(
    boxes: Tensor, logits: Tensor, centerness_logits: Tensor, targets: list[InstanceTarget], class_mask: Tensor
) -> dict[str, Tensor]:
    """Return the losses of (B, cells, 4) `boxes`, (B, cells, C) `logits` and (B, cells) `centerness_logits`."""
    grid_size = math.isqrt(logits.shape[1])
    centers = compute_cell_centers(grid_size, logits.device)
    class_targets = torch.zeros_like(logits)
    weights = compute_class_loss_weights(targets, class_mask, centers, 1 / grid_size)
    centerness_loss = box_loss = box_weight_sum = logits.new_zeros(())
    for image_index, target in enumerate(targets):
        if len(positive_indices := target.is_positive.nonzero()[:, 0]):
            cell_indices, gt_indices = assign_atss_targets(target.xyxy[positive_indices], centers)
            xyxy, label, has_exact_box = (
                values[positive_indices[gt_indices]] for values in (target.xyxy, target.label, target.has_exact_box)
            )
            class_targets[image_index, cell_indices, label], weights[image_index, cell_indices, label] = 1, 1
            centerness_targets = compute_centerness(centers[cell_indices], xyxy)
            centerness_loss = centerness_loss + functional.binary_cross_entropy_with_logits(
                centerness_logits[image_index, cell_indices], centerness_targets, reduction="sum"
            )
            giou_losses = generalized_box_iou_loss(boxes[image_index, cell_indices], xyxy)
            box_loss = box_loss + (giou_losses * centerness_targets * has_exact_box).sum()
            box_weight_sum = box_weight_sum + (centerness_targets * has_exact_box).sum()
    positive_count = class_targets.sum().clamp(min=1)
    return {
        "alignment": (sigmoid_focal_loss(logits, class_targets) * weights).sum() / positive_count,
        "centerness": centerness_loss / positive_count,
        "giou": BOX_LOSS_WEIGHT * box_loss / box_weight_sum.clamp(min=1),
    }
