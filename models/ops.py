"""Tensor operations on boxes and feature grids that several models share."""

import math

import torch
from torch import Tensor

NMS_ITERATIONS = 8  # the result is exact unless a longer chain of boxes each suppress the next


def compute_cell_centers(grid_size: int, device: torch.device) -> Tensor:
    """Return the (grid_size ** 2, 2) normalized x and y of a square grid's cells, in row-major order."""
    coordinates = (torch.arange(grid_size, device=device) + 0.5) / grid_size
    return torch.cartesian_prod(coordinates, coordinates).flip(1)


def to_feature_map(memory: Tensor) -> Tensor:
    """Reshape (B, S*S, width) to (B, S, S, width)."""
    return memory.unflatten(1, (math.isqrt(memory.shape[1]), -1))


def compute_elementwise_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the (...) IoU of two broadcastable (..., 4) tensors of xyxy boxes."""

    def compute_area(start: Tensor, end: Tensor) -> Tensor:
        return math.prod((end - start).clamp(min=0).unbind(-1))  # type: ignore[return-value]

    intersection = compute_area(
        torch.maximum(boxes1[..., :2], boxes2[..., :2]), torch.minimum(boxes1[..., 2:], boxes2[..., 2:])
    )
    return intersection / (
        compute_area(*boxes1.chunk(2, -1)) + compute_area(*boxes2.chunk(2, -1)) - intersection
    ).clamp(min=1e-9)


def compute_areas(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_pairwise_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the (B, N, M) IoU of (B, N, 4) and (B, M, 4) xyxy boxes, with few temporary tensors."""
    first, second = boxes1.movedim(-1, 0).contiguous()[..., None], boxes2.movedim(-1, 0).contiguous()[:, :, None]
    width, height = (
        torch.minimum(first[axis + 2], second[axis + 2]).sub_(torch.maximum(first[axis], second[axis])).clamp_(min=0)
        for axis in (0, 1)
    )
    intersection, areas = width.mul_(height), compute_areas(boxes1)[..., None] + compute_areas(boxes2)[:, None]
    return intersection.div_(areas.sub_(intersection).clamp_(min=1e-12))


def compute_nms_mask(iou: Tensor, is_present: Tensor, iou_threshold: float) -> Tensor:
    """Return the (B, N) mask that NMS keeps, from the (B, N, N) `iou` of boxes that are sorted by descending score.

    This is Cluster-NMS. Unlike torchvision's, it has fixed shapes, so the host never waits for the device.
    """
    suppresses, is_kept = (iou > iou_threshold).triu_(1).float(), is_present
    for _ in range(NMS_ITERATIONS):
        is_kept = is_present & ((is_kept[:, None].float() @ suppresses)[:, 0] == 0)
    return is_kept


def gather_rows(tensor: Tensor, indices: Tensor) -> Tensor:
    """Return the (B, K, ...) rows of (B, N, ...) `tensor` at (B, K) `indices`."""
    return tensor[torch.arange(len(tensor), device=tensor.device)[:, None], indices]


def compute_patch_overlaps(boxes: Tensor, row_count: int, column_count: int) -> Tensor:
    """Return the (..., row_count * column_count) fraction of each patch that (..., 4) normalized `boxes` cover."""

    def compute_axis_overlap(start: Tensor, end: Tensor, count: int) -> Tensor:
        edges = torch.arange(count, device=boxes.device)
        return (
            torch.minimum(end[..., None] * count, edges + 1) - torch.maximum(start[..., None] * count, edges)
        ).clamp(min=0)

    return (
        compute_axis_overlap(boxes[..., 1], boxes[..., 3], row_count)[..., None]
        * compute_axis_overlap(boxes[..., 0], boxes[..., 2], column_count)[..., None, :]
    ).flatten(-2)
