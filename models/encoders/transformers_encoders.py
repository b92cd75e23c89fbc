"""CLIP and SigLIP from transformers."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from .. import hub
from ..runtime.encoder_block import replace_layers
from ..runtime.inference import ImageNormalization
from ..runtime.packed_linear import pack_linears
from .base import ENCODERS, DualEncoder, PatchEncoder


def tokenize_texts(tokenizer: Any, config: Any, texts: list[str], padding: str) -> Tensor:
    """Return lower-case token ids. SigLIP needs `padding="max_length"` and no mask, or its scores silently degrade."""
    options = {"max_length": config.text_config.max_position_embeddings, "truncation": True, "return_tensors": "pt"}
    return tokenizer([text.lower() for text in texts], padding=padding, **options).input_ids


@ENCODERS.register("clip")
class ClipEncoder(DualEncoder):
    padding = "longest"

    def __init__(self, model: str, device: torch.device, dtype: torch.dtype, matmul_dtype: torch.dtype) -> None:
        directory = hub.get_model_directory(model)
        self.device = device
        self.network = hub.load_pretrained(AutoModel, model, dtype=dtype).to(device)
        self.tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        text_model = self.network.text_model
        pack_linears(text_model.encoder.layers, tanh_gelu=text_model.config.hidden_act == "gelu_pytorch_tanh")
        replace_layers(self.network.vision_model.encoder, matmul_dtype)
        self.image_size = self.network.vision_model.config.image_size
        self.normalization = ImageNormalization.from_model_directory(directory)

    def embed_texts(self, texts: list[str]) -> Tensor:
        input_ids = tokenize_texts(self.tokenizer, self.network.config, texts, self.padding)
        return self.network.get_text_features(input_ids.to(self.device)).pooler_output

    def embed_images(self, pixels: Tensor) -> Tensor:
        return self.network.get_image_features(pixels).pooler_output


@ENCODERS.register("siglip")
class SiglipEncoder(ClipEncoder):
    padding = "max_length"

    def __init__(self, model: str, device: torch.device, dtype: torch.dtype, matmul_dtype: torch.dtype) -> None:
        super().__init__(model, device, dtype, matmul_dtype)
        vision_model = self.network.vision_model
        head, width = vision_model.head, vision_model.config.hidden_size
        self.patch_encoder = PatchEncoder(
            vision_model.embeddings.patch_embedding,
            vision_model.embeddings.position_embedding.weight,
            [*vision_model.encoder.layers, vision_model.post_layernorm],
            (head.attention.in_proj_weight[2 * width :], head.attention.in_proj_bias[2 * width :]),
            head.attention.out_proj,
            nn.Sequential(head.layernorm, head.mlp),
        )
