"""A class-agnostic proposer on tiles."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from scipy import ndimage

from lexidet.models import tiling
from lexidet.models.ops import compute_patch_overlaps
from lexidet.models.proposers.tiled import propose_with_tiling
from lexidet.models.runtime.views import to_view
from lexidet.schemas.settings import ProposeSettings


class ConnectedComponentProposer:
    """Proposes up to 50 boxes, around white shapes on black."""

    max_boxes = 50

    def propose_batch(self, views):
        return [self.propose_boxes(view[..., 0].numpy()) for view in views]

    def propose_boxes(self, pixels):
        components = ndimage.find_objects(ndimage.label(pixels)[0])[: self.max_boxes]
        xyxy = torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in components]).view(-1, 4)
        return xyxy / torch.tensor(pixels.shape[::-1]).tile(2), torch.ones(len(components))


@pytest.mark.parametrize("overrides", [{}, {"tile_size": 200}, {"mirror": True}])
def test_each_object_is_proposed_once_when_there_are_more_than_max_boxes(overrides):
    image, positions = Image.new("L", (700, 490)), [(x, y) for x in range(11, 680, 50) for y in range(11, 470, 50)]
    for x, y in positions:
        ImageDraw.Draw(image).rectangle((x, y, x + 19, y + 19), fill=255)
    proposer, views = ConnectedComponentProposer(), [to_view(image.convert("RGB"), torch.device("cpu"))]
    (result,) = propose_with_tiling(proposer, views, proposer.propose_batch(views), ProposeSettings(**overrides))
    top_left_corners = result.proposals[0][:, :2] * torch.tensor(image.size)
    assert len(top_left_corners) == len(positions) == 140 and not result.is_saturated
    assert torch.cdist(torch.tensor(positions).float(), top_left_corners).amin(1).max() < 1.5


@given(st.integers(1, 5), st.integers(1, 5))
def test_tiles_cover_the_image(column_count, row_count):
    assert (compute_patch_overlaps(tiling.build_tile_grid(column_count, row_count), 9, 9).sum(0) > 0.999).all()
