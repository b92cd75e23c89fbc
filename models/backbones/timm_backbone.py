"""A pretrained convolutional backbone from timm."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from ...schemas.errors import LexidetError
from .. import hub
from ..runtime.inference import ImageNormalization
from .base import BACKBONES, Backbone
from .conv import ConvBackbone

FEATURE_STRIDES = (8, 16, 32)


@BACKBONES.register("timm")
class TimmBackbone(ConvBackbone):
    @classmethod
    def load_pretrained(cls, model: str, config: dict[str, Any], size: int, pyramid: bool) -> Backbone:
        normalization = ImageNormalization(*(tuple(config["pretrained_cfg"][key]) for key in ("mean", "std")))
        with hub.wrap_load_errors(f"{hub.strip_revision(model)} as a convolutional backbone"):
            weights_path = hub.get_model_directory(model) / "model.safetensors"
            return cls(config["architecture"], normalization, size, model, pyramid, weights_path)

    @staticmethod
    def create_feature_network(architecture: str, weights_path: Path | None) -> tuple[nn.Module, list[int]]:
        import timm

        if not timm.is_model(architecture):  # timm would treat other names as locations to download from
            raise LexidetError(f"timm has no architecture {architecture!r}")
        logging.getLogger("timm").setLevel(logging.ERROR)  # it warns that the classifier's weights are unused
        create_model: Any = partial(timm.create_model, architecture, features_only=True)
        strides = create_model().feature_info.reduction()
        if not set(FEATURE_STRIDES) <= set(strides):
            raise LexidetError(
                f"{architecture} has no feature maps at strides 8, 16 and 32; choose a convolutional network"
            )
        options = {"pretrained": True, "pretrained_cfg_overlay": {"file": str(weights_path)}} if weights_path else {}
        network = create_model(out_indices=tuple(map(strides.index, FEATURE_STRIDES)), **options)
        return network, network.feature_info.channels()

    def unfreeze_parameters(self) -> None:
        super().unfreeze_parameters()
        self.eval()  # keeps the pretrained batch-norm statistics
