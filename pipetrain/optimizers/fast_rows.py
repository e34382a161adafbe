"""A higher learning rate for some rows of a weight."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipetrain.planning.blocks import Shape
from pipetrain.runtime.optimizer import Optimizer, OptimizerState, OptimizerStep, WeightRole


@dataclass(frozen=True)
class WithFastRows:
    """Wraps another optimiser, and lengthens its step in the rows that `step.rows.fast` names."""

    inner: Optimizer
    weight_decay: float
    """The inner optimiser's. The rows decay no faster than the others."""

    def state_shapes(self, weight: Tensor, role: WeightRole) -> dict[str, Shape]:
        return dict(self.inner.state_shapes(weight, role))

    def step(
        self, weights: Sequence[Tensor], states: Sequence[OptimizerState], step: OptimizerStep
    ) -> None:
        if step.rows.fast is None:
            self.inner.step(weights, states, step)
            return
        (weight,), (rows, factor) = weights, step.rows.fast
        ids = torch.tensor(rows).to(weight.device, non_blocking=True)
        decayed = weight[ids] * (1 - step.lr * self.weight_decay)
        self.inner.step(weights, states, step)
        weight[ids] = decayed.lerp_(weight[ids], factor)
