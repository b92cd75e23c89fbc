"""Hungarian matching and the query head's loss. Each group of queries is matched independently."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_convert, generalized_box_iou_loss, sigmoid_focal_loss

from ..ops import compute_elementwise_iou
from .dense_losses import is_covered_by_region, sample_jittered_boxes
from .targets import DetectionTarget

CLASS_WEIGHT, L1_WEIGHT, GIOU_WEIGHT = 2, 5, 2
FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2


def compute_box_costs(boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    """Return the (...) weighted L1 and GIoU cost of two broadcastable (..., 4) tensors of xyxy boxes."""
    boxes, gt_boxes = torch.broadcast_tensors(boxes, gt_boxes)
    l1 = box_convert(boxes - gt_boxes, "xyxy", "cxcywh").abs().sum(-1)
    return L1_WEIGHT * l1 + GIOU_WEIGHT * generalized_box_iou_loss(boxes, gt_boxes)


@torch.no_grad()
def match_queries(boxes: Tensor, logits: Tensor, xyxy: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
    """Return the matched (query, ground-truth) indices for (n, 4) `boxes` and (n, M) `logits`."""
    return hungarian_match(boxes, compute_focal_costs(logits[:, label]), xyxy)


def compute_focal_costs(logits: Tensor) -> Tensor:
    """Return each logit's focal loss as a positive minus its focal loss as a negative."""
    positive_cost = -FOCAL_ALPHA * (-logits).sigmoid() ** FOCAL_GAMMA * functional.logsigmoid(logits)
    return positive_cost + (1 - FOCAL_ALPHA) * logits.sigmoid() ** FOCAL_GAMMA * functional.logsigmoid(-logits)


@torch.no_grad()
def hungarian_match(boxes: Tensor, class_costs: Tensor, xyxy: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (query, ground-truth) indices of the minimum-cost matching, given (n, len(xyxy)) `class_costs`."""
    cost = CLASS_WEIGHT * class_costs + compute_box_costs(boxes[:, None], xyxy)
    query_indices, gt_indices = linear_sum_assignment(cost.nan_to_num().cpu().numpy())
    return torch.as_tensor(query_indices, device=boxes.device), torch.as_tensor(gt_indices, device=boxes.device)


def compute_token_loss(
    boxes: Tensor, logits: Tensor, xyxy: Tensor, positive_map: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return Grounding DINO's summed alignment and box losses, and the matching, for one image's (n, T) `logits`.

    The (len(xyxy), T) `positive_map` marks the tokens of each ground-truth box's phrase.
    """
    query_indices, gt_indices = hungarian_match(
        boxes, compute_focal_costs(logits) @ functional.normalize(positive_map.float(), p=1).T, xyxy
    )
    token_targets = torch.zeros_like(logits).index_put((query_indices,), positive_map[gt_indices].to(logits.dtype))
    alignment_loss = sigmoid_focal_loss(logits, token_targets, FOCAL_ALPHA, FOCAL_GAMMA, "sum")
    return (
        torch.stack([alignment_loss, compute_box_costs(boxes[query_indices], xyxy[gt_indices]).sum()]),
        query_indices,
        gt_indices,
    )


def sample_denoising_queries(groups: list[DetectionTarget], query_count: int) -> tuple[Tensor, Tensor]:
    """Return (groups, query_count, 4) jittered boxes, and their indices among the group's positive boxes, or -1."""
    boxes, gt_indices = zip(
        *(sample_jittered_boxes(group.xyxy[group.is_positive], query_count) for group in groups), strict=True
    )
    return torch.stack(boxes), torch.stack(gt_indices)


def compute_query_loss(
    boxes: Tensor, logits: Tensor, groups: list[DetectionTarget], class_mask: Tensor, noised_gt_indices: Tensor
) -> Tensor:
    """Return one layer's loss for (groups, n + d, 4) `boxes` and (groups, n + d, M) `logits`, with d denoising queries.

    The (groups, M) `class_mask` selects the supervised texts. A matched query's target score increases with its IoU,
    which learns to rank boxes much sooner than a target of 1. Unmatched queries have the focal loss.
    """
    query_count, probability = boxes.shape[1] - noised_gt_indices.shape[1], logits.detach().sigmoid()
    weights = probability**FOCAL_GAMMA * class_mask[:, None]
    weights[:, query_count:] = 0
    match_indices, group_gt_boxes = [boxes.new_zeros(0, 3, dtype=torch.long)], [boxes.new_zeros(0, 4)]
    for group_index, group in enumerate(groups):
        if not group.is_positive.all():
            query_index, ignored_index = (
                is_covered_by_region(boxes[group_index].detach(), group.xyxy[~group.is_positive]).nonzero().unbind(1)
            )
            weights[group_index, query_index, group.label[~group.is_positive][ignored_index]] = 0
        if group.is_positive.any():
            xyxy, label = group.xyxy[group.is_positive], group.label[group.is_positive]
            query_indices, gt_indices = match_queries(
                boxes[group_index, :query_count], logits[group_index, :query_count], xyxy, label
            )
            query_indices = torch.cat([query_indices, torch.arange(query_count, boxes.shape[1], device=boxes.device)])
            gt_indices = torch.cat([gt_indices, noised_gt_indices[group_index]])
            match_indices.append(
                torch.stack([torch.full_like(query_indices, group_index), query_indices, label[gt_indices]], dim=1)
            )
            group_gt_boxes.append(xyxy[gt_indices])
    (group_index, query_index, label), gt_boxes = torch.cat(match_indices).unbind(1), torch.cat(group_gt_boxes)
    target_scores, is_matched = torch.zeros_like(logits), query_index < query_count
    iou = compute_elementwise_iou(boxes[group_index, query_index].detach(), gt_boxes)
    target_scores[group_index, query_index, label] = probability[group_index, query_index, label] ** 0.25 * iou**0.75
    # A denoising query does not compete with others, so it has only a box loss.
    weights[group_index, query_index, label] = is_matched.float()
    class_loss = functional.binary_cross_entropy_with_logits(logits, target_scores, weights, reduction="sum")
    costs = compute_box_costs(boxes[group_index, query_index], gt_boxes)
    denoising_loss = costs[~is_matched].sum() / (~is_matched).sum().clamp(min=1)
    return (CLASS_WEIGHT * class_loss + costs[is_matched].sum()) / is_matched.sum().clamp(min=1) + denoising_loss / 2
