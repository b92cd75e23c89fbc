"""The ground truth of one image, as the losses take it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class DetectionTarget:
    """One image's ground-truth boxes."""

    xyxy: Tensor  # (N, 4) normalized
    label: Tensor  # (N,)
    is_positive: Tensor  # (N,) False for ignore regions: crowds and low-confidence pseudo-labels

    def __getitem__(self, index: Tensor) -> DetectionTarget:
        return DetectionTarget(self.xyxy[index], self.label[index], self.is_positive[index])

    def to_class_agnostic(self) -> DetectionTarget:
        return DetectionTarget(self.xyxy, torch.zeros_like(self.label), self.is_positive)


@dataclass(frozen=True)
class InstanceTarget(DetectionTarget):
    has_exact_box: Tensor  # (N,) whether the box's source is used for the regression loss
    masks: Tensor  # (N, side, side) over each box; all 0 for a box without a mask
