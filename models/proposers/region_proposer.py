"""An unsupervised proposer: connected regions of similar DINOv2 patches, scored by contrast with their surround."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import max_pool2d, normalize
from torchvision.ops import nms

from ...schemas.settings import Precision
from ..backbones.base import Backbone
from ..runtime.adaptive_batch import AdaptiveBatchRunner, get_image_batch_size
from ..runtime.inference import select_compute_dtype, select_device
from ..runtime.views import resize_views
from .base import PROPOSERS, Proposals

SIMILARITY_THRESHOLDS = (0.35, 0.5, 0.65, 0.8)  # from whole objects to their parts


@PROPOSERS.register("dinov2", "dinov2_with_registers")
class RegionGrowingProposer:
    def __init__(self, model: str, size: int, precision: Precision) -> None:
        device = select_device()
        self.backbone = Backbone.from_pretrained(model, size).to(device, select_compute_dtype(precision, device))
        self.batch_runner = AdaptiveBatchRunner(get_image_batch_size(device))

    @torch.inference_mode()
    def propose_batch(self, views: Sequence[Tensor]) -> list[Proposals]:
        size = self.backbone.size, self.backbone.size
        batches = self.batch_runner.map_batches(
            lambda index: self.backbone(resize_views(views[index], size)), len(views)
        )
        last_layer = torch.cat(list(batches)).chunk(2, dim=-1)[1]
        return list(map(self._propose_regions, last_layer.flatten(1, 2).float().cpu()))

    def _propose_regions(self, patches: Tensor) -> Proposals:
        grid_size = self.backbone.grid_size
        patches = normalize(patches - patches.mean(0), dim=-1)
        regions = _grow_regions((patches @ patches.T).view(grid_size, grid_size, grid_size, grid_size).numpy())
        if not regions:
            return torch.zeros(0, 4), torch.zeros(0)
        boxes = torch.tensor(list(regions)) / grid_size
        region_masks = torch.from_numpy(np.stack(list(regions.values()))).float()
        surround_masks = (max_pool2d(region_masks, 5, 1, 2) - region_masks).flatten(1)
        region_masks = region_masks.flatten(1)
        similarity = normalize(region_masks @ patches, dim=-1) @ patches.T
        contrast = (similarity * (normalize(region_masks, p=1) - normalize(surround_masks, p=1))).sum(1).clamp(0, 1)
        # Background regions tend to touch the image border.
        border_count = (boxes[:, :2] == 0).sum(1) + (boxes[:, 2:] == 1).sum(1)
        objectness = contrast * 0.8**border_count * (border_count < 3)
        keep = nms(boxes, objectness, 0.5)
        return boxes[keep], objectness[keep]


def _grow_regions(similarity: np.ndarray) -> dict[tuple[int, ...], np.ndarray]:
    """Return a mask for each distinct box of a connected region, grown from every second patch at each threshold."""
    regions = {}
    for row in range(1, len(similarity), 2):
        for column in range(1, len(similarity), 2):
            for threshold in SIMILARITY_THRESHOLDS:
                components = ndimage.label(similarity[row, column] > threshold)[0]  # type: ignore[index]
                mask = (components == components[row, column]) & (components > 0)
                rows, columns = np.nonzero(mask)
                if len(rows) > 3:
                    regions.setdefault((columns.min(), rows.min(), columns.max() + 1, rows.max() + 1), mask)
    return regions
