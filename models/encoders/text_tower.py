"""The text tower of an image-text model, with trainable last layers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer

from ...schemas.errors import LexidetError
from .. import hub
from .transformers_encoders import tokenize_texts

MAX_CACHED_TEXTS = 4096  # about 0.2 MB each


class CachedFrozenLayers(nn.Module):
    """Replaces the frozen layers, and caches their output for each text."""

    def __init__(self, layers: nn.ModuleList) -> None:
        super().__init__()
        self.layers, self.texts, self.output_cache = layers, list[str](), dict[str, Tensor]()

    @torch.no_grad()
    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Tensor:
        if len(self.output_cache) > MAX_CACHED_TEXTS:
            self.output_cache.clear()
        for text, tokens in zip(self.texts, hidden_states.split(1), strict=True):
            if text not in self.output_cache:
                for layer in self.layers:  # padding is never masked, so every text has the same mask
                    tokens = layer(tokens, None if attention_mask is None else attention_mask[:1], **options)
                self.output_cache[text] = tokens
        return torch.cat([self.output_cache[text] for text in self.texts])


class TrainableTextEncoder(nn.Module):
    def __init__(self, model: str, trainable_layer_count: int) -> None:
        super().__init__()
        if hub.read_model_type(model) not in ("siglip", "clip"):
            raise LexidetError(f"cannot tune the text encoder of {model}: it must be a transformers CLIP or SigLIP")
        self.network = hub.load_pretrained(AutoModel, model)
        del self.network.vision_model
        self.tokenizer = AutoTokenizer.from_pretrained(hub.get_model_directory(model), trust_remote_code=False)
        encoder = self.network.text_model.encoder
        encoder.layers = nn.ModuleList(
            [CachedFrozenLayers(encoder.layers[:-trainable_layer_count]), *encoder.layers[-trainable_layer_count:]]
        )

    @property
    def trainable_layers(self) -> nn.ModuleList:
        return self.network.text_model.encoder.layers[1:]

    def forward(self, texts: list[str]) -> Tensor:
        """Return (N, D) unit-length embeddings."""
        self.network.text_model.encoder.layers[0].texts = texts
        input_ids = tokenize_texts(self.tokenizer, self.network.config, texts, "max_length").to(self.network.device)
        return normalize(self.network.get_text_features(input_ids).pooler_output.float(), dim=-1)
