"""Adafactor (Shazeer and Stern, 2018), with fairseq's numbers.

A matrix keeps the means of its squared gradient along rows and along columns, in place of all the
squares. Those means, the clipping and the scale belong to one matrix, so the parts of a stacked
weight each have their own: every tensor here has the parts as its first dimension.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.linalg import vector_norm

from pipetrain.optimizers.parts import PartGroup, group_state_shapes, split_into_groups
from pipetrain.planning.blocks import Shape
from pipetrain.runtime.optimizer import OptimizerState, OptimizerStep, WeightRole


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
        for weight, state in zip(weights, states, strict=True):
            for group in split_into_groups(weight, state):
                self._step_group(group, step)

    def _state_shapes(self, shape: Shape) -> dict[str, Shape]:
        """Return the state of parts of [parts, rows, ...]. Only matrices are factored."""
        shapes: dict[str, Shape] = {"exp_avg_sq": shape}
        if len(shape) > 2:
            shapes = {"exp_avg_sq_row": shape[:-1], "exp_avg_sq_col": (*shape[:-2], shape[-1])}
        return shapes if self.beta1 is None else shapes | {"exp_avg": shape}

    def _step_group(self, group: PartGroup, step: OptimizerStep) -> None:
        weight, state = group.weight, group.state
        lr = relative_rate(step.number, self.warmup_init) if self.relative_step else step.lr
        # The gradient becomes the update in place, so nothing of a matrix's size is allocated.
        update = group.gradient.div_(step.divisor)
        self._normalise(update, state, share=step.number**self.decay_rate)
        scale = _rms(weight).clamp_(min=self.eps[1]) if self.scale_parameter else 1.0
        rate = lr * scale
        update.mul_(rate / _rms(update).div_(self.clip_threshold).clamp_(min=1))
        if self.beta1 is not None:
            update = state["exp_avg"].lerp_(update, 1 - self.beta1)
        if self.weight_decay:
            weight.mul_(1 - self.weight_decay * rate)
        weight.sub_(update)

    def _normalise(self, gradient: Tensor, state: OptimizerState, share: float) -> None:
        """Add the gradient to its running mean square with this share, and divide by the root."""

        def running_mean(name: str, squares: Tensor) -> Tensor:
            return state[name].lerp_(squares.add_(self.eps[0]), share)

        if "exp_avg_sq" in state:
            gradient.mul_(running_mean("exp_avg_sq", gradient.square()).rsqrt())
            return
        rows = running_mean("exp_avg_sq_row", _mean_square(gradient, -1))
        columns = running_mean("exp_avg_sq_col", _mean_square(gradient, -2))
        gradient.mul_((rows / rows.mean(-1, keepdim=True)).rsqrt_().unsqueeze(-1))
        gradient.mul_(columns.rsqrt().unsqueeze(-2))


def relative_rate(number: int, warmup_init: bool) -> float:
    """Return the learning rate of a weight's step of this number, under --relative-step."""
    return min(1e-6 * number if warmup_init else 1e-2, 1 / math.sqrt(number))


def _mean_square(tensor: Tensor, dim: int) -> Tensor:
    return vector_norm(tensor, dim=dim).square_().div_(tensor.shape[dim])


def _rms(tensor: Tensor) -> Tensor:
    """Return each part's root mean square. Rows go first: one long float32 sum loses digits."""
    rows = vector_norm(tensor, dim=-1, keepdim=True)
    norms = vector_norm(rows, dim=tuple(range(1, tensor.dim())), keepdim=True)
    return norms.div_(math.sqrt(math.prod(tensor.shape[1:])))
