"""DINOv2's network, with the parameter names that checkpoints store.

transformers has the same one, but importing it takes longer than all the rest of a prediction.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...schemas.errors import LexidetError


def compute_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attend over (B, heads, N, d) inputs. In bf16 on a CPU, a loop over heads outruns the fused kernel."""
    if queries.device.type != "cpu" or queries.dtype != torch.bfloat16:
        return functional.scaled_dot_product_attention(queries, keys, values)
    inputs = (tensor.flatten(0, 1).contiguous() for tensor in (queries * queries.shape[-1] ** -0.5, keys, values))
    heads = [(query @ key.T).softmax(-1) @ value for query, key, value in zip(*inputs, strict=True)]
    return torch.stack(heads).view(queries.shape)


class Dinov2Layer(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        width, self.head_count = config["hidden_size"], config["num_attention_heads"]
        self.norm1 = nn.LayerNorm(width, config["layer_norm_eps"])
        self.attention = nn.ModuleDict(
            {f"{name}_proj": nn.Linear(width, width, config["qkv_bias"] or name == "o") for name in "qkvo"}
        )
        self.layer_scale1 = nn.ParameterDict({"lambda1": torch.empty(width)})
        self.norm2 = nn.LayerNorm(width, config["layer_norm_eps"])
        hidden = int(width * config["mlp_ratio"])
        shapes = {"fc1": (width, hidden), "fc2": (hidden, width)}
        if config["use_swiglu_ffn"]:
            hidden = 8 * math.ceil(hidden * 2 // 3 / 8)
            shapes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
        self.mlp = nn.ModuleDict({name: nn.Linear(*shape) for name, shape in shapes.items()})
        self.layer_scale2 = nn.ParameterDict({"lambda1": torch.empty(width)})

    def forward(self, tokens: Tensor) -> Tensor:
        normalized, mlp = self.norm1(tokens), self.mlp
        inputs = (self.attention[f"{name}_proj"](normalized) for name in "qkv")
        attended = compute_attention(*(tensor.unflatten(2, (self.head_count, -1)).transpose(1, 2) for tensor in inputs))
        tokens = tokens + self.attention["o_proj"](attended.transpose(1, 2).flatten(2)) * self.layer_scale1["lambda1"]
        normalized = self.norm2(tokens)
        if "fc1" in mlp:
            update = mlp["fc2"](functional.gelu(mlp["fc1"](normalized)))
        else:
            update = mlp["down_proj"](functional.silu(mlp["gate_proj"](normalized)) * mlp["up_proj"](normalized))
        return tokens + update * self.layer_scale2["lambda1"]


class Dinov2Embeddings(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        width, patch_size = config["hidden_size"], config["patch_size"]
        self.grid_size = config["image_size"] // patch_size
        self.cls_token = nn.Parameter(torch.empty(1, 1, width))
        if config.get("use_mask_token", True):  # unused, but stored
            self.mask_token = nn.Parameter(torch.empty(1, width))
        self.has_registers = "num_register_tokens" in config
        if self.has_registers:
            self.register_tokens = nn.Parameter(torch.empty(1, config["num_register_tokens"], width))
        self.position_embeddings = nn.Parameter(torch.empty(1, 1 + self.grid_size**2, width))
        self.patch_embeddings = nn.ModuleDict({"projection": nn.Conv2d(3, width, patch_size, patch_size)})

    def forward(self, pixels: Tensor) -> Tensor:
        patches, positions = self.patch_embeddings["projection"](pixels), self.position_embeddings
        grid = positions[:, 1:].unflatten(1, (self.grid_size, -1)).permute(0, 3, 1, 2)
        # Only the variant with registers was trained with antialiasing.
        grid = functional.interpolate(grid.float(), patches.shape[2:], mode="bicubic", antialias=self.has_registers)
        prefix = [self.cls_token + positions[:, :1], *([self.register_tokens] if self.has_registers else [])]
        tokens = (patches + grid.to(positions.dtype)).flatten(2).mT
        return torch.cat([*(token.expand(len(pixels), -1, -1) for token in prefix), tokens], dim=1)


class Dinov2Network(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        """`config` is that of transformers' model. The caller loads the weights."""
        super().__init__()
        if config["hidden_act"] != "gelu":
            raise LexidetError(f"a DINOv2 backbone must have hidden_act=gelu, not {config['hidden_act']}")
        self.config = config
        with torch.random.fork_rng(devices=[]):  # loading a model must not change the next random numbers
            self.embeddings = Dinov2Embeddings(config)
            layers = nn.ModuleList(Dinov2Layer(config) for _ in range(config["num_hidden_layers"]))
            self.encoder = nn.ModuleDict({"layer": layers})
            self.layernorm = nn.LayerNorm(config["hidden_size"], config["layer_norm_eps"])
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor, middle_depth: int) -> tuple[Tensor, Tensor]:
        """Return the (B, N, width) tokens after `middle_depth` layers, and the normalized ones after the last."""
        tokens = middle_tokens = self.embeddings(pixels)
        for depth, layer in enumerate(self.encoder["layer"].children(), 1):
            tokens = layer(tokens)
            middle_tokens = tokens if depth == middle_depth else middle_tokens
        return middle_tokens, self.layernorm(tokens)
