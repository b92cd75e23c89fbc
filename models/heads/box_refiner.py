"""Class-agnostic box refinement, mainly from the similarity of each cell to the box's center region."""

import torch
from torch import Tensor, nn
from torch.nn import functional

GRID_SIZE = 12  # samples along each side of a window
CONTEXT_SCALE = 1.8  # the ratio of a window's side to its box's
HIDDEN_CHANNELS, REDUCED_CHANNELS = 32, 24


def compute_resampling_weights(center: Tensor, length: Tensor, sample_count: int, map_size: int) -> Tensor:
    """Return (..., sample_count, map_size) weights that resample an interval of one axis; 0 outside the image."""
    sample_centers, cell_centers = (
        (torch.arange(count, device=center.device) + 0.5) for count in (sample_count, map_size)
    )
    positions = ((center[..., None] + length[..., None] * (sample_centers / sample_count - 0.5)) * map_size)[..., None]
    kernel_radius = (length * map_size / sample_count).clamp(min=1)[..., None, None]
    weights = (1 - (positions - cell_centers).abs() / kernel_radius).clamp(min=0)
    return functional.normalize(weights, p=1, dim=-1) * ((positions > 0) & (positions < map_size))


class BoxRefiner(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.input_projection = nn.Linear(channels, REDUCED_CHANNELS)
        self.conv1 = nn.Conv2d(REDUCED_CHANNELS + 8, HIDDEN_CHANNELS, 3, padding=1)
        self.conv2 = nn.Conv2d(HIDDEN_CHANNELS, HIDDEN_CHANNELS, 3, padding=1)
        self.mlp = nn.Sequential(
            nn.LayerNorm(2 * GRID_SIZE * HIDDEN_CHANNELS), nn.Linear(2 * GRID_SIZE * HIDDEN_CHANNELS, 128), nn.GELU()
        )
        self.box_head = nn.Linear(128, 4)
        nn.init.zeros_(self.box_head.weight)
        nn.init.zeros_(self.box_head.bias)

    def forward(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Refine (B, N, 4) normalized xyxy `boxes` from (B, S, S, channels) `features`."""
        (batch_size, map_size), box_count = features.shape[:2], boxes.shape[1]
        center, size = (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]).clamp(min=0.004)
        window = size * CONTEXT_SCALE + 1 / map_size
        # Each is (B, N, GRID_SIZE, S).
        x_weights, y_weights = (
            compute_resampling_weights(center, window, GRID_SIZE, map_size).to(features.dtype).unbind(2)
        )
        rows = (y_weights.flatten(1, 2) @ self.input_projection(features).flatten(2)).view(
            batch_size * box_count, GRID_SIZE, map_size, -1
        )
        roi_features = (
            (x_weights.flatten(0, 1) @ rows.transpose(1, 2).flatten(2)).unflatten(2, (GRID_SIZE, -1)).transpose(1, 2)
        )
        auxiliary_features = (
            _compute_auxiliary_features(features, center, size, x_weights, y_weights)
            .flatten(0, 1)
            .to(roi_features.dtype)
        )
        grid = functional.gelu(self.conv1(torch.cat([roi_features, auxiliary_features], dim=-1).permute(0, 3, 1, 2)))
        grid = (grid + functional.gelu(self.conv2(grid))).permute(0, 2, 3, 1)
        profiles = torch.cat([grid.amax(1), grid.amax(2)], dim=1).flatten(1)
        return boxes + self.box_head(self.mlp(profiles)).float().view(boxes.shape) * window.tile(2) / 4


@torch.no_grad()
def _compute_auxiliary_features(
    features: Tensor, center: Tensor, size: Tensor, x_weights: Tensor, y_weights: Tensor
) -> Tensor:
    """Return (B, N, GRID_SIZE, GRID_SIZE, 8) channels: four of similarity, then four of geometry.

    For each of the two backbone layers, the similarities are to the box's center region, and to that region's
    difference from the window.
    """
    map_size, cell_features = features.shape[1], features.flatten(1, 2)
    columns, rows = compute_resampling_weights(center, 0.6 * size, 2, map_size).mean(-2).to(features.dtype).unbind(2)
    inner_weights = (rows[..., None] * columns[..., None, :]).flatten(2)
    window_weights = (y_weights.mean(2)[..., None] * x_weights.mean(2)[..., None, :]).flatten(2)
    pooling_weights = torch.stack([inner_weights, inner_weights - window_weights], dim=2).flatten(1, 2)
    similarity_maps = []
    for layer_features in cell_features.chunk(2, dim=-1):
        prototypes = (
            functional.normalize(pooling_weights @ layer_features, dim=-1).to(layer_features.dtype)
            * 6
            / layer_features.shape[-1] ** 0.5
        )
        similarity_maps.append((prototypes @ layer_features.mT).view(*size.shape[:2], 2, map_size, map_size))
    similarity = y_weights[:, :, None] @ torch.cat(similarity_maps, dim=2) @ x_weights[:, :, None].mT
    ramp = ((torch.arange(GRID_SIZE, device=size.device) + 0.5) / GRID_SIZE - 0.5).abs() * 4 - 1
    in_bounds = y_weights.sum(-1)[..., None] * x_weights.sum(-1)[..., None, :]
    geometry = [in_bounds, torch.maximum(ramp[:, None], ramp), *(size.log()[..., None, None] / 2 + 1).unbind(2)]
    planes = torch.broadcast_tensors(*(similarity - similarity.mean((-2, -1), keepdim=True)).unbind(2), *geometry)
    return torch.stack([plane.to(similarity.dtype) for plane in planes], dim=-1)
