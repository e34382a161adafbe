"""Rows of a weight that are made of shared parameters.

The weight stays a plain matrix, so nothing that reads or exports it needs to know. The gradients of
a shared parameter are summed before a step, and its value is copied to its rows afterwards.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pipetrain.planning.blocks import Shape
from pipetrain.runtime.optimizer import (
    Optimizer,
    OptimizerState,
    OptimizerStep,
    RowOffset,
    RowTie,
    WeightRole,
)


@dataclass(frozen=True)
class WithTiedRows:
    """Wraps another optimiser, and has it step the parameters that `step.rows` makes rows of."""

    inner: Optimizer

    def state_shapes(self, weight: Tensor, role: WeightRole) -> dict[str, Shape]:
        return dict(self.inner.state_shapes(weight, role))

    def step(
        self, weights: Sequence[Tensor], states: Sequence[OptimizerState], step: OptimizerStep
    ) -> None:
        with ExitStack() as stack:
            if step.rows.offset:
                stack.enter_context(_as_offset(weights[0], step.rows.offset))
            for tie in step.rows.ties:
                stack.enter_context(_as_one(weights[0], tie))
            self.inner.step(weights, states, step)


@contextmanager
def _as_offset(weight: Tensor, offset: RowOffset) -> Iterator[None]:
    """Hold the offset and its gradient in the first of its rows during the `with` block."""
    rows, bases, gradient = _on(weight, offset.rows), _on(weight, offset.bases), weight.grad
    assert gradient is not None
    first = int(offset.rows[0])
    gradient[bases] += gradient[rows]
    gradient[first] = gradient[rows].sum(0)
    weight[first] -= weight[int(offset.bases[0])]
    yield
    weight[rows] = weight[bases] + weight[first]


@contextmanager
def _as_one(weight: Tensor, tie: RowTie) -> Iterator[None]:
    """Give each group its summed gradient, and after the `with` block its first row's values."""
    groups, columns, gradient = _on(weight, tie.groups), tie.columns, weight.grad
    assert gradient is not None
    # Unlike index_add_ on a GPU, a sum gives the same bits on every lane.
    gradient[groups, columns] = gradient[groups, columns].sum(1, keepdim=True)
    yield
    weight[groups, columns] = weight[groups[:, :1], columns]


def _on(weight: Tensor, rows: np.ndarray) -> Tensor:
    return torch.from_numpy(rows).to(weight.device, non_blocking=True)
