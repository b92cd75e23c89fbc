"""Selection of close-up views: a few crops, each of which shows several boxes at a higher resolution."""

import torch
from torch import Tensor

from ..ops import compute_areas, gather_rows
from ..runtime.views import upload_array

CONTEXT_SCALE = 2.2  # the ratio of a window's side to its box's; crops with context classify better
MARGIN_FRACTION = 0.03  # of the image's side, so that a very small box's window has a minimum size
FULL_QUALITY_SIZE_FRACTION = 0.3  # the ratio of a box's side to a window's at which view quality reaches 1
# A box whose side is this fraction of the image's is resolved well enough in the full image.
LARGE_BOX_SIZE_FRACTION = 0.6
CANDIDATES_PER_VIEW = 8


def compute_context_windows(boxes: Tensor, image_sizes: Tensor, context_scale: float = CONTEXT_SCALE) -> Tensor:
    """Return a normalized window for each of (B, N, 4) `boxes`, with a shape half-way between its box's and a square.

    It is inside the image, and its edges are between the pixels of the (B, 2) `image_sizes`.
    """
    image_sizes = image_sizes[:, None]
    axis_scale = image_sizes / image_sizes.prod(-1, keepdim=True).sqrt()  # to a unit that is equal on both axes
    center, sizes = (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]) * axis_scale
    sizes = (sizes * sizes.amax(-1, keepdim=True)).sqrt() * context_scale + MARGIN_FRACTION
    sizes = (sizes / axis_scale).clamp(max=1)
    start = torch.minimum((center - sizes / 2).clamp(min=0), 1 - sizes)
    edges = (start * image_sizes).floor(), ((start + sizes).clamp(max=1) * image_sizes).ceil()
    return torch.cat(edges, dim=-1) / image_sizes.tile(2)


def to_window_coordinates(boxes: Tensor, windows: Tensor) -> Tensor:
    """Return the (..., N, 4) `boxes` normalized to (..., 4) `windows`."""
    return (boxes - windows[..., None, :2].tile(2)) / (windows[..., None, 2:] - windows[..., None, :2]).tile(2)


def select_views(
    boxes: Tensor, objectness: Tensor, image_sizes: Tensor, max_views: list[int], min_gain: float
) -> tuple[Tensor, Tensor]:
    """Select greedily the windows that most increase the boxes' best view quality, weighted by (B, N) `objectness`.

    Return (B, V, 4) windows and their (B, V, N) quality in [0, 1] for each box. A view that is not selected has
    quality 0 for every box. Padding boxes have no area and no objectness. The selection is class-agnostic.
    """
    limits, view_count = upload_array(max_views, boxes.device), max(max_views)
    order = objectness.argsort(dim=1, descending=True, stable=True)[:, : CANDIDATES_PER_VIEW * max(view_count, 1)]
    centers = gather_rows(boxes, order)
    windows = compute_context_windows(centers, image_sizes)
    window_boxes = to_window_coordinates(boxes[:, None], windows)
    areas, ranks = compute_areas(window_boxes), torch.arange(order.shape[1], device=boxes.device)
    is_inside = compute_areas(window_boxes.clamp(0, 1)) > 0.85 * areas
    is_candidate = (ranks < CANDIDATES_PER_VIEW * limits[:, None]) & (compute_areas(centers) > 0)
    quality = (areas / FULL_QUALITY_SIZE_FRACTION**2).clamp(max=1) * (is_inside & is_candidate[..., None])
    box_weights = objectness**2 * (1 - compute_areas(boxes).sqrt() / LARGE_BOX_SIZE_FRACTION).clamp(min=0.1)
    best_quality, gains, indices = torch.zeros_like(quality[:, :1]), [objectness[:, :0]], [order[:, :0]]
    for _ in range(min(view_count, len(ranks))):
        gain, index = ((quality - best_quality).clamp_(min=0) @ box_weights[..., None]).max(1)
        best_quality = torch.maximum(best_quality, gather_rows(quality, index))
        gains.append(gain)
        indices.append(index)
    selected = torch.cat(indices, dim=1)
    # The gains do not increase, so the views that pass are the first ones.
    is_selected = (torch.cat(gains, dim=1) >= min_gain) & (ranks[: selected.shape[1]] < limits[:, None])
    return gather_rows(windows, selected), gather_rows(quality, selected) * is_selected[..., None]
