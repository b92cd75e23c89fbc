"""Augmented views of an image. Each is determined by the image id and a view index, so its features can be cached."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter
from torch import Tensor
from torchvision.transforms.functional import adjust_hue

from ....models.runtime.inference import resize_to_tensor
from ....schemas import masks
from ....schemas.boxes import Boxes
from ....schemas.images.decoding import decode_image

MIN_CROP_FRACTION = 0.7  # of each side
# The probability of each erased rectangle, and its minimum and maximum fraction of the image's area.
RANDOM_ERASING_PARAMETERS = ((0.7, 0.05, 0.2), (0.5, 0.02, 0.2), (0.3, 0.02, 0.2))


@dataclass(frozen=True)
class AugmentedView:
    """Views 0 and 1 are the whole image, later ones are crops, and odd ones are flipped. `is_strong` moves no box."""

    id: str
    read_image_bytes: Callable[[], bytes]
    size: int
    view_index: int = 0
    is_strong: bool = False

    @property
    def cache_key(self) -> str:
        return f"{self.id}-{self.view_index}{'-strong' * self.is_strong}"

    @property
    def is_flipped(self) -> bool:
        return self.view_index % 2 == 1

    @cached_property
    def crop_window(self) -> np.ndarray:
        """The xyxy crop, normalized to the image."""
        rng = np.random.default_rng([int(self.id, 16), self.view_index])
        crop_size = rng.uniform(MIN_CROP_FRACTION, 1, 2) if self.view_index >= 2 else np.ones(2)
        start = rng.uniform(0, 1 - crop_size)
        return np.concatenate([start, start + crop_size]).clip(max=1)

    @cached_property
    def pixels(self) -> Tensor:
        image = decode_image(self.read_image_bytes(), self.size).pixels
        pixels = resize_to_tensor(image, (self.size, self.size), (self.crop_window * (image.size * 2)).tolist())
        if self.is_strong:
            pixels = apply_strong_augmentation(pixels, np.random.default_rng([int(self.id, 16), self.view_index, 1]))
        return pixels.flip(1) if self.is_flipped else pixels

    def transform_boxes(self, boxes: Boxes) -> Boxes:
        """Convert `boxes` from coordinates normalized to the image to coordinates normalized to the view."""
        boxes = crop_boxes(boxes, self.crop_window)
        if not self.is_flipped:
            return boxes
        xyxy = [1, 0, 1, 0] + boxes.xyxy[:, [2, 1, 0, 3]] * [-1, 1, -1, 1]
        return replace(boxes, xyxy=xyxy, mask=np.array(list(map(masks.flip_mask, boxes.mask)), dtype=object))


def crop_boxes(boxes: Boxes, window: np.ndarray) -> Boxes:
    """Return `boxes` normalized to `window`. A clipped box loses its mask, and is a crowd if 40% or less remains."""
    unclipped_xyxy = (boxes.xyxy - np.tile(window[:2], 2)) / np.tile(window[2:] - window[:2], 2)
    xyxy = unclipped_xyxy.clip(0, 1)
    unclipped_area = (unclipped_xyxy[:, 2:] - unclipped_xyxy[:, :2]).prod(1)
    visible_fraction = (xyxy[:, 2:] - xyxy[:, :2]).prod(1) / unclipped_area.clip(min=1e-12)
    mask = np.where(visible_fraction > 0.98, boxes.mask, "")
    return replace(boxes, xyxy=xyxy, crowd=boxes.crowd | (visible_fraction <= 0.4), mask=mask)[visible_fraction > 0]


def apply_strong_augmentation(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply MarvelOVD's strong augmentation to (S, S, 3) `pixels`: color jitter, grayscale, blur and random erasing."""
    image = Image.fromarray(pixels.numpy())
    if rng.random() < 0.8:
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            image = enhancer(image).enhance(rng.uniform(0.6, 1.4))
        image = adjust_hue(image, rng.uniform(-0.1, 0.1))  # type: ignore[arg-type]
    if rng.random() < 0.2:
        image = image.convert("L").convert("RGB")  # type: ignore[union-attr]
    if rng.random() < 0.5:
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.1, 2)))  # type: ignore[union-attr]
    array, image_size = np.array(image), len(pixels)
    for probability, min_area, max_area in RANDOM_ERASING_PARAMETERS:
        if rng.random() < probability:
            aspect_factor = 3 ** rng.uniform(-0.5, 0.5)
            height, width = (
                image_size * rng.uniform(min_area, max_area) ** 0.5 * np.array([aspect_factor, 1 / aspect_factor])
            ).astype(int)
            top, left = rng.integers(0, [image_size - height + 1, image_size - width + 1])
            array[top : top + height, left : left + width] = rng.integers(0, 256, (height, width, 3))
    return torch.from_numpy(array)
