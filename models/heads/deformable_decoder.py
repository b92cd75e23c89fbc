"""A deformable decoder layer in plain PyTorch. Queries are (B, groups, n, width), and attend within their group."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

ATTENTION_HEAD_COUNT, SAMPLING_POINT_COUNT, FREQUENCY_COUNT = 4, 6, 8


def compute_sine_encoding(boxes: Tensor) -> Tensor:
    """Encode (..., 4) normalized `boxes` as (..., 8 * FREQUENCY_COUNT)."""
    angles = boxes[..., None] * math.pi * 1.7 ** torch.arange(FREQUENCY_COUNT, device=boxes.device)
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(-2)


class DeformableAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.value, self.output = nn.Linear(width, width), nn.Linear(width, width)
        self.offsets = nn.Linear(width, ATTENTION_HEAD_COUNT * SAMPLING_POINT_COUNT * 2)
        self.weights = nn.Linear(width, ATTENTION_HEAD_COUNT * SAMPLING_POINT_COUNT)
        # Each head's initial sampling points lie on one ray, from near the box's center to just past its edge.
        directions = torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]])
        nn.init.zeros_(self.offsets.weight)
        self.offsets.bias.data = (
            directions[:, None] * torch.linspace(0.1, 1.3, SAMPLING_POINT_COUNT)[:, None]
        ).flatten()

    def forward(self, queries: Tensor, boxes: Tensor, memory: Tensor) -> Tensor:
        """Sample the (B, S*S, width) `memory` around the queries' normalized xyxy `boxes`."""
        batch_size, grid_size, flat_queries = len(memory), math.isqrt(memory.shape[1]), queries.flatten(1, 2)
        corners = boxes.flatten(1, 2)[:, :, None, None]
        center, half_size = (corners[..., :2] + corners[..., 2:]) / 2, (corners[..., 2:] - corners[..., :2]) / 2
        sampling_locations = center + self.offsets(flat_queries).unflatten(
            -1, (ATTENTION_HEAD_COUNT, SAMPLING_POINT_COUNT, 2)
        ).float() * (half_size + 0.5 / grid_size)
        values = self.value(memory).mT.reshape(batch_size * ATTENTION_HEAD_COUNT, -1, grid_size, grid_size).float()
        sampled = functional.grid_sample(
            values, 2 * sampling_locations.transpose(1, 2).flatten(0, 1) - 1, align_corners=False
        )
        weights = (
            self.weights(flat_queries)
            .unflatten(-1, (ATTENTION_HEAD_COUNT, SAMPLING_POINT_COUNT))
            .softmax(-1)
            .transpose(1, 2)
            .flatten(0, 1)
        )
        return self.output((sampled * weights[:, None]).sum(-1).view(batch_size, -1, flat_queries.shape[1]).mT).view(
            queries.shape
        )


class DeformableDecoderLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.position_projection = nn.Linear(8 * FREQUENCY_COUNT, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(4))
        self.self_attention = nn.MultiheadAttention(width, ATTENTION_HEAD_COUNT, batch_first=True)
        self.cross_attention = DeformableAttention(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.box_head = nn.Linear(width, 4)
        nn.init.zeros_(self.box_head.weight)
        nn.init.zeros_(self.box_head.bias)

    def forward(
        self, queries: Tensor, boxes: Tensor, memory: Tensor, attention_mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the updated queries, their layer-normalized copy for classification, and the deltas of `boxes`.

        The (n, n) `attention_mask` is True where self-attention is not allowed.
        """
        position = self.position_projection(compute_sine_encoding(boxes))
        positioned_queries = (self.norms[0](queries) + position).flatten(0, 1)  # groups fold into the batch
        queries = queries + self.self_attention(
            positioned_queries, positioned_queries, positioned_queries, attn_mask=attention_mask, need_weights=False
        )[0].view_as(queries)
        queries = queries + self.cross_attention(self.norms[1](queries) + position, boxes, memory)
        queries = queries + self.mlp(self.norms[2](queries))
        normalized = self.norms[3](queries)
        box_size = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0.01).tile(2)
        return queries, normalized, self.box_head(normalized).float() * box_size / 4
