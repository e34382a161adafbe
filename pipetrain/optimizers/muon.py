"""Muon (Jordan et al., 2024): a matrix moves by its momentum with every singular value near 1.

These are the steps of `torch.optim.Muon` with `match_rms_adamw`, which lets one rate serve Adam
too. That class takes one matrix at a time and always computes in bfloat16, which most CPUs emulate.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipetrain.optimizers.adam import Adam
from pipetrain.planning.blocks import Shape
from pipetrain.runtime.optimizer import OptimizerStep, Role, Slots

_MOMENTUM = "momentum"
_POLYNOMIAL = 3.4445, -4.7750, 2.0315
_ROUNDS = 5
_ADAMS_SIZE = 0.2  # The usual root mean square of Adam's step, over its rate.
_AT_ONCE = 1 << 21  # Weights. Small matrices are faster together; large ones would take memory.


@dataclass(frozen=True)
class Muon:
    rest: Adam
    """For all but the layers' matrices. Its weight decay holds for those too."""
    momentum: float = 0.95

    def slots(self, weight: Tensor, role: Role) -> dict[str, Shape]:
        if not role.is_matrix:
            return self.rest.slots(weight, role)
        return {_MOMENTUM: (role.parts, len(weight) // role.parts, weight.shape[1])}

    def step(self, weights: Sequence[Tensor], slots: Sequence[Slots], step: OptimizerStep) -> None:
        by_shape = defaultdict(list)
        others = [n for n, own in enumerate(slots) if _MOMENTUM not in own]
        for weight, own in zip(weights, slots, strict=True):
            if _MOMENTUM in own:
                by_shape[own[_MOMENTUM].shape[1:]].append((weight, own[_MOMENTUM]))
        for shape, alike in by_shape.items():
            count = max(1, _AT_ONCE // shape.numel())
            for first in range(0, len(alike), count):
                self._step_alike(alike[first : first + count], step)
        if others:
            self.rest.step([weights[n] for n in others], [slots[n] for n in others], step)

    def _step_alike(self, alike: Sequence[tuple[Tensor, Tensor]], step: OptimizerStep) -> None:
        ahead = []  # Nesterov's momentum.
        for weight, momentum in alike:
            assert weight.grad is not None
            gradient = weight.grad.div_(step.divisor).reshape(momentum.shape)
            ahead.append(gradient.lerp_(momentum.lerp_(gradient, 1 - self.momentum), self.momentum))
        updates = _orthogonalised(torch.cat(ahead))
        rate = step.lr * _ADAMS_SIZE * math.sqrt(max(updates.shape[1:]))
        for (weight, _), update in zip(alike, updates.split([*map(len, ahead)]), strict=True):
            weight.mul_(1 - step.lr * self.rest.weight_decay)
            weight.sub_(update.flatten(0, 1), alpha=rate)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """By Newton and Schulz's iteration, for each matrix of a batch."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalised(matrices.mT).mT
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_(min=1e-7)
    if x.is_cuda and x.dtype == torch.float32 and torch.cuda.is_bf16_supported(False):
        x = x.bfloat16()
    a, b, c = _POLYNOMIAL
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
