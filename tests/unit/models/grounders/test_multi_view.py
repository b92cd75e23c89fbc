"""Tiling and the merging of views, with a detector that finds white blobs of at least a minimum size."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from scipy import ndimage
from torchvision.ops import box_iou

from lexidet.models.grounders.base import Detections
from lexidet.models.grounders.multi_view import MultiViewDetector, compute_grid_shape
from lexidet.models.runtime.views import to_view
from lexidet.schemas.settings import ProposeSettings


class BlobDetector:
    MIN_SIZE_FRACTION = 0.02
    batch_runner = SimpleNamespace(batch_size=3)

    def predict_batch(self, views, prompts):
        return Detections.concatenate([self.detect_blobs(view[..., 0].numpy() > 0) for view in views])

    def detect_blobs(self, mask):
        corners = [[x.start, y.start, x.stop, y.stop] for y, x in ndimage.find_objects(ndimage.label(mask)[0])]
        boxes = torch.tensor([[[0, 0, 0, 0], *corners]]) / torch.tensor(mask.shape[::-1] * 2)
        zeros = torch.zeros(boxes.shape[:2])
        detections = Detections(boxes, torch.ones(*boxes.shape[:2], 2), zeros, zeros, zeros)
        return detections.keep_boxes((boxes[..., 2:] - boxes[..., :2]).amin(-1) >= self.MIN_SIZE_FRACTION)


def draw_squares(size, squares):
    image = Image.new("RGB", (size, size))
    for left, top, side in squares:
        ImageDraw.Draw(image).rectangle([left, top, left + side - 1, top + side - 1], fill="white")
    return to_view(image, torch.device("cpu"))


def detect_squares(size, squares, **settings):
    """The image is in a batch with one that is tiled and one that is empty."""
    views = [draw_squares(600, [(290, 290, 30)]), draw_squares(size, squares), draw_squares(200, [])]
    merged = MultiViewDetector(BlobDetector(), ProposeSettings(**settings)).detect_batch(views, [])
    is_present = merged.detections.is_present[1]
    expected = torch.tensor([[left, top, left + side, top + side] for left, top, side in squares]) / size
    match_counts = (box_iou(expected, merged.detections.boxes[1, is_present]) > 0.95).sum(1).tolist()
    return merged.view_counts[1], match_counts, merged.support[1, is_present].tolist()


@pytest.mark.parametrize(
    ("size", "squares", "settings", "view_count", "match_counts"),
    [
        pytest.param(600, [(50, 50, 200), (400, 400, 9)], {}, 1, [1, 0], id="large objects"),
        pytest.param(600, [(290, 290, 30), (500, 50, 9)], {}, 5, [1, 1], id="small objects"),
        pytest.param(2000, [(100, 100, 30), (300, 300, 15)], {}, 9, [1, 1], id="nothing visible in a large photo"),
        pytest.param(600, [(290, 290, 30), (500, 50, 9)], {"tile_size": 600}, 1, [1, 0], id="tile_size"),
        pytest.param(600, [(290, 290, 30), (500, 50, 9)], {"tiles": False}, 1, [1, 0], id="no tiles"),
        pytest.param(600, [(50, 100, 200)], {"mirror": True}, 2, [1], id="mirror"),
    ],
)
def test_views_are_added_where_needed_and_each_object_is_found_once(size, squares, settings, view_count, match_counts):
    *counts, support = detect_squares(size, squares, **settings)
    assert (*counts, len(support)) == (view_count, match_counts, sum(match_counts))


def test_support_counts_the_views_that_found_a_box():
    assert sorted(detect_squares(600, [(285, 285, 30), (20, 20, 30)])[2]) == [2, 5]


@given(st.integers(1, 50_000), st.integers(1, 50_000))
def test_any_shape_has_few_tiles_and_most_along_its_long_side(width, height):
    columns, rows = compute_grid_shape((width, height))
    assert 3 <= columns * rows <= 8 and (columns - rows) * (width - height) >= 0
