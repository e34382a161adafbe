"""The interface between a lane and an optimiser."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn

from pipetrain.planning.blocks import Block, Shape

OptimizerState = Mapping[str, Tensor]
"""An optimiser's state for one weight, such as Adam's `exp_avg` and `exp_avg_sq`."""
AVERAGE = "ema"
"""The weight's moving average. It counts as part of the model, so no reset clears it."""
FIRST_STEP = "first_step"
"""Saved with the optimiser state of a weight that was unfrozen later: its first step's number."""

_TORCH_PROJECTIONS = nn.Linear, nn.MultiheadAttention


class WeightRole(NamedTuple):
    """What an optimiser may know of a weight besides its shape."""

    part_sizes: tuple[int, ...] = ()
    """The rows of each part that the weight stacks, such as q, k and v. Empty for a plain one."""
    is_matrix: bool = False
    """True for a projection within a layer; false for embeddings, the output, biases and norms."""


class FastRows(NamedTuple):
    """Rows of a weight that learn at a multiple of the rate."""

    rows: Sequence[int]
    factor: float


class RowTie(NamedTuple):
    """Groups of a weight's rows. The rows of a group are equal in `columns`."""

    groups: np.ndarray
    """The row numbers, with one group in each row."""
    columns: slice


class RowOffset(NamedTuple):
    """Rows of a weight that each equal another row, their base, plus one vector that they share."""

    rows: np.ndarray
    bases: np.ndarray


class RowRules(NamedTuple):
    """What sets some rows of a weight apart from the others."""

    fast: FastRows | None = None
    ties: Sequence[RowTie] = ()
    offset: RowOffset | None = None


NO_ROW_RULES = RowRules()


@dataclass(frozen=True)
class OptimizerStep:
    """The numbers that one update passes to every lane's optimiser."""

    number: int
    """Counted from 1. An optimiser is given the count since its weights' own first step."""
    lr: float
    divisor: float
    """Gradients are divided by this first: tokens, loss scale and clipping in one number."""
    update: int = 0
    """The run's own count, which goes on when the optimiser's state is lost."""
    rows: RowRules = NO_ROW_RULES
    """A weight that has any such rules is stepped alone."""


class Optimizer(Protocol):
    """An update rule and its settings. Picklable: each lane keeps the state of its own weights."""

    def state_shapes(self, weight: Tensor, role: WeightRole) -> Mapping[str, Shape]:
        """Name the weight's state tensors, which start as zeros and are saved as `STATE/WEIGHT`."""

    def step(
        self, weights: Sequence[Tensor], states: Sequence[OptimizerState], step: OptimizerStep
    ) -> None:
        """Update the weights and their states in place. Each `.grad` may be overwritten."""


def weight_roles(block: Block, module: nn.Module, is_last: bool) -> dict[Tensor, WeightRole]:
    """Return the role of each weight in a block's module.

    A layer of ours declares its projections in `part_sizes`, by the names of its parameters.
    """
    tied = {module.get_parameter(path) for path in block.shares}
    roles: dict[Tensor, WeightRole] = {}
    for layer in module.modules():
        part_sizes = _part_sizes(layer)
        for name, weight in layer.named_parameters(recurse=False):
            is_projection = name in part_sizes or isinstance(layer, _TORCH_PROJECTIONS)
            # In a user's model, the output layer and a tied embedding may be an nn.Linear too.
            is_inner = not is_last and weight not in tied
            is_matrix = is_projection and is_inner and weight.dim() == 2
            roles[weight] = WeightRole(part_sizes.get(name, ()), is_matrix)
    return roles


def _part_sizes(layer: nn.Module) -> Mapping[str, tuple[int, ...]]:
    """Return the rows of the parts of each parameter that the layer stacks."""
    stacked = {
        name: (len(weight) // 3,) * 3
        for name, weight in layer.named_parameters(recurse=False)
        if name.startswith("in_proj_")  # torch's name for stacked queries, keys and values.
    }
    declared = getattr(layer, "part_sizes", None)
    return declared if isinstance(declared, Mapping) else stacked
