"""Muon (Jordan et al., 2024): a matrix moves by its momentum with every singular value near 1.

The steps are those of `torch.optim.Muon` with `match_rms_adamw`, which lets one rate serve Adam
too. That class takes one matrix at a time and always computes in bfloat16, which most CPUs emulate.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipetrain.optimizers.adam import Adam
from pipetrain.optimizers.parts import PartGroup, group_state_shapes, split_into_groups
from pipetrain.planning.blocks import Shape
from pipetrain.runtime.optimizer import OptimizerState, OptimizerStep, WeightRole

_MOMENTUM = "momentum"
_POLYNOMIAL = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5
_ADAM_RMS = 0.2  # The usual root mean square of Adam's step, over its rate.
_BATCH_ELEMENTS = 1 << 21  # Small matrices are faster together; large ones would take memory.


@dataclass(frozen=True)
class Muon:
    """Steps the layers' matrices with Muon, and all other weights with Adam."""

    adam: Adam
    """Steps all but the layers' matrices. Its weight decay holds for those too."""
    momentum: float = 0.95

    def state_shapes(self, weight: Tensor, role: WeightRole) -> dict[str, Shape]:
        if not role.is_matrix:
            return self.adam.state_shapes(weight, role)
        return group_state_shapes(weight, role, lambda shape: {_MOMENTUM: shape})

    def step(
        self, weights: Sequence[Tensor], states: Sequence[OptimizerState], step: OptimizerStep
    ) -> None:
        by_shape, adam_weights, adam_states = defaultdict(list), [], []
        for weight, state in zip(weights, states, strict=True):
            if _MOMENTUM in state:
                for group in split_into_groups(weight, state):
                    by_shape[group.weight.shape[1:]].append(group)
            else:
                adam_weights.append(weight)
                adam_states.append(state)
        for shape, groups in by_shape.items():
            count = max(1, _BATCH_ELEMENTS // shape.numel())
            for first in range(0, len(groups), count):
                self._step_batch(groups[first : first + count], step)
        if adam_weights:
            self.adam.step(adam_weights, adam_states, step)

    def _step_batch(self, groups: Sequence[PartGroup], step: OptimizerStep) -> None:
        """Step matrices of one shape, which are orthogonalised together."""
        nesterov = []
        for group in groups:
            gradient = group.gradient.div_(step.divisor)
            momentum = group.state[_MOMENTUM].lerp_(gradient, 1 - self.momentum)
            nesterov.append(gradient.lerp_(momentum, self.momentum))
        updates = _orthogonalise(torch.cat(nesterov))
        rate = step.lr * _ADAM_RMS * math.sqrt(max(updates.shape[1:]))
        for group, update in zip(groups, updates.split([*map(len, nesterov)]), strict=True):
            group.weight.mul_(1 - step.lr * self.adam.weight_decay).sub_(update, alpha=rate)


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix in a batch near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_(min=1e-7)
    if x.is_cuda and x.dtype == torch.float32 and torch.cuda.is_bf16_supported(False):
        x = x.bfloat16()
    a, b, c = _POLYNOMIAL
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
