"""Decoding unusual, oversized and corrupt images."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lexidet.schemas.images import decoding

from ....support.image_encoding import encode_image


@pytest.mark.parametrize(
    ("data", "color"),
    [
        (encode_image(Image.new("RGBA", (4, 4), (255, 0, 0, 0))), (255, 255, 255)),
        (encode_image(Image.new("P", (4, 4)), transparency=0), (255, 255, 255)),
        (encode_image(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (encode_image(Image.fromarray(np.array([[1000, 4000]], dtype=np.uint16))), (64, 64, 64)),
    ],
    ids=["alpha", "palette", "cmyk", "16-bit"],
)
def test_every_mode_converts_to_the_expected_rgb(data, color):
    decoded = decoding.decode_image(data)
    assert decoded.pixels.getpixel((0, 0)) == pytest.approx(color, abs=2) and not decoded.is_upright_rgb


def test_an_oversized_image_is_refused():
    with pytest.raises(decoding.BadImageError, match="120 megapixels"):
        decoding.decode_image(encode_image(Image.new("1", (11000, 11000))))


@given(st.sampled_from(["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP"]), st.integers(0, 200), st.binary(max_size=8))
def test_corrupt_bytes_decode_or_raise_bad_image_error(format, offset, noise):
    data = encode_image(Image.linear_gradient("L").resize((24, 16)).convert("RGB"), format)
    try:
        assert decoding.decode_image(data[:offset] + noise + data[offset + 4 :]).pixels.mode == "RGB"
    except decoding.BadImageError as error:
        assert str(error)
