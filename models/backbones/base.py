"""The interface of a backbone, and the registry of backbones."""

from abc import ABC, abstractmethod
from dataclasses import asdict
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ...schemas.errors import LexidetError
from ...schemas.io.text import read_json
from ...schemas.settings import DARKNET_BACKBONES
from .. import hub
from ..registry import Registry
from ..runtime.inference import ImageNormalization, resize_to_tensor


class Backbone(nn.Module, ABC):
    """Maps (B, size, size, 3) uint8 pixels to (B, grid_size, grid_size, channels) features, or to a packed pyramid."""

    stride: int
    max_stride: int  # of the coarsest feature map
    channels: int
    is_pyramid = False
    supports_pyramid = False

    def __init__(self, network: Any, normalization: ImageNormalization, size: int, model: str | None) -> None:
        super().__init__()
        self.network = network
        self.normalization = normalization
        self.size = self.round_input_size(size)
        self.model = model  # the pinned model whose weights it has; None if they are random or fine-tuned

    @staticmethod
    def from_pretrained(model: str, size: int, pyramid: bool = False) -> Backbone:
        """Load the pinned `model` with frozen weights. A Darknet name gives a randomly initialized network."""
        is_darknet = model in DARKNET_BACKBONES
        config = {"architecture": model} if is_darknet else read_json(hub.get_model_directory(model) / "config.json")
        backbone_type = _get_backbone_type(config)
        backbone_class = BACKBONES.get(backbone_type)
        if not backbone_class or (pyramid and not backbone_class.supports_pyramid):
            expected_type = "convolutional network from timm" if pyramid else "DINOv2"
            raise LexidetError(
                f"cannot load {hub.strip_revision(model)} as a backbone: "
                f"it is a {backbone_type} model, not a {expected_type}"
            )
        return backbone_class.load_pretrained(model, config, size, pyramid)

    @staticmethod
    def from_metadata(metadata: dict[str, Any]) -> Backbone:
        """Build the backbone that `get_metadata` described, with randomly initialized weights."""
        normalization = ImageNormalization(tuple(metadata["mean"]), tuple(metadata["std"]))
        return BACKBONES[_get_backbone_type(metadata.get("config", metadata))].build_network(metadata, normalization)

    @classmethod
    @abstractmethod
    def load_pretrained(cls, model: str, config: dict[str, Any], size: int, pyramid: bool) -> Backbone:
        """Implement `from_pretrained` for a `model` whose config.json holds `config`."""

    @classmethod
    @abstractmethod
    def build_network(cls, metadata: dict[str, Any], normalization: ImageNormalization) -> Backbone:
        """Implement `from_metadata`."""

    def get_metadata(self) -> dict[str, Any]:
        """Return what a checkpoint stores. A subclass adds its transformers `config`, or its `architecture`."""
        return {**asdict(self.normalization), "size": self.size, "model": self.model}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def grid_size(self) -> int:
        """The number of cells along each side of the feature map."""
        return self.size // self.stride

    def round_input_size(self, size: int) -> int:
        """Round `size` down to a multiple of `max_stride`."""
        return size // self.max_stride * self.max_stride

    def unfreeze_parameters(self) -> None:
        self.model = None
        self.requires_grad_(True)

    def fuse_for_inference(self) -> Backbone:
        return self

    def preprocess_image(self, image: Image.Image) -> Tensor:
        """Stretch `image` to a square, so that no token is padding and normalized boxes need no conversion."""
        return resize_to_tensor(image, (self.size, self.size))

    def _normalize_pixels(self, pixels: Tensor) -> Tensor:
        return self.normalization(pixels, self.device, next(self.parameters()).dtype)


BACKBONES = Registry[Backbone](__package__)  # by transformers' `model_type`, "timm" or "darknet"


def _get_backbone_type(config: dict[str, Any]) -> str:
    if "architecture" in config:
        return "darknet" if config["architecture"] in DARKNET_BACKBONES else "timm"
    return config.get("model_type", "")


def concatenate_normalized(*feature_maps: Tensor) -> Tensor:
    """Layer-normalize each of the channels-last `feature_maps`, and concatenate their channels."""
    return torch.cat(
        [nn.functional.layer_norm(feature_map, feature_map.shape[-1:]) for feature_map in feature_maps], dim=-1
    )
