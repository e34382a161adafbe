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

    def slots(self, weight: Tensor, role: Role) -> dict[str, Shape]:
        return {**self.inner.slots(weight, role), AVERAGE: tuple(weight.shape)}

    def step(self, weights: Sequence[Tensor], slots: Sequence[Slots], step: OptimizerStep) -> None:
        inner = [{name: slot for name, slot in own.items() if name != AVERAGE} for own in slots]
        self.inner.step(weights, inner, step)
        if step.update % self.interval == 0:
            share = 1 - self.decay if step.update >= self.start else 1.0
            torch._foreach_lerp_([own[AVERAGE] for own in slots], list(weights), share)
