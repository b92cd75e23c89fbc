"""Muon for a head's weight matrices and AdamW for all other parameters, with their schedule and checkpoint."""

import logging
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, distributed, nn

from ...models.checkpoint_migrations import upgrade_training_state
from ...schemas.errors import LexidetError
from ...schemas.io.atomic import atomic_write
from ...schemas.io.format_version import FORMAT_VERSION, require_format_version
from .checkpoint import SECONDS_KEY
from .muon import Muon

WARMUP_FRACTION = 0.05  # of the steps
WEIGHT_DECAY = 0.05
MAX_GRADIENT_NORM = 5.0
MAX_CONSECUTIVE_SKIPPED_STEPS = 10
MAX_SKIPPED_FRACTION = 0.5  # of all the steps of a training


def compute_learning_rate_factor(progress: float) -> float:
    """Return the learning rate multiplier at `progress` in [0, 1]: a linear warm-up, then a cosine decay to 0."""
    return min(progress / WARMUP_FRACTION, 1) * (1 + math.cos(math.pi * progress)) / 2


def all_reduce_mean(values: Tensor) -> Tensor:
    if distributed.is_initialized():
        distributed.all_reduce(values)
        values /= distributed.get_world_size()
    return values


def _is_muon_matrix(view: Tensor) -> bool:
    return view.ndim == 2 and min(view.shape) > 4


class ParameterGroup(NamedTuple):
    """A module that AdamW trains in addition to the head. Its frozen parameters are omitted from the checkpoint."""

    name: str  # the prefix of its keys in the checkpoint
    module: nn.Module
    learning_rate: float


class MuonAdamW:
    def __init__(
        self, head: nn.Module, learning_rate: float, parameter_groups: list[ParameterGroup], dtype: torch.dtype
    ) -> None:
        """Create the optimizers. If `dtype`, that of the forward pass, is float16, scale the loss against underflow."""
        self.network = nn.ModuleDict({"head": head, **{group.name: group.module for group in parameter_groups}})
        self.parameters = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        # Muon requires matrices, so the optimizers get flattened views that share each parameter's memory.
        self.parameter_views = [
            parameter.detach().flatten(1) if parameter.ndim > 2 else parameter.detach() for parameter in self.parameters
        ]
        view_by_parameter = dict(zip(self.parameters, self.parameter_views, strict=True))

        def list_trainable_views(module: nn.Module) -> list[Tensor]:
            return [view_by_parameter[parameter] for parameter in module.parameters() if parameter.requires_grad]

        head_views = list_trainable_views(head)
        matrices = [view for view in head_views if _is_muon_matrix(view)]
        groups = [{"params": [view for view in head_views if not _is_muon_matrix(view)], "lr": learning_rate}]
        groups += [
            {"params": list_trainable_views(group.module), "lr": group.learning_rate} for group in parameter_groups
        ]
        device = self.parameter_views[0].device
        self.optimizers = [
            Muon(matrices, learning_rate, WEIGHT_DECAY, torch.bfloat16 if dtype == torch.bfloat16 else torch.float32),
            torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True),
        ]
        self.base_learning_rates = [group["lr"] for group in self._list_optimizer_groups()]
        self.scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
        self.has_stepped = False  # in this process: the loss scale is not in the checkpoint
        self.skipped_steps: list[int] = []
        self.start_time = time.monotonic()  # `load_checkpoint` subtracts the duration of earlier attempts

    def _list_optimizer_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def compute_gradient(self, loss: Tensor) -> Tensor:
        """Return the gradient of the scaled `loss` for all trainable parameters, as one flat vector."""
        gradients = torch.autograd.grad(self.scaler.scale(loss), self.parameters, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    def step(self, local_gradient: Tensor, progress: float) -> bool:
        """Update the parameters and return True, or return False if the gradient's norm is not finite."""
        flat_gradient = all_reduce_mean(local_gradient)
        for view, gradient in zip(
            self.parameter_views, flat_gradient.split([view.numel() for view in self.parameter_views]), strict=True
        ):
            view.grad = gradient.view_as(view)
        for group, base_learning_rate in zip(self._list_optimizer_groups(), self.base_learning_rates, strict=True):
            group["lr"] = base_learning_rate * compute_learning_rate_factor(progress)
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        self.scaler.update()
        if not (norm := flat_gradient.norm()).isfinite():
            return False
        flat_gradient *= (MAX_GRADIENT_NORM / norm).clamp(max=1)
        for optimizer in self.optimizers:
            optimizer.step()  # `GradScaler.step` would reject an optimizer that has no parameters
        self.has_stepped = True
        return True

    @property
    def is_searching_scale(self) -> bool:
        """Whether float16's initial loss scale may still be what makes the gradient overflow."""
        return self.scaler.is_enabled() and not self.has_stepped and self.scaler.get_scale() >= 1

    def record_skipped_step(self, step: int, step_count: int) -> None:
        """Count and log a step that `step()` did not apply. Raises `LexidetError` if there are too many."""
        self.skipped_steps.append(step)
        skipped_count = len(self.skipped_steps)
        summary = f"the gradient is not finite at step {step} ({skipped_count} of {step_count} steps skipped)"
        logging.warning("Skipping an optimizer step: %s", summary)
        consecutive_steps = list(range(step + 1 - MAX_CONSECUTIVE_SKIPPED_STEPS, step + 1))
        if (
            self.skipped_steps[-MAX_CONSECUTIVE_SKIPPED_STEPS:] == consecutive_steps
            or skipped_count > MAX_SKIPPED_FRACTION * step_count
        ):
            raise LexidetError(f"{summary}; lower the stage's learning_rate, or set its precision to fp32")

    def _get_trainable_state(self) -> dict[str, Tensor]:
        named_parameters = self.network.named_parameters(remove_duplicate=False)
        frozen_names = {name for name, parameter in named_parameters if not parameter.requires_grad}
        return {name: tensor for name, tensor in self.network.state_dict().items() if name not in frozen_names}

    def save_checkpoint(self, path: Path, step: int) -> None:
        tensors = {f"network/{name}": tensor for name, tensor in self._get_trainable_state().items()}
        for optimizer_index, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"{optimizer_index}/{index}/{name}": tensor for name, tensor in state.items()}
        tensors |= {"step": torch.tensor(step), "format": torch.tensor(FORMAT_VERSION)}
        tensors["skipped_steps"] = torch.tensor(self.skipped_steps, dtype=torch.long)
        tensors[SECONDS_KEY] = torch.tensor(time.monotonic() - self.start_time, dtype=torch.float64)
        with atomic_write(path) as temporary_path:
            save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, temporary_path)

    def load_checkpoint(self, path: Path) -> int:
        """Load a checkpoint, if there is one, and return the index of the next step."""
        if not path.exists():
            return 0
        tensors = load_file(path)
        require_format_version(version := tensors["format"].item(), path)
        tensors = upgrade_training_state(tensors) if version == 1 else tensors
        self.network.load_state_dict(
            {name: tensors[f"network/{name}"] for name in self._get_trainable_state()}, strict=False
        )
        for optimizer_index, optimizer in enumerate(self.optimizers):
            state: dict[int, dict[str, Tensor]] = {}
            for name, tensor in tensors.items():
                if name.startswith(f"{optimizer_index}/"):
                    _, index, key = name.split("/")
                    state.setdefault(int(index), {})[key] = tensor
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        self.skipped_steps = tensors["skipped_steps"].tolist()
        self.start_time -= float(tensors[SECONDS_KEY])
        return int(tensors["step"])
