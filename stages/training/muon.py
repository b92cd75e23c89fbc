"""The Muon optimizer: Nesterov momentum whose updates are approximately orthogonalized.

`torch.optim.Muon` always computes in bfloat16, which many CPUs only emulate.
"""

import math
from typing import Any

import torch
from torch import Tensor

MOMENTUM, NEWTON_SCHULZ_STEPS = 0.9, 5
# Jordan et al.'s polynomial, which moves singular values toward 1.
LINEAR_COEFFICIENT, CUBIC_COEFFICIENT, QUINTIC_COEFFICIENT = 3.4445, -4.7750, 2.0315
ADAMW_RMS = 0.2  # updates are scaled to the RMS of AdamW's, so that both optimizers share a learning rate


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: list[Tensor], learning_rate: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__([{"params": matrices}], {"lr": learning_rate})
        self.weight_decay, self.dtype = weight_decay, dtype

    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for matrix in group["params"]:
            if not (state := self.state[matrix]):
                state["momentum_buffer"] = torch.zeros_like(matrix.grad)
            nesterov_update = matrix.grad.lerp(state["momentum_buffer"].lerp_(matrix.grad, 1 - MOMENTUM), MOMENTUM)
            step_size = group["lr"] * (ADAMW_RMS * math.sqrt(max(matrix.shape)))
            matrix.mul_(1 - group["lr"] * self.weight_decay).sub_(
                orthogonalize_matrix(nesterov_update.to(self.dtype)), alpha=step_size
            )


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Run the Newton-Schulz iteration. A tall `matrix` is transposed first, which makes the Gram matrix smaller."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(
            gram.addmm(gram, gram, beta=CUBIC_COEFFICIENT, alpha=QUINTIC_COEFFICIENT), matrix, beta=LINEAR_COEFFICIENT
        )
    return matrix
