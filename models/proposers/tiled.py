"""A class-agnostic proposer on further views of an image: its mirror image, and tiles."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ...schemas.settings import ProposeSettings
from .. import tiling
from ..runtime.views import crop_view, get_view_size
from .base import Proposals, Proposer

# A proposer with a fixed number of boxes is saturated once this fraction of them have an objectness above 0.5.
SATURATION_FRACTION = 0.8
MAX_TILING_DEPTH = 2  # how many times a saturated image is recursively split into 2x2 tiles
MIN_TILED_SIZE_PIXELS = 64


class TiledProposals(NamedTuple):
    proposals: Proposals
    tile_count: int  # the number of views that the proposer ran on, including the whole image
    is_saturated: bool  # even the smallest tiles had more objects than the proposer has boxes


def propose_with_tiling(
    proposer: Proposer, views: Sequence[Tensor], proposals: list[Proposals], settings: ProposeSettings, depth: int = 0
) -> list[TiledProposals]:
    """Merge each view's `proposals` with those of its tiles, if it exceeds `propose.tile_size` or is saturated."""
    max_count = SATURATION_FRACTION * getattr(proposer, "max_boxes", float("inf"))
    saturated = [bool((objectness.numpy() > 0.5).sum() >= max_count) for _, objectness in proposals]
    if settings.mirror:
        flipped = proposer.propose_batch([view.flip(1) for view in views])
        proposals = list(map(tiling.average_flipped_proposals, proposals, flipped, strict=True))
    results = []
    for view, own_proposals, is_saturated in zip(views, proposals, saturated, strict=True):
        size, grid = get_view_size(view), [1, 1]
        if settings.tile_size and depth == 0:
            grid = [tiling.count_tiles(side, settings.tile_size) for side in size]
        can_split = settings.tiles and depth < MAX_TILING_DEPTH and min(size) >= MIN_TILED_SIZE_PIXELS
        if grid == [1, 1] and is_saturated and can_split:
            grid = [2, 2]
        result = TiledProposals(own_proposals, 1, is_saturated)
        results.append(result if grid == [1, 1] else _add_tiles(proposer, view, own_proposals, grid, settings, depth))
    return results


def _add_tiles(
    proposer: Proposer, view: Tensor, proposals: Proposals, grid: list[int], settings: ProposeSettings, depth: int
) -> TiledProposals:
    tiles = tiling.build_tile_grid(*grid)
    size, parts = tiles.new_tensor(get_view_size(view)).tile(2), [proposals]
    tiles = (tiles * size).round()
    crops = [crop_view(view, tile) for tile in tiles.int().tolist()]
    results = propose_with_tiling(proposer, crops, proposer.propose_batch(crops), settings, depth + 1)
    for tile, ((boxes, objectness), _, _) in zip(tiles / size, results, strict=True):
        boxes, is_untruncated = tiling.map_from_tile(boxes, tile)
        parts.append((boxes[is_untruncated], objectness[is_untruncated]))
    return TiledProposals(
        tiling.merge_proposals(parts),
        1 + sum(result.tile_count for result in results),
        any(result.is_saturated for result in results),
    )
