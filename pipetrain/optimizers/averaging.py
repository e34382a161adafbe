"""A moving average of the weights, as fairseq's --store-ema keeps it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipetrain.planning.blocks import Shape
from pipetrain.runtime.optimizer import AVERAGE, Optimizer, OptimizerStep, Role, Slots


@dataclass(frozen=True)
class Averaging:
    inner: Optimizer
    decay: float
    start: int = 0
    """Before this update, the average is a copy of the weights."""
    interval: int = 1
    warms_up: bool = False
    """Early on, the average then covers about the last tenth of the updates."""

    def slots(self, weight: Tensor, role: Role) -> dict[str, Shape]:
        return {**self.inner.slots(weight, role), AVERAGE: tuple(weight.shape)}

    def step(self, weights: Sequence[Tensor], slots: Sequence[Slots], step: OptimizerStep) -> None:
        inner = [{name: slot for name, slot in own.items() if name != AVERAGE} for own in slots]
        self.inner.step(weights, inner, step)
        if step.update % self.interval == 0:
            share = 1 - self._decay_at(step.update)
            torch._foreach_lerp_([own[AVERAGE] for own in slots], list(weights), share)

    def _decay_at(self, update: int) -> float:
        if update < self.start:
            return 0.0
        if not self.warms_up:
            return self.decay
        count = (update - self.start) // self.interval
        return min(self.decay, (1 + count) / (10 + count))
