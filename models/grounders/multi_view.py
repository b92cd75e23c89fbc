"""Detection on several views of each image: the whole, its mirror image, and tiles where its objects are small.

All of it runs on the model's device, for a batch at once. The host waits only to learn which views to tile.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...schemas.settings import ProposeSettings
from .. import tiling
from ..ops import compute_areas, compute_nms_mask
from ..runtime.adaptive_batch import AdaptiveBatchRunner
from ..runtime.views import crop_view, get_view_size, upload_array
from .base import Detections, PretrainedGrounder

# A view is tiled if boxes with a side below the first fraction of its own have the second of its squared scores.
SMALL_BOX_SIZE_FRACTION, MIN_SMALL_BOX_SHARE = 0.1, 0.25
# A large photo is also tiled if no score reaches this, since its objects may be too small to register at all.
MIN_VISIBLE_SCORE, LARGE_IMAGE_SIZE_PIXELS = 0.1, 1536
MAX_TILING_DEPTH = 2
MIN_RETILED_SIZE_PIXELS = 768  # a smaller tile has no detail that its own tiles could add
MIN_TILED_SIZE_PIXELS = 128
MIN_BOX_SIZE_FRACTION = 0.002
DUPLICATE_IOU, CLUSTER_IOU = 0.75, 0.7  # within one view; across views
MAX_VIEW_BOXES = 900  # of a model with more, only the best; NMS is quadratic in this
# The number of boxes kept for an image, and for each further view. Any that reach MIN_VISIBLE_SCORE are kept too.
BOXES_PER_IMAGE, BOXES_PER_VIEW = 100, 12


class View(NamedTuple):
    image_index: int
    pixels: Tensor
    window: np.ndarray  # (4,) xyxy, normalized to the image
    is_mirrored: bool = False


class MergedDetections(NamedTuple):
    detections: Detections  # by descending `max_logits` of each cluster's best box
    support: Tensor  # (B, Q) the number of views' boxes in each box's cluster, weighted by relative score; at least 1
    view_counts: list[int]

    def compute_kept_mask(self) -> Tensor:
        """Return a (B, Q) mask of the leading boxes, which are worth storing."""
        logits = self.detections.max_logits
        budgets = upload_array(self.view_counts, logits.device).sub(1) * BOXES_PER_VIEW + BOXES_PER_IMAGE
        counts = torch.maximum(budgets, (logits.sigmoid() >= MIN_VISIBLE_SCORE).sum(1))
        return self.detections.is_present & (torch.arange(logits.shape[1], device=logits.device) < counts[:, None])


class MultiViewDetector:
    def __init__(self, grounder: PretrainedGrounder, settings: ProposeSettings) -> None:
        self.grounder, self.settings = grounder, settings
        self.merge_runner = AdaptiveBatchRunner(grounder.batch_runner.batch_size)

    @torch.inference_mode()
    def detect_batch(self, images: Sequence[Tensor], prompts: Sequence[str]) -> MergedDetections:
        views = [View(index, image, np.array([0.0, 0, 1, 1])) for index, image in enumerate(images)]
        if self.settings.mirror:
            views += [view._replace(pixels=view.pixels.flip(1), is_mirrored=True) for view in views]
        image_indices, parts, depth = [], [], 0
        while views:
            detections = _remove_duplicates(self.grounder.predict_batch([view.pixels for view in views], prompts))
            image_indices += [view.image_index for view in views]
            parts.append(_map_to_images(detections, views))
            views, depth = self._list_tiles(views, detections, depth), depth + 1
        return self._merge_views(Detections.concatenate(parts), np.array(image_indices))

    def _list_tiles(self, views: list[View], detections: Detections, depth: int) -> list[View]:
        """Return the tiles of those `views` that need any."""
        sizes = {index: get_view_size(view.pixels) for index, view in enumerate(views) if not view.is_mirrored}
        if tile_size := self.settings.tile_size:
            grids = {index: [tiling.count_tiles(side, tile_size) for side in size] for index, size in sizes.items()}
            return [tile for index in grids if not depth for tile in _split_view(views[index], *grids[index])]
        min_size = MIN_RETILED_SIZE_PIXELS if depth else MIN_TILED_SIZE_PIXELS
        sizes = {index: size for index, size in sizes.items() if min(size) >= min_size}
        if not (self.settings.tiles and sizes and depth < MAX_TILING_DEPTH):
            return []
        is_empty = detections.max_logits.sigmoid().amax(1) < MIN_VISIBLE_SCORE
        has_small, is_empty = torch.stack([has_small_objects(detections), is_empty]).tolist()
        return [
            tile
            for index, size in sizes.items()
            if has_small[index] or (not depth and is_empty[index] and max(size) > LARGE_IMAGE_SIZE_PIXELS)
            for tile in _split_view(views[index], *compute_grid_shape(size))
        ]

    def _merge_views(self, detections: Detections, image_indices: np.ndarray) -> MergedDetections:
        """Merge each image's views. Images with the same number of views are merged together."""
        view_counts, device, parts = np.bincount(image_indices), detections.boxes.device, []
        view_order, starts = np.argsort(image_indices, kind="stable"), view_counts.cumsum() - view_counts
        for count in np.unique(view_counts).tolist():
            indices = upload_array(
                view_order[starts[view_counts == count, None] + np.arange(count)], device, torch.long
            )

            def merge_batch(batch_slice: slice, indices: Tensor = indices) -> tuple[Detections, Tensor]:
                return cluster_boxes(Detections(*(tensor[indices[batch_slice]] for tensor in detections)))

            parts += self.merge_runner.map_batches(merge_batch, len(indices))
        merged = Detections.concatenate([part for part, _ in parts])
        support = torch.cat([pad(part, (0, merged.boxes.shape[1] - part.shape[1]), value=1) for _, part in parts])
        order = upload_array(np.argsort(np.argsort(view_counts, kind="stable")), device, torch.long)
        return MergedDetections(Detections(*(tensor[order] for tensor in merged)), support[order], view_counts.tolist())


@cache
def _build_tile_grid(column_count: int, row_count: int) -> np.ndarray:
    return tiling.build_tile_grid(column_count, row_count).numpy()


def _split_view(view: View, column_count: int, row_count: int) -> list[View]:
    if column_count == row_count == 1:
        return []
    size, origin = np.tile(get_view_size(view.pixels), 2), np.tile(view.window[:2], 2)
    tiles, extent = (_build_tile_grid(column_count, row_count) * size).round(), np.tile(view.window[2:], 2) - origin
    return [
        View(view.image_index, crop_view(view.pixels, tile.astype(int).tolist()), origin + tile / size * extent)
        for tile in tiles
    ]


def _remove_duplicates(detections: Detections) -> Detections:
    detections = detections.keep_boxes(
        (detections.boxes[..., 2:] - detections.boxes[..., :2]).amin(-1) > MIN_BOX_SIZE_FRACTION
    )
    detections = detections.select_best(MAX_VIEW_BOXES)
    return detections.keep_boxes(compute_nms_mask(detections.compute_self_iou(), detections.is_present, DUPLICATE_IOU))


def _map_to_images(detections: Detections, views: list[View]) -> Detections:
    """Normalize each view's boxes to its image, and drop those that a tile's inner edge truncates."""
    table = upload_array([[*view.window, view.is_mirrored] for view in views], detections.boxes.device)[:, None]
    boxes = torch.where(table[..., 4:] > 0, tiling.flip_boxes(detections.boxes), detections.boxes)
    boxes, is_untruncated = tiling.map_from_tile(boxes, table[..., :4])
    return detections._replace(boxes=boxes).keep_boxes(is_untruncated)


def has_small_objects(detections: Detections) -> Tensor:
    """Return a (B,) mask for `detections` that are sorted by descending score."""
    is_kept = compute_nms_mask(detections.compute_self_iou(), detections.is_present, 0.5)
    weights = is_kept * detections.max_logits.sigmoid() ** 2
    is_small = compute_areas(detections.boxes) < SMALL_BOX_SIZE_FRACTION**2
    return (weights * is_small).sum(1) > MIN_SMALL_BOX_SHARE * weights.sum(1)


def compute_grid_shape(size: tuple[int, int]) -> list[int]:
    """Return the column and row counts of about four tiles: 2 x 2, unless the image is a panorama."""
    elongation = math.sqrt(min(max(size) / min(size), 8))
    shape = [int(2 * elongation), math.ceil(2 / elongation - 0.2)]
    return shape if size[0] >= size[1] else shape[::-1]


def cluster_boxes(views: Detections) -> tuple[Detections, Tensor]:
    """Cluster each image's (B, V, Q) boxes by NMS, and return each cluster's score-weighted mean and its support."""
    max_count = 4 * (BOXES_PER_IMAGE + 4 * BOXES_PER_VIEW * views.boxes.shape[1])
    pooled = Detections(*(tensor.flatten(1, 2) for tensor in views)).select_best(max_count)
    iou = pooled.compute_self_iou()
    is_center = compute_nms_mask(iou, pooled.is_present, CLUSTER_IOU)
    centers = is_center.byte().argsort(dim=1, descending=True, stable=True)
    center_logits = pooled.max_logits.gather(1, centers)
    weights = (pooled.max_logits[:, None] - center_logits[..., None]).clamp_(max=0).exp_()
    weights *= (iou >= CLUSTER_IOU).take_along_dim(centers[..., None], dim=1)
    support = weights.sum(2).clamp(min=1)
    weights /= support[..., None]
    scalars = torch.stack([pooled.biases, pooled.max_logits, pooled.mean_logits], dim=-1)
    merged = Detections(weights @ pooled.boxes, weights @ pooled.vectors, *(weights @ scalars).unbind(-1))
    return merged.keep_boxes(is_center.gather(1, centers)), support
