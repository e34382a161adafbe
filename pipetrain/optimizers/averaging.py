"""A moving average of the weights, as fairseq's --store-ema keeps it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipetrain.planning.blocks import Shape
from pipetrain.runtime.optimizer import (
    AVERAGE,
    Optimizer,
    OptimizerState,
    OptimizerStep,
    WeightRole,
)


@dataclass(frozen=True)
class Averaging:
    """Wraps another optimiser, and keeps an exponential moving average of each weight."""

    inner: Optimizer
    decay: float
    start: int = 0
    """Before this update, the average is a copy of the weights."""
    interval: int = 1
    """The average is updated once in so many updates."""
    warms_up: bool = False
    """The decay starts low, so that an early average covers about the last tenth of the updates."""

    def state_shapes(self, weight: Tensor, role: WeightRole) -> dict[str, Shape]:
        return {**self.inner.state_shapes(weight, role), AVERAGE: tuple(weight.shape)}

    def step(
        self, weights: Sequence[Tensor], states: Sequence[OptimizerState], step: OptimizerStep
    ) -> None:
        inner_states = [{k: v for k, v in state.items() if k != AVERAGE} for state in states]
        self.inner.step(weights, inner_states, step)
        if step.update % self.interval == 0:
            share = 1 - self._decay_at(step.update)
            torch._foreach_lerp_([state[AVERAGE] for state in states], list(weights), share)

    def _decay_at(self, update: int) -> float:
        """Return the share of the old average that this update keeps."""
        if update < self.start:
            return 0.0
        if not self.warms_up:
            return self.decay
        count = (update - self.start) // self.interval
        return min(self.decay, (1 + count) / (10 + count))
