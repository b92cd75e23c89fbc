"""Zero-shot class scores from frozen SigLIP patch embeddings, for classes without training boxes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...schemas.errors import LexidetError
from ...schemas.settings import Precision
from ..encoders.base import load_dual_encoder
from ..encoders.zero_shot import LOGIT_SCALE
from ..ops import compute_patch_overlaps
from ..runtime.inference import disable_autocast, select_compute_dtype, select_device

INPUT_SIZE_PIXELS = 320
CLASS_CHUNK_SIZE = 256  # base classes that are compared with the requested classes at once


class AlignedPatchEncoder:
    """Text-aligned patch embeddings. The pooling head's MLP is omitted, so that a box's embedding is their mean."""

    def __init__(self, model: str, precision: Precision) -> None:
        self.device = select_device()
        self.dtype = select_compute_dtype(precision, self.device)
        dual_encoder = load_dual_encoder(model, self.device, self.dtype, self.dtype)
        if not dual_encoder.patch_encoder:
            raise LexidetError(f"{model} has no text-aligned patch embeddings, which this head needs; use a SigLIP")
        self.patch_encoder, self.normalization = dual_encoder.patch_encoder, dual_encoder.normalization

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the (B, P, P, D) patch embeddings of (B, S, S, 3) uint8 `pixels`."""
        grid_size = INPUT_SIZE_PIXELS // self.patch_encoder.patch_size
        pixels = self.normalization(pixels, self.device, torch.float32)
        pixels = functional.interpolate(
            pixels, grid_size * self.patch_encoder.patch_size, mode="bicubic", antialias=True
        )
        values = functional.linear(
            self.patch_encoder.encode_patches(pixels.to(self.dtype)), *self.patch_encoder.value_projection
        )
        return self.patch_encoder.output_projection(values).unflatten(1, (grid_size, grid_size))


def pool_box_embeddings(aligned_features: Tensor, boxes: Tensor) -> Tensor:
    """Average (B, P, P, D) `aligned_features` over (B, ..., 4) normalized `boxes`, to (B, ..., D)."""
    patch_weights = functional.normalize(
        compute_patch_overlaps(boxes.clamp(0, 1).flatten(1, -2), *aligned_features.shape[1:3]), p=1, dim=-1
    )
    return (patch_weights.to(aligned_features.dtype) @ aligned_features.flatten(1, 2)).unflatten(1, boxes.shape[1:-1])


class BaseClassEmbeddings(nn.Module):
    """Text embeddings of the classes that have training boxes, and of the negative prompts for zero-shot scores."""

    base_embeddings: Tensor
    negative_embeddings: Tensor

    def __init__(self, base_class_count: int, negative_count: int, text_width: int) -> None:
        super().__init__()
        self.register_buffer("base_embeddings", torch.zeros(base_class_count, text_width))
        self.register_buffer("negative_embeddings", torch.zeros(negative_count, text_width))

    def is_base_class(self, text_embeddings: Tensor) -> Tensor:
        """Return a (...) mask of the (..., D) `text_embeddings` that equal a base class's."""
        with disable_autocast(text_embeddings):
            text_embeddings = functional.normalize(text_embeddings, dim=-1)
            chunks = functional.normalize(self.base_embeddings).split(CLASS_CHUNK_SIZE)
            return torch.stack([(text_embeddings @ chunk.T > 0.9995).any(-1) for chunk in chunks]).any(0)

    @torch.no_grad()
    def compute_log_probabilities(self, embeddings: Tensor, text_embeddings: Tensor) -> Tensor:
        """Return (..., N, C) log-probabilities for (..., N, D) `embeddings` and (..., C, D) `text_embeddings`.

        Each class competes only with the negative prompts, so its score is independent of the other classes.
        """
        embeddings = LOGIT_SCALE * functional.normalize(embeddings.float(), dim=-1)
        negative_logit = (embeddings @ self.negative_embeddings.T).float().logsumexp(-1, keepdim=True)
        with disable_autocast(embeddings):
            return functional.logsigmoid(embeddings @ text_embeddings.mT - negative_logit).clamp(min=-12)
