"""The coordinates of crops, box overlays and chart lines. A region is xyxy, as fractions of the image's size."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..schemas.records import Row
from .data.tables import XYXY_COLUMNS

FULL_IMAGE_REGION = (0.0, 0.0, 1.0, 1.0)
CROP_SCALE = 1.5  # a crop's side, relative to its box's longer side
MIN_CROP_PIXELS = 64


def compute_crop_region(box: Row) -> tuple[float, ...]:
    """Return a square region around `box`, limited to the image, whose `width` and `height` `box` also holds."""
    xyxy, image_size = np.array([box[name] for name in XYXY_COLUMNS]), np.array([box["width"], box["height"]])
    side_pixels = max(CROP_SCALE * ((xyxy[2:] - xyxy[:2]) * image_size).max(), MIN_CROP_PIXELS)
    crop_size = np.minimum(side_pixels, image_size) / image_size
    top_left = ((xyxy[:2] + xyxy[2:] - crop_size) / 2).clip(0, 1 - crop_size)
    return tuple(np.hstack([top_left, top_left + crop_size]).round(4).clip(0, 1).tolist())


def format_box_style(box: Row, region: Sequence[float]) -> str:
    """Return the CSS that positions `box` on a thumbnail of `region`."""
    xyxy, region_size = np.array([box[name] for name in XYXY_COLUMNS]), np.subtract(region[2:], region[:2])
    left, top, right, bottom = 100 * ((xyxy - np.tile(region[:2], 2)) / np.tile(region_size, 2)).clip(0, 1)
    return f"left:{left:.2f}%;top:{top:.2f}%;width:{right - left:.2f}%;height:{bottom - top:.2f}%"


def format_polyline(points: ArrayLike, x_range: Sequence[float], y_range: Sequence[float]) -> str:
    """Return (N, 2) `points` as the `points` attribute for a 100x100 SVG, without those whose y is None or NaN."""
    minimum, maximum = np.transpose([x_range, y_range])
    scaled = 100 * (np.array(points, dtype=float).reshape(-1, 2) - minimum) / np.maximum(maximum - minimum, 1e-12)
    return " ".join(f"{x:.2f},{100 - y:.2f}" for x, y in scaled if np.isfinite(y))
