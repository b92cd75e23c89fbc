"""RepVL-PAN, YOLO-World's neck: text embeddings gate the image features, which in turn update the embeddings."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..backbones.darknet import CspLayer, build_conv_block

HEAD_DIM = 32
MAX_PAIRS_PER_CHUNK = 2**18  # (cell, class) logits that fit in a CPU's cache until they are max-reduced


class TextCspLayer(CspLayer):
    """A CSP layer with an additional branch that is gated by each cell's maximum similarity to the texts."""

    def __init__(self, in_channels: int, out_channels: int, depth: int, text_width: int, gated: bool) -> None:
        super().__init__(in_channels, out_channels, depth, residual=False, extra_branch_count=int(gated))
        self.gated, self.head_count = gated, max(out_channels // 2 // HEAD_DIM, 1)
        if gated:
            self.guide = nn.Linear(text_width, out_channels // 2)
            self.project = build_conv_block(out_channels // 2, out_channels // 2, 3)[:2]
            self.bias = nn.Parameter(torch.zeros(self.head_count))

    def compute_text_kernels(self, text_embeddings: Tensor) -> Tensor:
        """Convert (B or 1, C, D) `text_embeddings` to each attention head's 1x1 kernels, (B or 1, heads, d, C)."""
        if not self.gated:
            return text_embeddings
        kernels = self.guide(text_embeddings).unflatten(-1, (self.head_count, -1))
        return kernels.permute(0, 2, 3, 1) * kernels.shape[-1] ** -0.5

    def forward(self, inputs: Tensor, kernels: Tensor) -> Tensor:  # pyright: ignore[reportIncompatibleMethodOverride]
        branch_outputs = self.compute_branches(inputs)
        if self.gated:
            cell_features = (
                branch_outputs[-1]
                .permute(0, 2, 3, 1)
                .flatten(1, 2)
                .unflatten(-1, (self.head_count, -1))
                .transpose(1, 2)
            )
            skip_chunking = self.training or cell_features.is_cuda or torch.compiler.is_exporting()
            chunks = (
                [cell_features]
                if skip_chunking
                else cell_features.split(MAX_PAIRS_PER_CHUNK // (self.head_count * kernels.shape[-1]) + 1, dim=2)
            )
            max_logits = torch.cat([(chunk @ kernels).amax(-1) for chunk in chunks], dim=2)  # (B, heads, H*W)
            gate = (max_logits.mT + self.bias).sigmoid().to(cell_features.dtype).unflatten(1, inputs.shape[2:])
            gated_features = (
                self.project(branch_outputs[-1]).permute(0, 2, 3, 1).unflatten(-1, (self.head_count, -1))
                * gate[..., None]
            )
            branch_outputs.append(gated_features.flatten(3).permute(0, 3, 1, 2))
        return self.final_conv(torch.cat(branch_outputs, dim=1))


class ImagePoolingAttention(nn.Module):
    """Each text embedding attends to 27 tokens: the three levels, each max-pooled to 3x3."""

    def __init__(self, widths: list[int], text_width: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Conv2d(width, text_width, 1) for width in widths)
        self.head_count = max(text_width // HEAD_DIM, 1)
        self.query = nn.Sequential(nn.LayerNorm(text_width), nn.Linear(text_width, text_width))
        self.key_value = nn.Sequential(nn.LayerNorm(text_width), nn.Linear(text_width, 2 * text_width))
        self.output = nn.Linear(text_width, text_width)
        nn.init.zeros_(self.output.weight)

    def forward(self, text_embeddings: Tensor, levels: list[Tensor]) -> Tensor:
        pooled = [
            functional.max_pool2d(projection(level), -(-level.shape[2] // 3), ceil_mode=True).flatten(2)
            for projection, level in zip(self.projections, levels, strict=True)
        ]
        qkv = self.query(text_embeddings), *self.key_value(torch.cat(pooled, dim=2).mT).chunk(2, dim=-1)
        query, key, value = (tensor.unflatten(-1, (self.head_count, -1)).transpose(1, 2) for tensor in qkv)
        attended = (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1) @ value
        return text_embeddings + self.output(attended.transpose(1, 2).flatten(2))


class TextGuidance(NamedTuple):
    """The neck's image-independent inputs, which are computed once per vocabulary."""

    texts: Tensor  # (1, C, D)
    kernels: list[Tensor]  # of the layers that precede image pooling attention


class RepVlPan(nn.Module):
    def __init__(self, widths: list[int], depth: int, text_width: int, text_gates: bool, image_pooling: bool) -> None:
        super().__init__()
        fine, middle, coarse = widths
        shapes = (coarse + middle, middle), (middle + fine, fine), (fine + middle, middle), (middle + coarse, coarse)
        # Image pooling affects the features only through the last two gates, so it enables them.
        gated = [text_gates] * 2 + [text_gates or image_pooling] * 2
        self.layers = nn.ModuleList(
            TextCspLayer(*shape, depth, text_width, gate) for shape, gate in zip(shapes, gated, strict=True)
        )
        self.downsample_layers = nn.ModuleList(build_conv_block(width, width, 3, 2) for width in (fine, middle))
        self.pooling = ImagePoolingAttention(widths, text_width) if image_pooling else None

    def _compute_layer_kernels(self, text_embeddings: Tensor, layer_slice: slice) -> list[Tensor]:
        return [
            layer.compute_text_kernels(text_embeddings)
            for layer in self.layers[layer_slice]
            if isinstance(layer, TextCspLayer)
        ]

    def compute_guidance(self, text_embeddings: Tensor) -> TextGuidance:
        return TextGuidance(
            text_embeddings[None], self._compute_layer_kernels(text_embeddings[None], slice(2 if self.pooling else 4))
        )

    def forward(self, levels: list[Tensor], guidance: TextGuidance) -> list[Tensor]:
        (fine, middle, coarse), kernels = levels, guidance.kernels
        middle = self.layers[0](torch.cat([_upsample_level(coarse), middle], dim=1), kernels[0])
        fine = self.layers[1](torch.cat([_upsample_level(middle), fine], dim=1), kernels[1])
        if self.pooling:
            kernels = kernels + self._compute_layer_kernels(
                self.pooling(guidance.texts, [fine, middle, coarse]), slice(2, 4)
            )
        middle = self.layers[2](torch.cat([self.downsample_layers[0](fine), middle], dim=1), kernels[2])
        coarse = self.layers[3](torch.cat([self.downsample_layers[1](middle), coarse], dim=1), kernels[3])
        return [fine, middle, coarse]


def _upsample_level(level: Tensor) -> Tensor:
    return functional.interpolate(level, scale_factor=2.0)
