"""A pretrained chat model conditioned on visual tokens. Only its LoRA adapter is trainable."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from ...schemas.settings import Precision
from .. import hub
from ..runtime.inference import select_compute_dtype, select_device

MAX_PACK_TOKENS = 1024  # attention is quadratic in a packed sequence's length, so a longer batch is split
VISUAL_PLACEHOLDER, ANSWER_PLACEHOLDER = "[[visual]]", "[[answer]]"

# By layer index: maps the (n, H) hidden states of the first visual token of a slice of samples to a residual.
LayerInjectors = dict[int, Callable[[Tensor, slice], Tensor]]


@dataclass(frozen=True)
class ChatPromptTemplate:
    """A sample consists of `prefix_ids`, the visual tokens, `suffix_ids`, the answer and `eos_token_id`."""

    prefix_ids: list[int]
    suffix_ids: list[int]
    eos_token_id: int
    max_answer_tokens: int


class LanguageModel:
    """Not an `nn.Module`, so that its frozen weights are excluded from checkpoints."""

    def __init__(self, model: str, precision: Precision, lora_rank: int | None) -> None:
        self.name, self.device = model, select_device()
        dtype = select_compute_dtype(precision, self.device)
        # The fused kernel's backward pass is slow on a CPU.
        attention_implementation = "eager" if self.device.type == "cpu" else "sdpa"
        self.network = hub.load_pretrained(
            AutoModelForCausalLM, model, dtype=dtype, attn_implementation=attention_implementation
        )
        with hub.wrap_load_errors(model):
            self.tokenizer: Any = AutoTokenizer.from_pretrained(hub.get_model_directory(model), trust_remote_code=False)
            if lora_rank:
                inject_adapter_in_model(LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank), self.network)
            self.layers = self.network.get_decoder().layers
        self.network.to(self.device).eval()
        self.adapter_parameters = {
            name: weight for name, weight in self.network.named_parameters() if weight.requires_grad
        }
        for parameter in self.adapter_parameters.values():
            parameter.data = parameter.data.float()
        self.embedding: nn.Embedding = self.network.get_input_embeddings()
        self.width = self.embedding.embedding_dim

    def build_prompt(
        self, instruction: str, max_answer_tokens: int, visual_as_answer_prefix: bool = False
    ) -> ChatPromptTemplate:
        """Tokenize the chat template with `instruction` as the system turn and the visual tokens as the user turn.

        With `visual_as_answer_prefix` the visual tokens start the answer instead, so samples share all of the prompt
        text.
        """
        turns = {"system": instruction, "user": VISUAL_PLACEHOLDER, "assistant": ANSWER_PLACEHOLDER}
        with hub.wrap_load_errors(f"the chat template of {self.name}"):
            messages = [{"role": role, "content": content} for role, content in turns.items()]
            text = self.tokenizer.apply_chat_template(messages, tokenize=False)
            prefix_ids, suffix_ids, ending_ids = (
                self.tokenizer.encode(segment, add_special_tokens=False)
                for segment in text.replace(ANSWER_PLACEHOLDER, VISUAL_PLACEHOLDER).split(VISUAL_PLACEHOLDER)
            )
            eos_token_id = ending_ids[0]
        if visual_as_answer_prefix:
            prefix_ids, suffix_ids = prefix_ids + suffix_ids, []
        return ChatPromptTemplate(prefix_ids, suffix_ids, eos_token_id, max_answer_tokens)

    def tokenize_answer(self, prompt: ChatPromptTemplate, answer: str) -> list[int]:
        """Return the ids of `answer` and EOS, which truncation drops. Special-token strings are encoded as text."""
        tokens = self.tokenizer.encode(answer, add_special_tokens=False, split_special_tokens=True)
        return [*tokens, prompt.eos_token_id][: prompt.max_answer_tokens]

    def embed_tokens(self, tokens: list[int]) -> Tensor:
        return self.embedding(torch.tensor(tokens, dtype=torch.long, device=self.device))

    def compute_token_losses(
        self, prompt: ChatPromptTemplate, visual_tokens: Tensor, answers: list[str], injectors: LayerInjectors
    ) -> list[Tensor]:
        """Return the per-token negative log-likelihood of each of `answers`, given (N, V, H) `visual_tokens`."""
        targets = [self.tokenize_answer(prompt, answer) for answer in answers]
        samples = [
            torch.cat(
                [
                    sample_visual_tokens.to(self.embedding.weight.dtype),
                    self.embed_tokens(prompt.suffix_ids + tokens[:-1]),
                ]
            )
            for sample_visual_tokens, tokens in zip(visual_tokens, targets, strict=True)
        ]
        return [
            losses
            for pack in split_into_packs(list(map(len, samples)))
            for losses in self._compute_packed_losses(prompt, samples[pack], targets[pack], injectors, pack)
        ]

    def _compute_packed_losses(
        self,
        prompt: ChatPromptTemplate,
        samples: list[Tensor],
        targets: list[list[int]],
        injectors: LayerInjectors,
        pack: slice,
    ) -> tuple[Tensor, ...]:
        """Run the prefix and `samples` as one unpadded sequence. Each sample attends only to the prefix and itself."""
        segments = [self.embed_tokens(prompt.prefix_ids), *samples]
        lengths = torch.tensor(list(map(len, segments)), device=self.device)
        segment_ids, ends = torch.repeat_interleave(lengths), lengths.cumsum(0)
        token_indices, starts = torch.arange(len(segment_ids), device=self.device), ends - lengths
        inputs, can_attend = torch.cat(segments), ((segment_ids[:, None] == segment_ids) | (segment_ids == 0)).tril()
        mask = inputs.new_full(can_attend.shape, -math.inf).masked_fill(can_attend, 0)
        positions = token_indices - starts[segment_ids] + len(prompt.prefix_ids) * (segment_ids > 0)
        target_lengths = list(map(len, targets))
        is_answer = token_indices >= (ends - lengths.new_tensor([0, *target_lengths]))[segment_ids]
        with self.register_injectors(injectors, (torch.zeros_like(starts[1:]), starts[1:]), pack):
            logits = self.network(
                inputs_embeds=inputs[None],
                attention_mask=mask[None, None],
                position_ids=positions[None],
                logits_to_keep=token_indices[is_answer],
                use_cache=False,
            ).logits[0]
        target_ids = lengths.new_tensor([token for tokens in targets for token in tokens])
        return functional.cross_entropy(logits.float(), target_ids, reduction="none").split(target_lengths)

    def generate_answers(
        self, prompt: ChatPromptTemplate, visual_tokens: Tensor, injectors: LayerInjectors
    ) -> list[str]:
        """Decode an answer greedily for each of the N samples in (N, V, H) `visual_tokens`."""
        prefix, suffix = (
            self.embed_tokens(tokens).expand(len(visual_tokens), -1, -1)
            for tokens in (prompt.prefix_ids, prompt.suffix_ids)
        )
        inputs = torch.cat([prefix, visual_tokens.to(prefix.dtype), suffix], dim=1)
        rows = torch.arange(len(visual_tokens), device=self.device)
        with self.register_injectors(injectors, (rows, torch.full_like(rows, len(prompt.prefix_ids))), slice(None)):
            tokens = self.network.generate(
                inputs_embeds=inputs,
                attention_mask=rows.new_ones(inputs.shape[:2]),
                max_new_tokens=prompt.max_answer_tokens,
                do_sample=False,
                eos_token_id=prompt.eos_token_id,
                pad_token_id=prompt.eos_token_id,
            )
        return [text.strip() for text in self.tokenizer.batch_decode(tokens, skip_special_tokens=True)]

    @contextmanager
    def register_injectors(
        self, injectors: LayerInjectors, positions: tuple[Tensor, Tensor], sample_slice: slice
    ) -> Iterator[None]:
        """In the next forward pass, add each injector's output to its layer's input at (row, column) `positions`."""

        def inject_features(layer_index: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            hooks[layer_index].remove()  # the later passes of a generation hold only new tokens
            hidden_states, *other_inputs = inputs
            residual = injectors[layer_index](hidden_states[positions], sample_slice).to(hidden_states.dtype)
            return hidden_states.index_put(positions, residual, accumulate=True), *other_inputs

        with ExitStack() as stack:
            hooks = {
                layer_index: stack.enter_context(
                    self.layers[layer_index].register_forward_pre_hook(partial(inject_features, layer_index))
                )
                for layer_index in injectors
            }
            yield


def split_into_packs(lengths: list[int]) -> Iterator[slice]:
    """Yield slices of `lengths` that sum to at most `MAX_PACK_TOKENS`. A longer sample gets a slice of its own."""
    start = token_count = 0
    for index, length in enumerate(lengths):
        if token_count and token_count + length > MAX_PACK_TOKENS:
            yield slice(start, index)
            start, token_count = index, 0
        token_count += length
    if lengths:
        yield slice(start, len(lengths))
