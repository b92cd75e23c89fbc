"""Conversion of images, stored arrays and boxes to the inputs of the labelling models."""

import numpy as np
import torch
from torch import Tensor

from ...models.runtime.views import to_view
from ...schemas.boxes import Boxes
from ...schemas.records import Row
from ...schemas.settings import ProposeSettings
from ..job import Job

MIN_DECODE_SIZE_PIXELS = 1024  # without tiles, a larger JPEG is decoded at a reduced scale


def load_view(job: Job, image: Row, settings: ProposeSettings, device: torch.device) -> Tensor:
    """Return the pixels that `propose` and `embed` both use, so that either can decode them for the other."""
    return to_view(
        job.load_image(image, None if settings.tiles or settings.tile_size else MIN_DECODE_SIZE_PIXELS), device
    )


def to_float_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.float32))


def normalize_boxes(boxes: Boxes, image: Row) -> np.ndarray:
    """Return (N, 4) xyxy coordinates as fractions of the image's width and height."""
    return boxes.xyxy / ([image["width"], image["height"]] * 2)
