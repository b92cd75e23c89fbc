"""Merging proposals from several passes: tiles for small or numerous objects, and a horizontal flip."""

import math
from itertools import product

import torch
from torch import Tensor
from torchvision.ops import box_iou, nms

Proposals = tuple[Tensor, Tensor]  # (N, 4) normalized xyxy boxes and (N,) objectness

TILE_OVERLAP_FRACTION = 0.25  # of a tile's side
EDGE_MARGIN_FRACTION = 0.01  # a box this close to a tile's inner edge counts as truncated


def build_tile_grid(column_count: int, row_count: int) -> Tensor:
    """Return (column_count * row_count, 4) overlapping xyxy tiles that cover the unit square."""

    def compute_intervals(count: int) -> list[tuple[float, float]]:
        tile_size = 1 / (count - (count - 1) * TILE_OVERLAP_FRACTION)
        starts = (index * tile_size * (1 - TILE_OVERLAP_FRACTION) for index in range(count))
        return [(start, min(start + tile_size, 1)) for start in starts]

    return torch.tensor(
        [
            [left, top, right, bottom]
            for (top, bottom), (left, right) in product(compute_intervals(row_count), compute_intervals(column_count))
        ]
    )


def count_tiles(length: int, tile_size: int) -> int:
    return max(math.ceil((length / tile_size - TILE_OVERLAP_FRACTION) / (1 - TILE_OVERLAP_FRACTION)), 1)


def map_from_tile(boxes: Tensor, tile: Tensor) -> tuple[Tensor, Tensor]:
    """Return (..., 4) `boxes` of `tile` in image coordinates, and a mask of those that no inner edge truncates."""
    start, end = tile[..., :2], tile[..., 2:]
    is_truncated = (boxes[..., :2] < EDGE_MARGIN_FRACTION) & (start > 1e-6)
    is_truncated |= (boxes[..., 2:] > 1 - EDGE_MARGIN_FRACTION) & (end < 1 - 1e-6)
    return boxes * (end - start).tile(2) + start.tile(2), ~is_truncated.any(-1)


def merge_proposals(proposal_sets: list[Proposals], iou_threshold: float = 0.7) -> Proposals:
    boxes, objectness = (torch.cat(tensors) for tensors in zip(*proposal_sets, strict=True))
    keep = nms(boxes, objectness, iou_threshold)
    return boxes[keep], objectness[keep]


def flip_boxes(boxes: Tensor) -> Tensor:
    left, top, right, bottom = boxes.unbind(-1)
    return torch.stack([1 - right, top, 1 - left, bottom], dim=-1)


def average_flipped_proposals(proposals: Proposals, flipped: Proposals) -> Proposals:
    """Average each box with its best match in the other pass, weighted by score. An unmatched box's score is halved."""
    flipped = flip_boxes(flipped[0]), flipped[1]
    if not len(proposals[0]) or not len(flipped[0]):
        return merge_proposals([proposals, flipped])

    def blend_with_matches(source: Proposals, reference: Proposals) -> Proposals:
        match_scores, match_indices = ((box_iou(source[0], reference[0]) > 0.6) * reference[1]).max(1)
        blend_weight = (match_scores / (match_scores + source[1]).clamp(min=1e-9))[:, None]
        scores = (source[1] + torch.minimum(match_scores, 2 * source[1])) / 2
        return source[0].lerp(reference[0][match_indices], blend_weight), scores

    return merge_proposals(
        [blend_with_matches(proposals, flipped), blend_with_matches(flipped, proposals)], iou_threshold=0.8
    )
