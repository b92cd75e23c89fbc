"""Linear layers for CPU inference, with weights prepacked for oneDNN: in floating point, or in int8."""

import math
from functools import cache

import torch
from torch import Tensor, nn

MAX_ROTATION_SIZE = 32
# Without VNNI, two uint8 x int8 products are summed in 16 bits, which weights of 7 bits cannot overflow.
MAX_WEIGHT_LEVEL, MAX_INPUT_LEVEL = 63, 255


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, gelu: str | None = None) -> None:
        super().__init__()
        self.packed_weight, self.bias = torch.ops.mkldnn._reorder_linear_weight(weight), bias
        self.post_op = ("gelu", [], gelu) if gelu else ("none", [], "")

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.packed_weight.dtype)  # autocast does not cover this operator
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed_weight, self.bias, *self.post_op)


class QuantizedLinear(nn.Module):
    """An int8 layer with a scale for each output channel and for each token, so a result is independent of its batch.

    A transformer's activations have a few very large channels, which would leave the others few levels. So an
    orthogonal transform of inputs and weights first spreads each channel over its neighbors.
    """

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.rotation = build_hadamard_matrix(math.gcd(weight.shape[1], MAX_ROTATION_SIZE))
        weight = self._rotate_channels(weight)
        self.scales = weight.abs().amax(1).clamp(min=1e-12) / MAX_WEIGHT_LEVEL
        levels = (weight / self.scales[:, None]).round_()
        self.packed_weight = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), None)
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        self.offsets = torch.stack([levels.sum(1) * self.scales, bias])  # (2, outputs): times a token's minimum, and 1

    def forward(self, inputs: Tensor) -> Tensor:
        rows = self._rotate_channels(inputs.flatten(0, -2))
        minima = rows.amin(1, keepdim=True)
        steps = (rows.amax(1, keepdim=True) - minima).clamp_(min=1e-12) / MAX_INPUT_LEVEL
        # The conversion truncates, so 0.5 rounds. From float, int16 is vectorized and uint8 is not.
        levels = rows.sub_(minima - steps / 2).mul_(1 / steps).to(torch.int16).to(torch.uint8)
        outputs = torch.ops.onednn.qlinear_pointwise(
            levels,
            1.0,
            0,
            self.packed_weight,
            self.scales,
            self.zero_points,
            None,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        )
        outputs.mul_(steps).addmm_(torch.cat([minima, torch.ones_like(minima)], dim=1), self.offsets)
        return outputs.unflatten(0, inputs.shape[:-1])

    def _rotate_channels(self, rows: Tensor) -> Tensor:
        return (rows.reshape(-1, len(self.rotation)) @ self.rotation).view(rows.shape)


@cache
def build_hadamard_matrix(size: int) -> Tensor:
    """Return an orthogonal matrix whose entries have equal magnitudes. `size` is a power of 2."""
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, build_hadamard_matrix(size // 2))


def is_packable(weight: Tensor) -> bool:
    return weight.device.type == "cpu" and torch.backends.mkldnn.is_available()


def pack_linears(layers: nn.Module, tanh_gelu: bool) -> None:
    """Replace the linear layers in transformers' CLIP or SigLIP `layers` with packed ones, if oneDNN is usable."""
    if not is_packable(next(layers.parameters())):
        return
    for parent in list(layers.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                fuse_gelu = tanh_gelu and name == "fc1"
                setattr(parent, name, PackedLinear(child.weight, child.bias, "tanh" if fuse_gelu else None))
                if fuse_gelu:
                    parent.activation_fn = nn.Identity()
