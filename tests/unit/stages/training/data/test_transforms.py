import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lexidet.schemas.boxes import Boxes
from lexidet.stages.training.data.transforms import AugmentedView


@given(st.integers(0, 2**64), st.integers(0, 5))
def test_boxes_follow_the_pixels_and_strong_augmentation_does_not_move_them(image_id, view_index):
    image, file = Image.new("RGB", (200, 100)), io.BytesIO()
    image.paste("white", (70, 40, 120, 60))
    image.save(file, "PNG")
    weak_view, strong_view = (
        AugmentedView(f"{image_id:x}", file.getvalue, 100, view_index, is_strong) for is_strong in (False, True)
    )
    rows, columns = (weak_view.pixels[..., 0] > 127).numpy().nonzero()
    boxes = Boxes.from_xyxy([0.35, 0.4, 0.6, 0.6])
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert 100 * weak_view.transform_boxes(boxes).xyxy[0] == pytest.approx(expected, abs=1)
    assert (strong_view.transform_boxes(boxes).xyxy == weak_view.transform_boxes(boxes).xyxy).all()
    assert strong_view.pixels.shape == weak_view.pixels.shape
