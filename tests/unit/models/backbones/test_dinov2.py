"""The DINOv2 backbone."""

import pytest
import torch
import transformers
import transformers as hf

from lexidet.models import hub
from lexidet.models.backbones.base import Backbone
from lexidet.models.backbones.dinov2_network import Dinov2Network


def test_bf16_features_agree_with_the_reference(coffee_image):
    backbone = Backbone.from_pretrained("facebook/dinov2-small", 224).bfloat16()
    pixels = backbone.preprocess_image(coffee_image)[None]
    reference = hub.load_pretrained(hf.AutoModel, "facebook/dinov2-small")(
        backbone.normalization(pixels, "cpu", torch.float32)
    )
    expected = torch.nn.functional.layer_norm(reference.last_hidden_state[0, 1:], (384,))
    assert torch.cosine_similarity(backbone(pixels)[0, :, :, 384:].flatten(0, 1).float(), expected).mean() > 0.99


@pytest.mark.parametrize(
    ("family", "options"), [("Dinov2", {}), ("Dinov2WithRegisters", {"use_swiglu_ffn": True, "qkv_bias": False})]
)
@torch.no_grad()
def test_the_network_equals_that_of_transformers(family, options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "initializer_range": 0.2}
    reference = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**sizes, **options))
    network, pixels = Dinov2Network(reference.config.to_dict()), torch.randn(2, 3, 96, 96)
    network.load_state_dict(reference.state_dict())
    outputs = reference.eval()(pixels, output_hidden_states=True)
    torch.testing.assert_close(
        network(pixels, 2), (outputs.hidden_states[2], outputs.last_hidden_state), atol=1e-4, rtol=1e-4
    )
