"""The base class of convolutional backbones, and their packed feature pyramid."""

import math
from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.fuse_batch_norm import fuse_batch_norms
from ..runtime.inference import ImageNormalization
from .base import Backbone, concatenate_normalized


class ConvBackbone(Backbone):
    """Concatenates the feature maps of strides 16 and 32.

    With `pyramid`, it returns those of strides 8, 16 and 32 as one (B, values) tensor: see `unpack_pyramid`.
    """

    stride, max_stride = 16, 32
    supports_pyramid = True

    def __init__(
        self,
        architecture: str,
        normalization: ImageNormalization,
        size: int,
        model: str | None,
        pyramid: bool,
        weights_path: Path | None = None,
    ) -> None:
        network, level_channels = self.create_feature_network(architecture, weights_path)
        super().__init__(network.eval().requires_grad_(False), normalization, size, model)
        self.architecture = architecture
        self.is_pyramid = pyramid
        self.level_channels = level_channels
        self.channels = sum(level_channels[1:])

    @staticmethod
    @abstractmethod
    def create_feature_network(architecture: str, weights_path: Path | None) -> tuple[nn.Module, list[int]]:
        """Return a network that outputs the feature maps of strides 8, 16 and 32, and their channel counts."""

    @classmethod
    def build_network(cls, metadata: dict[str, Any], normalization: ImageNormalization) -> Backbone:
        return cls(metadata["architecture"], normalization, metadata["size"], metadata["model"], metadata["pyramid"])

    def get_metadata(self) -> dict[str, Any]:
        return {"architecture": self.architecture, "pyramid": self.is_pyramid, **super().get_metadata()}

    def fuse_for_inference(self) -> Backbone:
        return fuse_batch_norms(self, torch.zeros(1, 64, 64, 3, dtype=torch.uint8))

    def forward(self, pixels: Tensor) -> Tensor:
        fine, middle, coarse = self.network(self._normalize_pixels(pixels))
        if self.is_pyramid:
            return torch.cat([level.permute(0, 2, 3, 1).flatten(1) for level in (fine, middle, coarse)], dim=1)
        coarse = nn.functional.interpolate(coarse, scale_factor=2.0)
        return concatenate_normalized(middle.permute(0, 2, 3, 1), coarse.permute(0, 2, 3, 1))


def unpack_pyramid(packed: Tensor, channels: list[int]) -> list[Tensor]:
    """Split a (B, values) pyramid into its three channels-last (B, C, S, S) feature maps, whose C are `channels`."""
    scales = 4, 2, 1
    relative_sizes = [scale**2 * channel_count for scale, channel_count in zip(scales, channels, strict=True)]
    grid_size = math.isqrt(packed.shape[1] // sum(relative_sizes))
    flat_levels = packed.split([relative_size * grid_size**2 for relative_size in relative_sizes], dim=1)
    return [
        flat_level.unflatten(1, (scale * grid_size, scale * grid_size, -1)).permute(0, 3, 1, 2)
        for flat_level, scale in zip(flat_levels, scales, strict=True)
    ]
