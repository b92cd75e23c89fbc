"""The interface of a detection head, and the registry of heads."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

from ..registry import Registry
from .box_refiner import BoxRefiner
from .postprocess import Detections, FeatureMaps


class DetectionHead(nn.Module, ABC):
    """The part of a native detector that follows the backbone."""

    arguments: dict[str, Any]  # the constructor's keyword arguments, which a checkpoint stores as JSON
    uses_aligned_encoder: bool = False  # whether it reads `FeatureMaps.aligned_features`

    def encode_prompts(self, text_embeddings: Tensor) -> Any:
        """Return the image-independent `prompts` of the other methods for (C, D) `text_embeddings`."""
        return text_embeddings

    @abstractmethod
    def predict_detections(self, feature_maps: FeatureMaps, prompts: Any, min_score: float, /) -> list[Detections]:
        """Return the detections of each image after NMS, in order of descending score."""

    @abstractmethod
    def compute_feature_levels(self, features: Tensor, prompts: Any) -> list[Tensor]:
        """Return the head's (B, S, S, width) feature maps for the backbone's `features`, finest first."""


class OneStageHead(DetectionHead):
    """A head with a fixed number of candidate boxes, which ONNX export requires."""

    refiner: BoxRefiner | None

    @abstractmethod
    def predict_candidates(self, feature_maps: FeatureMaps, prompts: Any, /) -> tuple[Tensor, Tensor]:
        """Return the (B, N, 4) normalized boxes and (B, N, C) scores, before thresholding and NMS."""


HEADS = Registry[DetectionHead](__package__)  # by the `kind` that a checkpoint stores
