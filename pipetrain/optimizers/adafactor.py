"""Adafactor (Shazeer and Stern, 2018), with fairseq's numbers.

A matrix keeps the means of its squared gradient along rows and along columns, in place of all the
squares. Those means, the clipping and the scale belong to one matrix, so the parts of a stacked
weight each have their own: every tensor here has the parts as its first dimension.

Parts of one shape are stepped as a batch, whose means and factors are each one stack. Small
gradients are copied into a stack too. Large ones stay where they are, and get five kernels each.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm

from pipetrain.optimizers.batches import Batch, batch_limit, make_batches
from pipetrain.optimizers.parts import group_state_shapes, split_into_groups
from pipetrain.planning.blocks import Shape
from pipetrain.runtime.optimizer import OptimizerState, OptimizerStep, WeightRole

# Up to so many elements, copying a gradient takes less time than giving it kernels of its own.
_SMALL_ON_CPU = 1 << 14
_SMALL_ON_GPU = 1 << 22


@dataclass(frozen=True)
class Adafactor:
    """Steps weights with Adafactor. Its fields are fairseq's flags of the same names."""

    eps: tuple[float, float] = (1e-30, 1e-3)
    """What is added to each square, and the least scale of a weight."""
    clip_threshold: float = 1.0
    decay_rate: float = -0.8
    beta1: float | None = None
    scale_parameter: bool = False
    weight_decay: float = 0.0
    relative_step: bool = False
    """The rate follows the count of the weight's steps, and not the schedule."""
    warmup_init: bool = False

    def state_shapes(self, weight: Tensor, role: WeightRole) -> dict[str, Shape]:
        return group_state_shapes(weight, role, self._state_shapes)

    def step(
        self, weights: Sequence[Tensor], states: Sequence[OptimizerState], step: OptimizerStep
    ) -> None:
        most = _SMALL_ON_CPU if weights[0].is_cpu else _SMALL_ON_GPU
        small, large = [], []
        for weight, state in zip(weights, states, strict=True):
            for group in split_into_groups(weight, state):
                if group.weight.numel() <= most:
                    small.append(group)
                else:
                    large.append(group)
        for batch in make_batches(small, batch_limit(weights)):
            self._step_batch(batch, step, stacked=True)
        # Only the means are stacked. Long ones stand alone, or threads add them in another order.
        for batch in make_batches(large, most, size_of=_count_means):
            self._step_batch(batch, step, stacked=False)

    def _state_shapes(self, shape: Shape) -> dict[str, Shape]:
        """Return the state of parts of [parts, rows, ...]. Only matrices are factored."""
        shapes: dict[str, Shape] = {"exp_avg_sq": shape}
        if len(shape) > 2:
            shapes = {"exp_avg_sq_row": shape[:-1], "exp_avg_sq_col": (*shape[:-2], shape[-1])}
        return shapes if self.beta1 is None else shapes | {"exp_avg": shape}

    def _step_batch(self, batch: Batch, step: OptimizerStep, stacked: bool) -> None:
        """Step a batch. Its gradients, or their stack, become the updates in place."""
        lr = relative_rate(step.number, self.warmup_init) if self.relative_step else step.lr
        rates = self._decay_weights(batch, lr, stacked)
        updates = [torch.cat(batch.gradients)] if stacked else batch.gradients
        row_factors, column_factors = self._factors(batch, updates, step)
        _multiply(updates, column_factors)
        # The rows' factors wait for the clipping and the rate, so that one pass applies all three.
        rms = _rms(_norms(updates, -1).mul_(row_factors), batch.part_shape)
        row_factors = row_factors * rates / rms.div_(self.clip_threshold).clamp_(min=1)
        if not stacked and self.beta1 is None:
            factors = batch.split(row_factors)
            for weight, update, factor in zip(batch.weights, updates, factors, strict=True):
                weight.addcmul_(update, factor, value=-1)
            return
        _multiply(updates, row_factors)
        if stacked:
            updates = batch.split(updates[0])
        if self.beta1 is not None:
            momenta = batch.state("exp_avg")
            torch._foreach_lerp_(momenta, updates, 1 - self.beta1)
            updates = momenta
        torch._foreach_sub_(batch.weights, updates)

    def _decay_weights(self, batch: Batch, lr: float, stacked: bool) -> Tensor | float:
        """Apply the weight decay, and return the parts' rates, which may follow their scales."""
        if not self.scale_parameter:
            if self.weight_decay:
                torch._foreach_mul_(batch.weights, 1 - self.weight_decay * lr)
            return lr
        weights = [torch.cat(batch.weights)] if stacked else batch.weights
        rates = _rms(_norms(weights, -1), batch.part_shape).clamp_(min=self.eps[1]).mul_(lr)
        if self.weight_decay:
            _multiply(weights, 1 - self.weight_decay * rates)
            if stacked:
                torch._foreach_copy_(batch.weights, batch.split(weights[0]))
        return rates

    def _factors(
        self, batch: Batch, gradients: list[Tensor], step: OptimizerStep
    ) -> tuple[Tensor | float, Tensor]:
        """Update the running mean squares, and return the factors of the rows and of the columns.

        Together, these divide a gradient by the step's divisor and by its root mean square. A
        vector counts as one row.
        """

        def running_mean(name: str, norms: Tensor, length: int) -> Tensor:
            """Add the mean squares of lines of this length to a state, and return its stack."""
            squares = norms.div_(step.divisor * math.sqrt(length)).square_().add_(self.eps[0])
            means = batch.state(name)
            torch._foreach_lerp_(means, batch.split(squares), step.number**self.decay_rate)
            return torch.cat(means)

        if len(batch.part_shape) == 1:
            squares = running_mean("exp_avg_sq", torch.cat(gradients), 1)
            return 1.0, squares.rsqrt_().div_(step.divisor)
        height, width = batch.part_shape[-2:]
        rows = running_mean("exp_avg_sq_row", _norms(gradients, -1).squeeze(-1), width)
        columns = running_mean("exp_avg_sq_col", _norms(gradients, -2).squeeze(-2), height)
        rows.div_(rows.mean(-1, keepdim=True)).rsqrt_()
        columns.rsqrt_().div_(step.divisor)
        return rows.unsqueeze(-1), columns.unsqueeze(-2)


def relative_rate(number: int, warmup_init: bool) -> float:
    """Return the learning rate of a weight's step of this number, under --relative-step."""
    return min(1e-6 * number if warmup_init else 1e-2, 1 / math.sqrt(number))


def _count_means(weight: Tensor) -> int:
    """Return the length of the longer of a group's two stacks of means."""
    return weight.numel() // min(weight.shape[-2:])


def _norms(tensors: list[Tensor], dim: int) -> Tensor:
    """Return one stack of the tensors' norms along a dimension, which is kept."""
    norms = [vector_norm(tensor, dim=dim, keepdim=True) for tensor in tensors]
    return torch.cat(norms) if len(norms) > 1 else norms[0]


def _multiply(tensors: list[Tensor], factors: Tensor) -> None:
    """Multiply each tensor in place by its share of a stack of factors."""
    shares = factors.split([tensor.shape[0] for tensor in tensors])
    for tensor, share in zip(tensors, shares, strict=True):
        tensor.mul_(share)


def _rms(row_norms: Tensor, part_shape: torch.Size) -> Tensor:
    """Return each part's root mean square. Rows go first: one long float32 sum loses digits."""
    norms = vector_norm(row_norms, dim=tuple(range(1, row_norms.dim())), keepdim=True)
    return norms.div_(math.sqrt(part_shape.numel()))
