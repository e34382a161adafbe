"""Muon (Jordan et al., 2024): a matrix moves by its momentum with every singular value near 1.

The steps are those of `torch.optim.Muon` with `match_rms_adamw`, which lets one rate serve Adam
too. That class takes one matrix at a time and always computes in bfloat16, which most CPUs emulate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipetrain.optimizers.adam import Adam
from pipetrain.optimizers.batches import Batch, batch_limit, make_batches
from pipetrain.optimizers.parts import PartGroup, group_state_shapes, split_into_groups
from pipetrain.planning.blocks import Shape
from pipetrain.runtime.optimizer import OptimizerState, OptimizerStep, WeightRole

_MOMENTUM = "momentum"
_POLYNOMIAL = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5
_ADAM_RMS = 0.2  # The usual root mean square of Adam's step, over its rate.
_ALIGNMENT = 8  # A GPU's fast 16-bit products need rows of a multiple of so many elements.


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
        groups: list[PartGroup] = []
        adam_weights, adam_states = [], []
        for weight, state in zip(weights, states, strict=True):
            if _MOMENTUM in state:
                groups += split_into_groups(weight, state)
            else:
                adam_weights.append(weight)
                adam_states.append(state)
        for batch in make_batches(groups, batch_limit(weights)):
            self._step_batch(batch, step)
        if adam_weights:
            self.adam.step(adam_weights, adam_states, step)

    def _step_batch(self, batch: Batch, step: OptimizerStep) -> None:
        """Step matrices of one shape, which are orthogonalised together."""
        # Each stack replaces the one before, so that no more than two are held.
        updates = self._nesterov(batch, step.divisor)
        updates = _normalise(updates)
        for _ in range(_ITERATIONS):
            updates = _newton_schulz(updates)
        rows, columns = batch.part_shape
        updates = updates[:, :rows, :columns].to(batch.weights[0].dtype)
        if self.adam.weight_decay:
            torch._foreach_mul_(batch.weights, 1 - step.lr * self.adam.weight_decay)
        rate = step.lr * _ADAM_RMS * math.sqrt(max(rows, columns))
        torch._foreach_sub_(batch.weights, batch.split(updates), alpha=rate)

    def _nesterov(self, batch: Batch, divisor: float) -> Tensor:
        """Update the momenta, and return a stack of what they would be after one more such step."""
        stack = torch.cat(batch.gradients).div_(divisor)
        gradients, momenta = batch.split(stack), batch.state(_MOMENTUM)
        torch._foreach_lerp_(momenta, gradients, 1 - self.momentum)
        torch._foreach_lerp_(gradients, momenta, self.momentum)
        return stack


def _normalise(matrices: Tensor) -> Tensor:
    """Scale each matrix to a norm of 1, in place or into an aligned stack in bfloat16.

    The rows and columns of zeros that align it stay zeros, and change no other number.
    """
    norms = torch.linalg.matrix_norm(matrices, keepdim=True).clamp_(min=1e-7)
    if not _multiplies_in_bfloat16(matrices):
        return matrices.div_(norms)
    count, rows, columns = matrices.shape
    shape = count, rows + -rows % _ALIGNMENT, columns + -columns % _ALIGNMENT
    allocate = matrices.new_empty if shape == matrices.shape else matrices.new_zeros
    aligned = allocate(shape, dtype=torch.bfloat16)
    torch.div(matrices, norms, out=aligned[:, :rows, :columns])
    return aligned


def _multiplies_in_bfloat16(x: Tensor) -> bool:
    return x.is_cuda and x.dtype == torch.float32 and torch.cuda.is_bf16_supported(False)


def _newton_schulz(x: Tensor) -> Tensor:
    """Bring the singular values of each matrix in a stack nearer to 1, by one iteration."""
    a, b, c = _POLYNOMIAL
    is_tall = x.shape[1] > x.shape[2]
    factor = x.mT @ x if is_tall else x @ x.mT  # The smaller of the two Gram matrices.
    factor = torch.baddbmm(factor, factor, factor, beta=b, alpha=c)
    return torch.baddbmm(x, x, factor, beta=a) if is_tall else torch.baddbmm(x, factor, x, beta=a)
