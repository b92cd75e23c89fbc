"""The interface of a dual (image-text) encoder, and the registry of encoders."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, linear

from ...schemas.errors import LexidetError
from .. import hub
from ..registry import Registry
from ..runtime.inference import ImageNormalization


@dataclass
class PatchEncoder:
    """The modules of a SigLIP vision transformer, separated so that it runs at any resolution and pools by box.

    SigLIP's head attends over the patch tokens with one learned query. Any other weighted mean of the tokens can
    replace that attention, so one forward pass embeds many boxes.
    """

    patch_embedding: nn.Conv2d
    position_embeddings: Tensor  # (side * side, D)
    blocks: list[Callable[[Tensor], Tensor]]
    value_projection: tuple[Tensor, Tensor]  # the head's value projection: weight and bias
    output_projection: nn.Module
    mlp: nn.Module

    def __post_init__(self) -> None:
        self.patch_size = self.patch_embedding.kernel_size[0]
        self._get_position_embeddings = cache(self._interpolate_positions)

    def _interpolate_positions(self, rows: int, columns: int) -> Tensor:
        grid_size = round(len(self.position_embeddings) ** 0.5)
        grid = self.position_embeddings.float().T.reshape(1, -1, grid_size, grid_size)
        return interpolate(grid, (rows, columns), mode="bicubic").flatten(2).mT.to(self.position_embeddings.dtype)

    def encode_patches(self, pixels: Tensor) -> Tensor:
        """Map (B, 3, H, W) `pixels` to (B, rows * columns, D) tokens."""
        patches = self.patch_embedding(pixels)
        tokens = (patches.flatten(2).mT + self._get_position_embeddings(*patches.shape[2:])).contiguous()
        for block in self.blocks:
            tokens = block(tokens)
        return tokens

    def project_pooled_tokens(self, pooled: Tensor) -> Tensor:
        attended = self.output_projection(linear(pooled, *self.value_projection))
        return attended + self.mlp(attended)


class DualEncoder(ABC):
    image_size: int
    normalization: ImageNormalization
    patch_encoder: PatchEncoder | None = None  # None for a class-token model, whose patch tokens are not text-aligned

    @abstractmethod
    def __init__(self, model: str, device: torch.device, dtype: torch.dtype, matmul_dtype: torch.dtype) -> None:
        """`matmul_dtype` is `dtype`, or int8 if the image tower may be quantized."""

    @abstractmethod
    def embed_texts(self, texts: list[str]) -> Tensor:
        """Return (N, D) embeddings, not normalized."""

    @abstractmethod
    def embed_images(self, pixels: Tensor) -> Tensor:
        """Return (B, D) embeddings, not normalized, of (B, 3, image_size, image_size) normalized `pixels`."""


ENCODERS = Registry[DualEncoder](__package__)  # by transformers' `model_type`, or "open_clip"


def load_dual_encoder(model: str, device: torch.device, dtype: torch.dtype, matmul_dtype: torch.dtype) -> DualEncoder:
    directory = hub.get_model_directory(model)
    is_open_clip = (directory / "open_clip_config.json").exists() and not (directory / "model.safetensors").exists()
    with hub.wrap_load_errors(model):
        encoder_type = "open_clip" if is_open_clip else hub.read_model_type(model)
        if not (encoder_class := ENCODERS.get(encoder_type)):
            raise LexidetError(f"cannot load {model} as an encoder: it is a {encoder_type} model, not a CLIP or SigLIP")
        return encoder_class(model, device, dtype, matmul_dtype)
