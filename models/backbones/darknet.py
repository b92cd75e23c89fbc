"""YOLO-World's Darknet backbone and its convolutional blocks. Feature maps are (B, C, H, W), channels-last."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..runtime.inference import ImageNormalization
from .base import BACKBONES, Backbone
from .conv import ConvBackbone

# The channel counts at strides 2, 4, 8, 16 and 32, and the base number of bottlenecks per stage.
DARKNET_CONFIGS = {
    "darknet-s": ((32, 64, 128, 256, 512), 1),
    "darknet-m": ((48, 96, 192, 384, 576), 2),
    "darknet-l": ((64, 128, 256, 512, 512), 3),
}


def build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1, padded: bool = True
) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2 * padded, bias=False)
    return nn.Sequential(OrderedDict(conv=convolution, norm=nn.BatchNorm2d(out_channels), act=nn.SiLU(inplace=True)))


class CspLayer(nn.Module):
    """A cross-stage partial layer: half of the channels pass through bottlenecks, and all outputs are concatenated.

    A subclass may append `extra_branch_count` more outputs before `final_conv`.
    """

    def __init__(
        self, in_channels: int, out_channels: int, depth: int, residual: bool, extra_branch_count: int = 0
    ) -> None:
        super().__init__()
        hidden_channels, self.residual = out_channels // 2, residual
        self.shortcut_conv = build_conv_block(in_channels, hidden_channels)
        self.main_conv = build_conv_block(in_channels, hidden_channels)
        self.bottlenecks = nn.ModuleList(
            nn.Sequential(
                build_conv_block(hidden_channels, hidden_channels, 3),
                build_conv_block(hidden_channels, hidden_channels, 3),
            )
            for _ in range(depth)
        )
        self.final_conv = build_conv_block((2 + depth + extra_branch_count) * hidden_channels, out_channels)

    def compute_branches(self, inputs: Tensor) -> list[Tensor]:
        branch_outputs = [self.shortcut_conv(inputs), self.main_conv(inputs)]
        for bottleneck in self.bottlenecks:
            branch_outputs.append(
                branch_outputs[-1] + bottleneck(branch_outputs[-1]) if self.residual else bottleneck(branch_outputs[-1])
            )
        return branch_outputs

    def forward(self, inputs: Tensor) -> Tensor:
        return self.final_conv(torch.cat(self.compute_branches(inputs), dim=1))


class Darknet(nn.Module):
    def __init__(self, architecture: str) -> None:
        super().__init__()
        widths, depth = DARKNET_CONFIGS[architecture]
        self.channels = list(widths[2:])
        self.stem = build_conv_block(3, widths[0], 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(
                build_conv_block(in_channels, out_channels, 3, 2),
                CspLayer(out_channels, out_channels, depth * depth_multiplier, residual=True),
            )
            for in_channels, out_channels, depth_multiplier in zip(widths, widths[1:], (1, 2, 2, 1), strict=False)
        )
        self.spp_in_conv = build_conv_block(widths[-1], widths[-1] // 2)
        self.spp_out_conv = build_conv_block(2 * widths[-1], widths[-1])

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return the feature maps of strides 8, 16 and 32, the last after spatial pyramid pooling."""
        feature_maps = [self.stem(pixels)]
        for stage in self.stages:
            feature_maps.append(stage(feature_maps[-1]))
        pooled = [self.spp_in_conv(feature_maps[-1])]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        return [*feature_maps[2:4], self.spp_out_conv(torch.cat(pooled, dim=1))]


@BACKBONES.register("darknet")
class DarknetBackbone(ConvBackbone):
    """A Darknet, which has no pretrained weights."""

    @classmethod
    def load_pretrained(cls, model: str, config: dict[str, Any], size: int, pyramid: bool) -> Backbone:
        return cls(model, ImageNormalization((0, 0, 0), (1, 1, 1)), size, None, pyramid)

    @staticmethod
    def create_feature_network(architecture: str, weights_path: Path | None) -> tuple[nn.Module, list[int]]:
        network = Darknet(architecture)
        return network, network.channels

    def unfreeze_parameters(self) -> None:
        super().unfreeze_parameters()
        self.train()  # updates the batch-norm statistics
