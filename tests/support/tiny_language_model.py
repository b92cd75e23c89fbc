"""A tiny random-weight language model with the tokenizer of the default `llmdet.model`."""

import torch
import transformers

from lexidet.schemas.settings import LlmdetSettings

VOCABULARY_SIZE = 49152


def save_tiny_language_model(save_tiny_model):
    """Return the model's directory. `save_tiny_model` is the fixture of that name."""
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY_SIZE, initializer_range=0.3, tie_word_embeddings=True, **shape
    )
    return save_tiny_model(transformers.LlamaForCausalLM(config), LlmdetSettings().model)
