"""Fusion of batch norms into the preceding convolutions, for inference."""

import copy
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

FROZEN_NORM_EPSILON = 1e-5  # hard-coded in transformers' frozen batch norms, which have no `eps` attribute


def fuse_batch_norms[Network: nn.Module](network: Network, example_input: Tensor | None = None) -> Network:
    """Return a fused, channels-last copy of `network` with the same outputs, or `network` if it has no batch norm.

    For a third-party network, pass `example_input`: a norm is then fused only if it receives the convolution's output.
    """
    if not any(isinstance(module, nn.BatchNorm2d) for module in network.modules()):
        return network
    network = copy.deepcopy(network).eval().requires_grad_(False)
    predecessors = None if example_input is None else _trace_predecessors(network, example_input)
    fuse_batch_norms_in_place(network, nn.BatchNorm2d, predecessors)
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def fuse_batch_norms_in_place(
    network: nn.Module, norm_class: type[nn.Module], predecessors: dict[nn.Module, nn.Module | None] | None = None
) -> None:
    """Fuse each `norm_class` layer into the convolution that its parent module declares directly before it."""
    for parent in list(network.modules()):
        for (_, conv), (name, norm) in pairwise(list(parent.named_children())):
            is_conv_norm_pair = isinstance(conv, nn.Conv2d) and isinstance(norm, norm_class)
            if is_conv_norm_pair and (predecessors is None or predecessors.get(norm) is conv):
                _fuse_conv_norm(conv, norm)
                setattr(parent, name, getattr(norm, "act", nn.Identity()))  # timm's norms include their activation


def _fuse_conv_norm(conv: Any, norm: Any) -> None:
    epsilon = getattr(norm, "eps", FROZEN_NORM_EPSILON)
    conv.weight, conv.bias = fuse_conv_bn_weights(
        conv.weight, conv.bias, norm.running_mean.float(), norm.running_var.float(), epsilon, norm.weight, norm.bias
    )


def _trace_predecessors(network: nn.Module, example_input: Tensor) -> dict[nn.Module, nn.Module | None]:
    """Map each convolution and batch norm to the one whose output it receives, or to None."""
    producers, predecessors = dict[Tensor, nn.Module](), {}

    def record_predecessor(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        predecessors[layer], producers[output] = producers.get(inputs[0]), layer

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
                hooks.enter_context(layer.register_forward_hook(record_predecessor))
        network(example_input)
    return predecessors
