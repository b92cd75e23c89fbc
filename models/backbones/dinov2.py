"""The DINOv2 backbone."""

from typing import Any

from torch import Tensor

from .. import hub
from ..runtime.inference import ImageNormalization
from .base import BACKBONES, Backbone, concatenate_normalized
from .dinov2_network import Dinov2Network


@BACKBONES.register("dinov2", "dinov2_with_registers")
class Dinov2Backbone(Backbone):
    """Concatenates a middle layer's features, which localize edges, with the last layer's, which are semantic."""

    def __init__(self, network: Any, normalization: ImageNormalization, size: int, model: str | None) -> None:
        self.stride = self.max_stride = network.config["patch_size"]
        self.channels = 2 * network.config["hidden_size"]
        super().__init__(network, normalization, size, model)

    @classmethod
    def load_pretrained(cls, model: str, config: dict[str, Any], size: int, pyramid: bool) -> Backbone:
        from transformers import AutoModel  # slow to import, and a checkpoint loads without it

        pretrained = hub.load_pretrained(AutoModel, model)
        network = Dinov2Network(
            {key: value for key, value in pretrained.config.to_dict().items() if key != "_name_or_path"}
        )
        network.load_state_dict(pretrained.state_dict())
        return cls(network, ImageNormalization.from_model_directory(hub.get_model_directory(model)), size, model)

    @classmethod
    def build_network(cls, metadata: dict[str, Any], normalization: ImageNormalization) -> Backbone:
        return cls(Dinov2Network(metadata["config"]), normalization, metadata["size"], metadata["model"])

    def get_metadata(self) -> dict[str, Any]:
        return {"config": self.network.config, **super().get_metadata()}

    def forward(self, pixels: Tensor) -> Tensor:
        middle_depth, grid_size = self.network.config["num_hidden_layers"] * 2 // 3, pixels.shape[1] // self.stride
        tokens = concatenate_normalized(*self.network(self._normalize_pixels(pixels), middle_depth))
        # The patch tokens follow the class and register tokens.
        return tokens[:, -(grid_size**2) :].unflatten(1, (grid_size, grid_size))
