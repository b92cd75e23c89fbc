"""A neck that widens the receptive field with row and column similarities and a half-resolution attention branch."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..ops import compute_cell_centers

NEIGHBOR_OFFSETS_CELLS = (-20, -14, -10, -7, -5, -3, -2, -1, 1, 2, 3, 5, 7, 10, 14, 20)


class ResidualConvBlock(nn.Module):
    """A residual block of a 3x3 convolution to half width and a linear layer. Input and output are (B, H, W, C)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.conv = nn.Conv2d(width, width // 2, 3, padding=1)
        self.output_projection = nn.Linear(width // 2, width)

    def forward(self, cell_features: Tensor) -> Tensor:
        hidden = self.conv(self.norm(cell_features).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return cell_features + self.output_projection(functional.gelu(hidden))


class ExtentAttention(nn.Module):
    """Self-attention that also outputs the mean offset and standard deviation of the attended positions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # Per attention head, the logit penalty for a distance of one image side.
        self.log_distance_decay = nn.Parameter(torch.tensor([1.0, 3, 6, 12]).log())
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.output = nn.Linear(width + 4 * len(self.log_distance_decay), width)

    def forward(self, cell_features: Tensor) -> Tensor:
        positions = compute_cell_centers(cell_features.shape[1], cell_features.device) - 0.5
        projected = (
            self.qkv(self.norm(cell_features)).flatten(1, 2).unflatten(-1, (3, len(self.log_distance_decay), -1))
        )
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        distance_penalty = self.log_distance_decay.exp()[:, None, None] * (positions[:, None] - positions).norm(dim=-1)
        attention = ((query * query.shape[-1] ** -0.5) @ key.mT - distance_penalty.to(query.dtype)).softmax(-1)
        mean, mean_square = (
            (attention @ torch.cat([positions, positions**2], dim=1).to(value.dtype)).float().chunk(2, dim=-1)
        )
        extent = 8 * torch.cat([mean - positions, (mean_square - mean**2).clamp(min=1e-3).sqrt()], dim=-1)
        attended = torch.cat([attention @ value, extent.to(value.dtype)], dim=-1)
        return cell_features + self.output(attended.transpose(1, 2).flatten(2)).view(cell_features.shape)


@torch.no_grad()
def compute_neighbor_similarity(features: Tensor) -> Tensor:
    """Return (B, S, S, 64) cosine similarities of each cell to cells in its row and column, in both backbone layers."""
    grid_size, similarities = features.shape[1], []
    neighbor_indices = torch.arange(grid_size, device=features.device)[:, None] + torch.tensor(
        NEIGHBOR_OFFSETS_CELLS, device=features.device
    )
    in_bounds = (neighbor_indices >= 0) & (neighbor_indices < grid_size)
    neighbor_indices = neighbor_indices.clamp(0, grid_size - 1).expand(len(features), grid_size, -1, -1)
    for layer_features in features.chunk(2, dim=-1):
        rows = layer_features.contiguous()
        horizontal, vertical = (
            (lines @ lines.mT).gather(-1, neighbor_indices) * in_bounds for lines in (rows, rows.transpose(1, 2))
        )
        similarities += [horizontal, vertical.transpose(1, 2)]
    return (torch.cat(similarities, dim=-1) / (features.shape[-1] / 2) - 0.4) * 4  # both layers are layer-normalized


class ContextNeck(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.similarity_projection = nn.Linear(4 * len(NEIGHBOR_OFFSETS_CELLS), width)
        self.fine = ResidualConvBlock(width)
        self.down, self.up = nn.Linear(4 * width, width), nn.Linear(width, 4 * width)
        self.coarse = nn.Sequential(ResidualConvBlock(width), ExtentAttention(width), ResidualConvBlock(width))

    def forward(self, cell_features: Tensor, features: Tensor) -> Tensor:
        batch_size, grid_size = cell_features.shape[:2]
        cell_features = self.fine(cell_features + self.similarity_projection(compute_neighbor_similarity(features)))
        coarse_size = -(-grid_size // 2)
        patches = functional.pad(cell_features, (0, 0, 0, grid_size % 2, 0, grid_size % 2)).view(
            batch_size, coarse_size, 2, coarse_size, 2, -1
        )
        coarse = self.up(self.coarse(self.down(patches.transpose(2, 3).flatten(3))))
        upsampled = (
            coarse.view(batch_size, coarse_size, coarse_size, 2, 2, -1)
            .transpose(2, 3)
            .reshape(batch_size, 2 * coarse_size, 2 * coarse_size, -1)
        )
        return cell_features + upsampled[:, :grid_size, :grid_size]
