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
from pipetrain.planning.schedule import Kind
from pipetrain.runtime.lane import Lane, Round


class Written(NamedTuple):
    """A value, whichever stages read it."""

    name: str
    stage: int
    has_gradient: bool

    @staticmethod
    def of(route: Route) -> "Written":
        return Written(route.name, route.source, route.has_gradient)


Relayed = dict[Written, Any]
"""What crosses a border: values, or for each a list of gradients with None where there is none."""


def crossing(plan: Plan, stage: int) -> list[Written]:
    """The values that cross from this stage to the next."""
    return list(dict.fromkeys(Written.of(r) for r in plan.routes if r.source <= stage < r.target))


class Borders:
    """The shapes of the values that travel between ranks, which a receiver must know ahead."""

    def __init__(self, plan: Plan, blocks: Sequence[Block]) -> None:
        self._writers: dict[Written, Block] = {}
        for stage in range(len(plan.stages) - 1):
            if plan.lane_of[stage] == plan.lane_of[stage + 1]:
                continue
            for value in crossing(plan, stage):
                own = [blocks[index] for index in plan.stages[value.stage]]
                writer = [block for block in own if value.name in block.writes][-1]
                if writer.shapes is None:
                    raise UserError(
                        f"block {writer.name} writes {value.name!r}, which travels to another "
                        "rank, but it declares no shapes.\n  Give the block `shapes`, or use the "
                        "streams or rpc backend."
                    )
                self._writers[value] = writer

    def shape(self, value: Written, data: Any) -> Shape:
        writer = self._writers[value]
        assert writer.shapes is not None
        return tuple(writer.shapes(data)[writer.writes.index(value.name)])

    def check(self, value: Written, data: Any, tensor: Any, dtype: torch.dtype | None) -> None:
        """A larger tensor would abort the receiver, and a smaller one pass unnoticed."""
        shape, found = self.shape(value, data), type(tensor).__name__
        if isinstance(tensor, Tensor):
            fits = dtype is None or torch.promote_types(tensor.dtype, dtype) == dtype
            if fits and tensor.is_floating_point() and tensor.shape == shape:
                return
            found = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
        raise UserError(
            f"block {self._writers[value].name} wrote {value.name!r} as {found}, but between ranks "
            f"it must be one tensor of shape {shape}, in {dtype or 'a floating-point type'}."
        )


class Relay:
    """Runs one stage on what reaches it, and returns what goes on."""

    def __init__(self, lane: Lane, index: int) -> None:
        self.lane, self.stage = lane, lane.stages[index]
        self.behind, self.ahead = crossing(lane.plan, index - 1), crossing(lane.plan, index)

    def forward(self, round: Round, chunk: int, values: Relayed) -> Relayed:
        inputs = {route.name: values[Written.of(route)] for route in self.stage.incoming}
        outputs = self.lane.forward(round, self.stage, chunk, inputs)
        return {v: values[v] if v in values else outputs[v.name] for v in self.ahead}

    def backward(self, round: Round, chunk: int, gradients: Relayed) -> Relayed:
        lane, stage = self.lane, self.stage
        if round.has(Kind.RECOMPUTE, stage, chunk):
            lane.local_pass(Kind.RECOMPUTE, stage, chunk)
        own = [(v.name, found) for v, found in gradients.items() if v.stage == stage.index]
        mine = lane.backward(round, stage, chunk, own)
        for value in map(Written.of, stage.incoming):
            later = gradients.get(value)
            gradients[value] = (
                list(map(_sum, mine[value.name], later)) if later else mine[value.name]
            )
        return {value: gradients[value] for value in self.behind if value.has_gradient}


def _sum(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    return other if one is None else one if other is None else one + other
