"""Reading image files, and decoding every supported format to upright 8-bit RGB."""

import io
import os
import stat
import struct
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageOps

from ..errors import LexidetError, summarize_error
from ..io.fingerprints import compute_content_id
from ..io.object_store import read_bytes
from .metadata import strip_metadata

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic", ".heif"}
)
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF")
PASSTHROUGH_SUFFIXES = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png", "WEBP": "webp"}
MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 1_000_000_000
DECODER_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError, LookupError, struct.error)

pi_heif.register_heif_opener()  # it applies the orientation itself, and resets the EXIF orientation


class BadImageError(LexidetError):
    """The data is not a usable image. A run excludes such a file and continues."""


@dataclass(frozen=True)
class DecodedImage:
    pixels: Image.Image  # upright RGB
    size: tuple[int, int]  # of the whole upright image, of which `pixels` may be a downscaled copy
    orientation: int  # the EXIF value that was applied; 1 is upright as stored
    format: str
    is_upright_rgb: bool  # whether a reader that ignores EXIF and converts naively to RGB sees the same pixels


def decode_image(data: bytes, min_size: int | None = None) -> DecodedImage:
    """Decode `data`. With `min_size`, a JPEG may be decoded faster at a reduced size, with both sides >= it."""
    if not data:
        raise BadImageError("empty file")
    try:
        with warnings.catch_warnings(action="ignore"):  # malformed EXIF, and Pillow's own size warning
            image = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            size = image.size
            if min_size:
                image.draft(None, (min_size, min_size))
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            orientation = orientation if orientation in range(2, 9) else 1
            is_upright_rgb = orientation == 1 and image.mode in ("RGB", "L") and not image.has_transparency_data
            pixels = to_upright_rgb(image)
            if image.format != "TIFF" and orientation >= 5:  # Pillow already reports a TIFF's upright size
                size = size[1], size[0]
            return DecodedImage(pixels, size, orientation, image.format or "", is_upright_rgb)
    except Image.UnidentifiedImageError as error:
        raise BadImageError(f"not a readable image ({', '.join(IMAGE_FORMATS)})") from error
    except Image.DecompressionBombError as error:
        raise BadImageError(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except DECODER_ERRORS as error:
        raise BadImageError(summarize_error(error)) from error


def to_upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(
        ("I", "F")
    ):  # Pillow would clip 16- and 32-bit gray to white, and sensors rarely fill 16 bits
        values = np.nan_to_num(np.asarray(image, dtype=np.float32)).clip(0)
        image = Image.fromarray((values * (255 / (values.max() or 1))).round().astype(np.uint8))
    if image.has_transparency_data:  # dropping alpha would expose hidden colors
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    image.info = {}  # Pillow's encoders would copy comments and other metadata from it
    return image


def encode_portable_image(data: bytes, format: str, is_upright_rgb: bool) -> tuple[str, bytes]:
    """Return a suffix and a file without metadata in which any decoder sees the upright pixels.

    A JPEG, PNG or WebP with `is_upright_rgb` keeps its compressed pixel data; every other image is re-encoded.
    """
    if is_upright_rgb and (suffix := PASSTHROUGH_SUFFIXES.get(format)):
        return suffix, strip_metadata(data, suffix)
    pixels, encoded = decode_image(data).pixels, io.BytesIO()
    if format in ("PNG", "GIF", "BMP", "TIFF", "WEBP"):
        pixels.save(encoded, "PNG", compress_level=3)
        return "png", encoded.getvalue()
    pixels.save(encoded, "JPEG", quality=95)
    return "jpg", encoded.getvalue()


def get_image_file_path(root: Path, name: str, member: dict[str, Any] | None) -> str:
    """Return the path of the image's file, or of its tar if it is a `member` of one."""
    return f"{root}/{name.removesuffix('/' + member['name']) if member else name}"


def stat_image_file(root: Path, name: str, member: dict[str, Any] | None) -> os.stat_result:
    """Return `os.stat` of an image's file. Raise `BadImageError` if it is missing, not regular or too large."""
    try:
        stat_result = os.stat(get_image_file_path(root, name, member))  # noqa: PTH116 - Path objects would double the time
    except (OSError, ValueError) as error:
        raise BadImageError(getattr(error, "strerror", None) or str(error)) from error
    if not stat.S_ISREG(stat_result.st_mode):
        raise BadImageError("not a regular file")
    if (member["size"] if member else stat_result.st_size) > MAX_FILE_BYTES:
        raise BadImageError(f"over the limit of {MAX_FILE_BYTES // 10**6} MB")
    return stat_result


def read_image_bytes(root: Path, name: str, member: dict[str, Any] | None) -> bytes:
    return read_bytes(get_image_file_path(root, name, member), *((member["offset"], member["size"]) if member else ()))


def read_verified_bytes(root: Path, image: Mapping[str, Any]) -> bytes:
    """Return the bytes of the row `image`, after checking them against its content id.

    A missing or changed file raises a plain `LexidetError`, so that the job fails and commits no result.
    """
    path = root / image["name"]
    try:
        data = read_image_bytes(root, image["name"], image.get("member"))
    except OSError as error:
        raise LexidetError(f"{path} can no longer be read ({error.strerror}); resume to continue") from error
    if compute_content_id(data) != image["id"]:
        raise LexidetError(f"{path} changed during the run; resume to continue")
    return data


def open_image(image: str | Path | Image.Image | np.ndarray, min_size: int | None = None) -> DecodedImage:
    """Return the upright RGB pixels of a path, a PIL image or a uint8 array."""
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim not in (2, 3) or image.shape[2:] not in ((), (3,), (4,)):
            raise BadImageError(f"an array must be uint8, height x width x 3, not {image.dtype} {image.shape}")
        image = Image.fromarray(image)
    if isinstance(image, Image.Image):
        pixels = to_upright_rgb(image)
        return DecodedImage(pixels, pixels.size, 1, "", False)
    try:
        return decode_image(read_bytes(image), min_size)
    except (OSError, BadImageError) as error:
        raise BadImageError(f"{image}: {getattr(error, 'strerror', None) or error}") from error
