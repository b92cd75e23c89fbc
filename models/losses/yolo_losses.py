"""YOLO-World's region-text contrastive, CIoU and distribution focal losses, plus objectness and mask losses."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import complete_box_iou_loss

from ..heads.yolo import DFL_BIN_COUNT, AnchorPredictions, build_anchor_grid, compute_mask_logits
from .assignment import assign_task_aligned_targets, compute_class_loss_weights, is_center_in_box
from .targets import InstanceTarget

TOP_K_ANCHORS, IOU_POWER = 10, 6
LOSS_WEIGHTS = {"classification": 0.5, "objectness": 0.25, "iou": 7.5, "dfl": 1.5, "mask": 2.0}


def compute_distribution_focal_loss(edge_logits: Tensor, distances: Tensor) -> Tensor:
    """Return (N,) losses for (N, 4, bins) `edge_logits`, splitting `distances` (in strides) between adjacent bins."""
    bins = torch.arange(DFL_BIN_COUNT, device=edge_logits.device)
    bin_weights = 1 - (distances.clamp(0, DFL_BIN_COUNT - 1)[..., None] - bins).abs()
    return -(bin_weights.clamp(min=0) * edge_logits.log_softmax(-1)).sum(-1).mean(-1)


def compute_yolo_losses(
    levels: list[Tensor],
    objectness: Tensor,
    anchors: AnchorPredictions,
    prototypes: dict[int, Tensor],
    targets: list[InstanceTarget],
    class_mask: Tensor,
) -> dict[str, Tensor]:
    """Return the weighted losses by name.

    The (B, C) `class_mask` selects each image's supervised classes. `prototypes` has the indices of the images that
    have masks as its keys.
    """
    (centers, strides), sums = build_anchor_grid(levels), defaultdict(lambda: objectness.new_zeros(()))
    target_scores = torch.zeros_like(anchors.logits)
    weights = compute_class_loss_weights(targets, class_mask, centers, strides[0, 0])
    for image_index, target in enumerate(targets):
        if not len(positive_indices := target.is_positive.nonzero()[:, 0]):
            continue
        boxes, logits, xyxy = anchors.boxes[image_index], anchors.logits[image_index], target.xyxy[positive_indices]
        candidate_mask = is_center_in_box(xyxy, centers, strides[0, 0])
        anchor_indices, gt_indices, _, score = assign_task_aligned_targets(
            boxes, logits, xyxy, target.label[positive_indices], candidate_mask, TOP_K_ANCHORS, IOU_POWER
        )
        gt_indices = positive_indices[gt_indices]
        xyxy = target.xyxy[gt_indices]
        label = target.label[gt_indices]
        box_weights = score * target.has_exact_box[gt_indices]
        target_scores[image_index, anchor_indices, label], weights[image_index, anchor_indices, label] = score, 1
        distances = (
            torch.cat([centers[anchor_indices] - xyxy[:, :2], xyxy[:, 2:] - centers[anchor_indices]], dim=1)
            / strides[anchor_indices]
        )
        sums["iou"] += (complete_box_iou_loss(boxes[anchor_indices], xyxy) * box_weights).sum()
        sums["dfl"] += (
            compute_distribution_focal_loss(anchors.edge_logits[image_index, anchor_indices], distances) * box_weights
        ).sum()
        sums["box_weight"] += box_weights.sum()
        if image_index in prototypes:
            has_mask = target.masks[gt_indices].flatten(1).any(1)
            gt_masks = target.masks[gt_indices[has_mask]]
            predicted_masks = compute_mask_logits(
                prototypes[image_index],
                anchors.mask_coefficients[image_index, anchor_indices[has_mask]],
                xyxy[has_mask],
                gt_masks.shape[-1],
            )
            mask_losses = functional.binary_cross_entropy_with_logits(predicted_masks, gt_masks, reduction="none").mean(
                (1, 2)
            )
            sums["mask"] += (mask_losses * score[has_mask]).sum()
            sums["mask_weight"] += score[has_mask].sum()
    score_sum, cross_entropy = target_scores.sum().clamp(min=1), functional.binary_cross_entropy_with_logits
    # The weight is 0 in ignore regions.
    objectness_weights = (weights.sum(-1) >= class_mask.sum(-1, keepdim=True)).float()
    losses = {
        "classification": cross_entropy(anchors.logits, target_scores, weights, reduction="sum") / score_sum,
        "objectness": cross_entropy(objectness, target_scores.amax(-1), objectness_weights, reduction="sum")
        / score_sum,
        "iou": sums["iou"] / sums["box_weight"].clamp(min=1),
        "dfl": sums["dfl"] / sums["box_weight"].clamp(min=1),
        "mask": sums["mask"] / sums["mask_weight"].clamp(min=1),
    }
    return {name: LOSS_WEIGHTS[name] * loss for name, loss in losses.items()}
