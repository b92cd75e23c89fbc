import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lexidet.schemas import masks
from lexidet.schemas.boxes import Boxes
from lexidet.schemas.images.orientation import convert_to_stored_pixels, orient_boxes


@given(st.integers(2, 8), st.integers(0, 10), st.integers(0, 10))
def test_masks_rotate_with_their_boxes(orientation, left, top):
    xyxy, size = np.array([left, top, left + 8, top + 4]), (30, 20)
    polygon, rle = (
        "[[[0.0, 0.0], [1.0, 0.25], [0.5, 1.0]]]",
        masks.encode_logits(np.ones((2, 2), np.float32), xyxy, size),
    )
    boxes = Boxes.from_xyxy([xyxy, xyxy], mask=[polygon, rle])
    stored = convert_to_stored_pixels({"width": 30, "height": 20, "boxes": boxes}, orientation)
    assert Image.fromarray(stored["boxes"][1:].masks()[0]).getbbox() == tuple(stored["boxes"].xyxy[1])
    assert stored["boxes"].mask[0] != polygon
    restored, restored_size = orient_boxes(stored["boxes"], (stored["width"], stored["height"]), orientation)
    assert (restored.to_records(), restored_size) == (boxes.to_records(), size)
