"""Boxes follow their pixels under every EXIF orientation."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from lexidet.schemas.boxes import Boxes
from lexidet.schemas.images import decoding
from lexidet.schemas.images.orientation import orient_normalized_xyxy
from lexidet.stages.ingest import transform_boxes_to_upright

from ....support.image_encoding import encode_image


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_are_oriented_with_their_pixels(orientation, format):
    stored, exif = Image.new("RGB", (60, 40)), Image.Exif()
    ImageDraw.Draw(stored).rectangle((5, 10, 24, 14), fill="white")
    exif[274] = orientation
    decoded = decoding.decode_image(encode_image(stored, format, exif=exif))
    assert decoded.size == decoded.pixels.size
    upright_xyxy = orient_normalized_xyxy(np.array([[5, 10, 25, 15]]) / [60, 40, 60, 40], decoded.orientation)
    assert upright_xyxy[0] * (decoded.pixels.size * 2) == pytest.approx(decoded.pixels.getbbox())
    assert decoded.is_upright_rgb == (orientation == 1)


def test_annotations_are_scaled_and_rotated_to_the_upright_image():
    boxes = Boxes.from_xyxy([[10, 10, 30, 20]])
    assert transform_boxes_to_upright(boxes, (60, 40), (60, 40), 1).xyxy.tolist() == [[10, 10, 30, 20]]
    assert transform_boxes_to_upright(boxes, (60, 40), (120, 80), 1).xyxy[0] == pytest.approx([20, 20, 60, 40])
    assert transform_boxes_to_upright(boxes, (60, 40), (40, 60), 6).xyxy[0] == pytest.approx([20, 10, 30, 30])
    assert transform_boxes_to_upright(boxes, (60, 40), (40, 60), 1) is None
