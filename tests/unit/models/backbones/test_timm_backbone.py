"""Pretrained convolutional backbones."""

import pytest
import torch
from safetensors.torch import load_file

from lexidet.models import hub
from lexidet.models.backbones.base import Backbone
from lexidet.models.backbones.conv import unpack_pyramid


@pytest.mark.parametrize("model", ["timm/resnet18.a1_in1k", "timm/mobilenetv3_large_100.ra_in1k"])
def test_weights_are_loaded_and_fusion_preserves_the_feature_maps(model):
    backbone, pixels = Backbone.from_pretrained(model, 100, pyramid=True), torch.randint(255, (1, 96, 96, 3)).byte()
    stored = load_file(hub.get_model_directory(model) / "model.safetensors")
    assert all(tensor.equal(stored[name]) for name, tensor in backbone.network.state_dict().items())
    fused = backbone.fuse_for_inference()
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in fused.modules())
    for actual, expected in zip(
        unpack_pyramid(fused(pixels), backbone.level_channels),
        backbone.network(backbone._normalize_pixels(pixels)),
        strict=True,
    ):
        assert torch.allclose(actual, expected, atol=2e-3)
