"""The losses of the dense head and its box refiner."""

import math

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou, generalized_box_iou_loss

from ..heads.box_refiner import BoxRefiner
from ..ops import compute_cell_centers
from .assignment import assign_task_aligned_targets, compute_class_loss_weights, is_center_in_box
from .targets import DetectionTarget

TOP_K_CELLS, IOU_POWER = 13, 4
BOX_LOSS_WEIGHT = 4.0
DUPLICATE_IOU_THRESHOLD = 0.3  # an unassigned box above this IoU with a ground-truth box is a certain negative
JITTERED_BOXES_PER_IMAGE = 16  # training samples of the refiner


def compute_box_losses(boxes: Tensor, xyxy: Tensor) -> Tensor:
    """Return (N,) GIoU losses plus edge errors relative to the box size: GIoU alone barely shrinks small boxes."""
    relative_error = (boxes - xyxy).abs() / (xyxy[:, 2:] - xyxy[:, :2]).clamp(min=0.02).tile(2)
    return generalized_box_iou_loss(boxes, xyxy) + relative_error.log1p().sum(1) / 2


def compute_dense_loss(
    boxes: Tensor, logits: Tensor, targets: list[DetectionTarget], class_mask: Tensor, background_weight: float = 1
) -> Tensor:
    """Return the binary cross-entropy against the assigned scores, plus the box loss.

    `boxes` is (B, cells, 4), `logits` is (B, cells, C), and the (B, C) `class_mask` selects each image's supervised
    classes. A cell far from every ground-truth box may be on an unlabelled object, so its weight is
    `background_weight`.
    """
    grid_size = math.isqrt(logits.shape[1])
    centers = compute_cell_centers(grid_size, logits.device)
    target_scores = torch.zeros_like(logits)
    weights = compute_class_loss_weights(targets, class_mask, centers, 1 / grid_size) * background_weight
    box_loss, box_weight = boxes.sum() * 0, boxes.new_zeros(())
    for image_index, target in enumerate(targets):
        xyxy, label = target.xyxy[target.is_positive], target.label[target.is_positive]
        if len(xyxy):
            is_duplicate = box_iou(xyxy, boxes[image_index].detach()) > DUPLICATE_IOU_THRESHOLD
            in_box = is_center_in_box(xyxy, centers, 1 / grid_size)
            supervised_pairs = (is_duplicate | (in_box & (background_weight == 1))).nonzero()
            # Full weight, so that duplicates of a ground-truth box are penalized.
            weights[image_index, supervised_pairs[:, 1], label[supervised_pairs[:, 0]]] = 1
            cell_indices, gt_indices, relative_alignment, score = assign_task_aligned_targets(
                boxes[image_index], logits[image_index], xyxy, label, in_box, TOP_K_CELLS, IOU_POWER
            )
            target_scores[image_index, cell_indices, label[gt_indices]] = score
            weights[image_index, cell_indices, label[gt_indices]] = 1
            box_loss = (
                box_loss + compute_box_losses(boxes[image_index, cell_indices], xyxy[gt_indices]) @ relative_alignment
            )
            box_weight = box_weight + relative_alignment.sum()
    class_loss = functional.binary_cross_entropy_with_logits(logits, target_scores, weights, reduction="sum")
    return class_loss / target_scores.sum().clamp(min=1) + BOX_LOSS_WEIGHT * box_loss / box_weight.clamp(min=1)


def is_covered_by_region(boxes: Tensor, regions: Tensor) -> Tensor:
    """Return an (N, M) mask of whether more than half of each box's area lies in each region."""
    intersection = torch.minimum(boxes[:, None, 2:], regions[:, 2:]) - torch.maximum(boxes[:, None, :2], regions[:, :2])
    return 2 * intersection.clamp(min=0).prod(-1) > (boxes[:, 2:] - boxes[:, :2]).prod(-1, keepdim=True)


def sample_jittered_boxes(xyxy: Tensor, box_count: int) -> tuple[Tensor, Tensor]:
    """Return `box_count` jittered copies of random boxes of `xyxy`, and their source indices (-1 if it is empty)."""
    if not len(xyxy):
        return xyxy.new_tensor([0, 0, 1, 1]).expand(box_count, 4), torch.full((box_count,), -1, device=xyxy.device)
    source_indices = torch.randint(len(xyxy), (box_count,), device=xyxy.device)
    center = (xyxy[source_indices, :2] + xyxy[source_indices, 2:]) / 2
    size = xyxy[source_indices, 2:] - xyxy[source_indices, :2] + 0.008
    noise_scale = 0.05 + 0.25 * torch.rand_like(size[:, :1])
    center = center + 0.7 * noise_scale * size * torch.randn_like(size)
    size = size * (1.3 * noise_scale * torch.randn_like(size)).exp()
    return torch.cat([center - size / 2, center + size / 2], dim=1).clamp(0, 1), source_indices


def compute_refiner_losses(
    refiner: BoxRefiner | None, features: Tensor, targets: list[DetectionTarget]
) -> dict[str, Tensor]:
    """Return the loss of regressing jittered boxes to their highest-IoU ground truth, if `refiner` is trainable."""
    if not refiner or not refiner.box_head.weight.requires_grad:
        return {}
    gt_boxes = [target.xyxy[target.is_positive] for target in targets]
    jittered_boxes = torch.stack([sample_jittered_boxes(xyxy, JITTERED_BOXES_PER_IMAGE)[0] for xyxy in gt_boxes])
    refined_boxes = refiner(features, jittered_boxes)
    losses = [
        compute_box_losses(output_boxes, xyxy[box_iou(input_boxes, xyxy).nan_to_num().argmax(1)]).mean()
        for input_boxes, output_boxes, xyxy in zip(jittered_boxes, refined_boxes, gt_boxes, strict=True)
        if len(xyxy)
    ]
    return {"refiner": 2 * torch.stack(losses).mean() if losses else refined_boxes.sum() * 0}
