"""Rows of a weight that share some of their columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipetrain.planning.blocks import Shape
from pipetrain.runtime.optimizer import Optimizer, OptimizerState, OptimizerStep, WeightRole


@dataclass(frozen=True)
class WithTiedRows:
    """Wraps another optimiser, and steps each group of `step.rows.ties` as one parameter.

    The weight stays a plain matrix, so nothing that reads or exports it needs to know.
    """

    inner: Optimizer

    def state_shapes(self, weight: Tensor, role: WeightRole) -> dict[str, Shape]:
        return dict(self.inner.state_shapes(weight, role))

    def step(
        self, weights: Sequence[Tensor], states: Sequence[OptimizerState], step: OptimizerStep
    ) -> None:
        if not step.rows.ties:
            self.inner.step(weights, states, step)
            return
        (weight,) = weights
        assert weight.grad is not None
        ties = [
            (torch.from_numpy(groups).to(weight.device, non_blocking=True), columns)
            for groups, columns in step.rows.ties
        ]
        # Unlike index_add_ on a GPU, a sum gives the same bits on every lane.
        for groups, columns in ties:
            weight.grad[groups, columns] = weight.grad[groups, columns].sum(1, keepdim=True)
        self.inner.step(weights, states, step)
        for groups, columns in ties:
            weight[groups, columns] = weight[groups[:, :1], columns]
