"""The layers of a CLIP, SigLIP or OWL image tower, rebuilt for inference."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .packed_linear import PackedLinear, QuantizedLinear, is_packable

QUICK_GELU_SCALE = 1.702  # quick_gelu(x) = silu(1.702 x) / 1.702


class EncoderBlock(nn.Module):
    """Computes what transformers' `layer` does, with one projection for queries, keys and values.

    `dtype` is that of the matrix products, and may be int8 on a CPU. Norms and residuals keep the input's type.
    """

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.head_count: int = attention.num_heads
        self.attention_norm, self.mlp_norm = layer.layer_norm1, layer.layer_norm2
        self.dtype = torch.float32 if dtype == torch.int8 else dtype
        is_quick_gelu = mlp.config.hidden_act == "quick_gelu"
        scale = QUICK_GELU_SCALE if is_quick_gelu else 1
        self.activation = partial(functional.silu, inplace=True) if is_quick_gelu else mlp.activation_fn
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        weight, bias = (torch.cat([getattr(linear, key) for linear in projections]) for key in ("weight", "bias"))
        create = partial(_create_linear, dtype=dtype)
        self.input_projection = create(weight, bias)
        self.output_projection = create(attention.out_proj.weight, attention.out_proj.bias)
        self.expansion = create(mlp.fc1.weight * scale, mlp.fc1.bias * scale)
        self.contraction = create(mlp.fc2.weight / scale, mlp.fc2.bias)

    def forward(self, tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        """Map (B, N, width) `tokens` to the same shape. The other arguments are those that transformers passes."""
        projected = self.input_projection(self.attention_norm(tokens).to(self.dtype))
        queries, keys, values = projected.unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values)
        tokens = tokens + self.output_projection(attended.transpose(1, 2).flatten(2))
        return tokens + self.contraction(self.activation(self.expansion(self.mlp_norm(tokens).to(self.dtype))))


def replace_layers(encoder: Any, dtype: torch.dtype) -> None:
    """Replace each of the `layers` of transformers' `encoder` with an `EncoderBlock`."""
    for index, layer in enumerate(encoder.layers):
        encoder.layers[index] = EncoderBlock(layer, dtype)


def _create_linear(weight: Tensor, bias: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    if dtype == torch.int8:
        return QuantizedLinear(weight, bias)
    weight, bias = weight.to(dtype), bias.to(dtype)
    if dtype != torch.float32 and is_packable(weight):  # in fp32, MKL is as fast
        return PackedLinear(weight, bias)
    linear = nn.Linear(weight.shape[1], len(weight), device="meta")
    linear.weight, linear.bias = (nn.Parameter(value, requires_grad=False) for value in (weight, bias))
    return linear
