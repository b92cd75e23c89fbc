"""A detector's class names and text embeddings, and what is needed to embed other names in the same way."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...schemas.class_names import class_name_to_prompt, get_name_key, normalize_name
from ...schemas.settings import EmbedSettings
from ..encoders.region_encoder import (
    ENCODER_BATCH_SIZE,
    ImageTextEncoder,
    TextEmbeddingFunction,
    compute_phrase_embeddings,
    enrich_with_definitions,
)

METADATA_FIELDS = ("names", "encoder", "templates", "images", "image_counts", "definitions")
TEXT_LAYERS_PREFIX = "text_layers."


@dataclass
class Vocabulary:
    names: list[str]
    embeddings: Tensor  # (C, D)
    encoder: str
    templates: list[str]
    images: int | None = None  # the number of training images, if it is known
    image_counts: list[int] = field(default_factory=list)  # training images per name
    definitions: dict[str, str] = field(default_factory=dict)  # by `get_name_key`, with concept enrichment
    defined_name_embeddings: Tensor = field(default_factory=lambda: torch.zeros(0))  # (definitions, D)
    # The text encoder's last layers, if they were fine-tuned.
    text_layer_weights: dict[str, Tensor] = field(default_factory=dict)
    _embedding_cache: dict[str, Tensor] = field(init=False)
    _embed_texts: TextEmbeddingFunction | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        # Exact spellings take precedence: a stored vocabulary may have both "a-b" and "a b".
        self._embedding_cache = dict(zip(map(get_name_key, self.names), self.embeddings, strict=True))
        self._embedding_cache.update(zip(map(normalize_name, self.names), self.embeddings, strict=True))

    def to_checkpoint(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors = {
            "texts": self.embeddings.clone(),
            **{TEXT_LAYERS_PREFIX + name: tensor for name, tensor in self.text_layer_weights.items()},
        }
        tensors |= {"defined": self.defined_name_embeddings.half()} if self.definitions else {}
        return {key: getattr(self, key) for key in METADATA_FIELDS}, tensors

    @classmethod
    def from_checkpoint(cls, metadata: dict[str, Any], tensors: dict[str, Tensor]) -> Vocabulary:
        """Build a vocabulary, removing its entries from `tensors`."""
        text_layer_weights = {
            name.removeprefix(TEXT_LAYERS_PREFIX): tensors.pop(name)
            for name in list(tensors)
            if name.startswith(TEXT_LAYERS_PREFIX)
        }
        defined_name_embeddings = tensors.pop("defined", torch.zeros(0)).float()
        return cls(
            embeddings=tensors.pop("texts"),
            defined_name_embeddings=defined_name_embeddings,
            text_layer_weights=text_layer_weights,
            **metadata,
        )

    def embed_names(self, names: list[str]) -> Tensor:
        # Only uncached names need the text encoder.
        if uncached_names := [name for name in names if get_name_key(name) not in self._embedding_cache]:
            self._embed_texts = self._embed_texts or self._load_encoder()
            with torch.no_grad():
                embeddings = self.encode_names(uncached_names, self._embed_texts)
            self._embedding_cache.update(zip(map(get_name_key, uncached_names), embeddings, strict=True))
        return torch.stack(
            [
                self._embedding_cache.get(normalize_name(name), self._embedding_cache[get_name_key(name)])
                for name in names
            ]
        )

    def encode_names(self, names: list[str], embed_texts: TextEmbeddingFunction) -> Tensor:
        """Return (N, D) embeddings. With concept enrichment, an undefined name uses the nearest name's definition."""
        phrases = list(map(class_name_to_prompt, names))
        embeddings = compute_phrase_embeddings(embed_texts, phrases, self.templates)
        if not self.definitions:
            return embeddings
        definition_texts = list(self.definitions.values())
        nearest_indices = (embeddings.cpu() @ self.defined_name_embeddings.T).argmax(1).tolist()
        selected_definitions = [
            self.definitions.get(get_name_key(name)) or definition_texts[nearest_index]
            for name, nearest_index in zip(names, nearest_indices, strict=True)
        ]
        return enrich_with_definitions(embed_texts, embeddings, phrases, selected_definitions, self.templates)

    def _load_encoder(self) -> TextEmbeddingFunction:
        if not self.text_layer_weights:
            return ImageTextEncoder(EmbedSettings(model=self.encoder)).embed_texts
        from ..encoders.text_tower import TrainableTextEncoder  # it imports transformers, which is slow

        text_encoder = TrainableTextEncoder(
            self.encoder, len({name.partition(".")[0] for name in self.text_layer_weights})
        )
        text_encoder.trainable_layers.load_state_dict(self.text_layer_weights)
        return lambda texts: torch.cat(
            [
                text_encoder(texts[start : start + ENCODER_BATCH_SIZE])
                for start in range(0, len(texts), ENCODER_BATCH_SIZE)
            ]
        )
