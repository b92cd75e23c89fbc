"""The interface that every trained detector has: the native `Detector` and a fine-tuned Grounding DINO."""

from collections.abc import Sequence
from typing import Protocol

import torch
from PIL import Image
from torch import Tensor

from ...schemas.boxes import Boxes
from ..runtime.adaptive_batch import AdaptiveBatchRunner

PreprocessedImage = tuple[Tensor, tuple[int, int]]  # the model's input, and the image's (width, height)


class TrainedDetector(Protocol):
    device: torch.device
    dtype: torch.dtype  # of autocast
    batch_runner: AdaptiveBatchRunner

    @property
    def classes(self) -> list[str]:
        """The class names that it was trained on."""
        ...

    @property
    def size(self) -> int:
        """The input size in pixels. An image need not be decoded at a higher resolution."""
        ...

    def preprocess_image(self, image: Image.Image, /) -> PreprocessedImage: ...

    def detect_batch(self, images: Sequence[PreprocessedImage], names: list[str], min_score: float, /) -> list[Boxes]:
        """Return each image's detections of the classes `names`, in pixels of its size, by descending score."""
        ...
