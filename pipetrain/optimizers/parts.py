"""Stepping each part of a stacked weight as a matrix of its own.

Neighbouring parts of one size form a group, which is stepped as a batch of [parts, rows, ...].
Queries, keys and values are one group, or two with grouped-query attention. The first group's state
has plain names, such as `momentum`, and the next one's are numbered: `momentum.2`.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from pipetrain.planning.blocks import Shape
from pipetrain.runtime.optimizer import OptimizerState, WeightRole


class PartGroup(NamedTuple):
    """Views of a weight's equal parts and of their gradient, with those parts' state."""

    weight: Tensor
    gradient: Tensor
    state: OptimizerState


def group_state_shapes(
    weight: Tensor, role: WeightRole, shapes_for: Callable[[Shape], Mapping[str, Shape]]
) -> dict[str, Shape]:
    """Return the state of all groups. `shapes_for` names one's, given its [parts, rows, ...].

    The first shape that `shapes_for` returns must start with [parts, rows] too.
    """
    all_rows, *rest = weight.shape or (1,)
    shapes = {}
    for number, (rows, parts) in enumerate(groupby(role.part_sizes or [all_rows]), 1):
        suffix = f".{number}" if number > 1 else ""
        for name, shape in shapes_for((len(list(parts)), rows, *rest)).items():
            shapes[name + suffix] = shape
    return shapes


def split_into_groups(weight: Tensor, state: OptimizerState) -> Iterator[PartGroup]:
    """Yield the groups of a weight whose state has the shapes of `group_state_shapes`.

    A weight without elements has none.
    """
    assert weight.grad is not None
    if not weight.numel():
        return
    by_group: dict[str, dict[str, Tensor]] = {}
    for key, tensor in state.items():
        name, _, number = key.partition(".")
        by_group.setdefault(number, {})[name] = tensor
    start = 0
    for group_state in by_group.values():
        parts, rows = next(iter(group_state.values())).shape[:2]
        values, gradient = weight, weight.grad
        if len(by_group) > 1:
            values, gradient = (
                tensor[start : start + parts * rows] for tensor in (values, gradient)
            )
        shape = parts, rows, *weight.shape[1:]
        yield PartGroup(values.view(shape), gradient.view(shape), group_state)
        start += parts * rows
