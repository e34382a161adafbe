"""A stage for torch's schedules, in which values pass only between neighbours.

A value that a later stage reads is relayed across every border on its way, once however many
stages read it, and its gradients are summed on the way back.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipetrain.errors import UserError
from pipetrain.planning.blocks import Block, Shape
from pipetrain.planning.plan import Plan, Route
from pipetrain.planning.schedule import PassKind
from pipetrain.runtime.lane import Lane, Round


class ValueKey(NamedTuple):
    """Identifies a value by its name and the stage that writes it, whichever stages read it."""

    name: str
    stage: int
    has_gradient: bool

    @staticmethod
    def of(route: Route) -> "ValueKey":
        return ValueKey(route.name, route.source, route.has_gradient)


Relayed = dict[ValueKey, Any]
"""What crosses a border: values, or for each a list of gradients with None where there is none."""


def crossing_values(plan: Plan, stage: int) -> list[ValueKey]:
    """Return the values that cross from this stage to the next."""
    return list(dict.fromkeys(ValueKey.of(r) for r in plan.routes if r.source <= stage < r.target))


class Borders:
    """The shapes of the values that travel between ranks, which a receiver must know ahead."""

    def __init__(self, plan: Plan, blocks: Sequence[Block]) -> None:
        self._writers: dict[ValueKey, Block] = {}
        for stage in range(len(plan.stages) - 1):
            if plan.lane_of[stage] == plan.lane_of[stage + 1]:
                continue
            for value in crossing_values(plan, stage):
                stage_blocks = [blocks[index] for index in plan.stages[value.stage]]
                writer = [block for block in stage_blocks if value.name in block.writes][-1]
                if writer.shapes is None:
                    raise UserError(
                        f"block {writer.name} writes {value.name!r}, which travels to another "
                        "rank, but it declares no shapes.\n  Give the block `shapes`, or use the "
                        "streams or rpc backend."
                    )
                self._writers[value] = writer

    def shape(self, value: ValueKey, data: Any) -> Shape:
        """Return the shape that a value's writer declares for a chunk's data."""
        writer = self._writers[value]
        assert writer.shapes is not None
        return tuple(writer.shapes(data)[writer.writes.index(value.name)])

    def check(self, value: ValueKey, data: Any, tensor: Any, dtype: torch.dtype | None) -> None:
        """Refuse a value that is not one tensor of the declared shape and the agreed type.

        A larger tensor would abort the receiver, and a smaller one pass unnoticed.
        """
        shape, actual = self.shape(value, data), type(tensor).__name__
        if isinstance(tensor, Tensor):
            fits = dtype is None or torch.promote_types(tensor.dtype, dtype) == dtype
            if fits and tensor.is_floating_point() and tensor.shape == shape:
                return
            actual = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
        raise UserError(
            f"block {self._writers[value].name} wrote {value.name!r} as {actual}, but between "
            f"ranks it must be one tensor of shape {shape}, in {dtype or 'a floating-point type'}."
        )


class Relay:
    """Runs one stage on what reaches it, and returns what goes on."""

    def __init__(self, lane: Lane, index: int) -> None:
        self.lane, self.stage = lane, lane.stages[index]
        self.behind, self.ahead = (
            crossing_values(lane.plan, index - 1),
            crossing_values(lane.plan, index),
        )

    def forward(self, round: Round, chunk: int, values: Relayed) -> Relayed:
        """Run the stage's forward pass, and return its outputs and the values that pass through."""
        inputs = {route.name: values[ValueKey.of(route)] for route in self.stage.incoming}
        outputs = self.lane.forward(round, self.stage, chunk, inputs)
        return {v: values[v] if v in values else outputs[v.name] for v in self.ahead}

    def backward(self, round: Round, chunk: int, gradients: Relayed) -> Relayed:
        """Run the stage's backward pass, and add its gradients to those that pass through."""
        lane, stage = self.lane, self.stage
        if round.has(PassKind.RECOMPUTE, stage, chunk):
            lane.local_pass(PassKind.RECOMPUTE, stage, chunk)
        grad_outputs = [
            (v.name, gradient) for v, gradient in gradients.items() if v.stage == stage.index
        ]
        grad_inputs = lane.backward(round, stage, chunk, grad_outputs)
        for value in map(ValueKey.of, stage.incoming):
            later = gradients.get(value)
            gradients[value] = (
                list(map(_add_gradients, grad_inputs[value.name], later))
                if later
                else grad_inputs[value.name]
            )
        return {value: gradients[value] for value in self.behind if value.has_gradient}


def _add_gradients(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    """Add two gradients, either of which may be None."""
    if one is None:
        return other
    return one if other is None else one + other
