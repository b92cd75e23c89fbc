"""Shared images hold no metadata, and their pixels are unchanged."""

import io
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from lexidet.schemas.images.decoding import decode_image, encode_portable_image
from lexidet.schemas.images.metadata import strip_metadata

from ....support.image_encoding import encode_image

SECRET = b"Alice-at-51.5N"
ICC_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
ENCODINGS = [
    ("jpg", "JPEG", "RGB", {}),
    ("jpg", "JPEG", "RGB", {"progressive": True}),
    ("jpg", "JPEG", "RGB", {"keep_rgb": True}),
    ("jpg", "JPEG", "L", {"restart_marker_blocks": 1}),
    ("jpg", "JPEG", "CMYK", {}),
    ("png", "PNG", "RGB", {"transparency": (1, 2, 3)}),
    ("png", "PNG", "P", {}),
    ("webp", "WEBP", "RGB", {"lossless": True}),
    ("webp", "WEBP", "RGBA", {}),
]


def make_image(width=24, height=16, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 4), np.uint8))


def make_metadata(orientation=1):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[ExifTags.Base.Artist], exif[ExifTags.Base.Orientation] = SECRET.decode(), orientation
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSMapDatum] = SECRET.decode()
    text.add_text("Author", SECRET.decode())
    text.add_text("Location", SECRET.decode(), zip=True)
    text.add_itxt("XML:com.adobe.xmp", SECRET.decode())
    return {"exif": exif.tobytes(), "xmp": SECRET, "comment": SECRET, "pnginfo": text}


def insert_vendor_data(data, suffix, payload):
    """Add IPTC, C2PA and private blocks, before and after the pixel data."""
    if suffix == "jpg":
        segments = b"".join(
            bytes([0xFF, marker]) + (len(payload) + 2).to_bytes(2) + payload
            for marker in (0xE0, 0xE2, 0xEB, 0xED, 0xFE)
        )
        return data[:2] + segments + data[2:-2] + segments + data[-2:]
    if suffix == "png":
        chunk = len(payload).to_bytes(4) + b"caBX" + payload + zlib.crc32(b"caBX" + payload).to_bytes(4)
        return data[:33] + chunk + data[33:-12] + chunk + data[-12:]
    body = data[8:] + b"C2PA" + len(payload).to_bytes(4, "little") + payload + b"\0" * (len(payload) % 2)
    return b"RIFF" + len(body).to_bytes(4, "little") + body


@given(
    st.sampled_from(ENCODINGS),
    st.builds(make_image, st.integers(1, 40), st.integers(1, 40), st.integers(0, 99)),
    st.lists(st.sampled_from([b"\xff\xd9", b"\xff\xda", b"\xff", b"\0", b"IEND"]), max_size=4).map(b"".join),
)
def test_stripping_leaves_exactly_the_file_that_never_had_metadata(encoding, image, marker_bytes):
    suffix, format, mode, options = encoding
    image, options = image.convert(mode), {**options, "icc_profile": ICC_PROFILE}
    tagged = encode_image(image, format, **options, **make_metadata())
    tagged = insert_vendor_data(tagged, suffix, marker_bytes + SECRET) + marker_bytes + SECRET
    stripped = strip_metadata(tagged, suffix)
    assert stripped == encode_image(image, format, **options)
    assert decode_image(stripped).pixels == decode_image(tagged).pixels
    assert Image.open(io.BytesIO(stripped)).info["icc_profile"] == ICC_PROFILE


def test_secondary_images_and_jfif_thumbnails_are_removed():
    first, second = (make_image(seed=seed).convert("RGB") for seed in (0, 1))
    expected = encode_image(first, "JPEG")
    assert strip_metadata(encode_image(first, "MPO", save_all=True, append_images=[second]), "jpg") == expected
    with_thumbnail = expected[:4] + b"\x00\x13" + expected[6:18] + b"\1\1rgb" + expected[20:]
    assert strip_metadata(with_thumbnail, "jpg") == expected


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "GIF"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_no_encoder_copies_metadata_from_a_decoded_image(format, orientation):
    data = encode_image(make_image().convert("RGB"), format, **make_metadata(orientation))
    image = decode_image(data)
    copy = encode_portable_image(data, image.format, image.is_upright_rgb)[1]
    assert SECRET in data and SECRET not in copy + encode_image(image.pixels, "JPEG")
    assert Image.open(io.BytesIO(copy)).size == image.size
