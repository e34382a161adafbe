"""A stage for torch's schedules, in which values pass only between neighbours.

A value that a later stage reads is relayed across every border on its way, once however many
stages read it, and its gradients are summed on the way back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pipetrain.errors import UserError
from pipetrain.planning.blocks import Block, Shape
from pipetrain.planning.plan import Plan
from pipetrain.planning.schedule import Action, Kind
from pipetrain.runtime.context import Context
from pipetrain.runtime.engine import Batch
from pipetrain.runtime.lane import Lane
from pipetrain.runtime.stage import Values, blame

Key = tuple[str, int]
"""A value's name and the stage that wrote it."""
Cargo = dict[Key, Any]


def crossing(plan: Plan, stage: int) -> list[Key]:
    """The values that cross from this stage to the next."""
    keys = [(r.name, r.source) for r in plan.routes if r.source <= stage < r.target]
    return list(dict.fromkeys(keys))


class Shapes:
    """The shapes of the values that travel between ranks, which a receiver must know ahead."""

    def __init__(self, plan: Plan, blocks: Sequence[Block]) -> None:
        self._writers: dict[Key, Block] = {}
        for stage in range(len(plan.stages) - 1):
            if plan.lane_of[stage] == plan.lane_of[stage + 1]:
                continue
            for name, source in crossing(plan, stage):
                writer = [blocks[i] for i in plan.stages[source] if name in blocks[i].writes][-1]
                if writer.shapes is None:
                    raise UserError(
                        f"block {writer.name} writes {name!r}, which travels to another rank, but "
                        "it declares no shapes.\n  Give the block `shapes`, or use the streams or "
                        "rpc backend."
                    )
                self._writers[name, source] = writer

    def of(self, key: Key, data: Any) -> Shape:
        writer = self._writers[key]
        assert writer.shapes is not None
        return tuple(writer.shapes(data)[writer.writes.index(key[0])])

    def check(self, key: Key, data: Any, value: Any) -> None:
        """A larger tensor would abort the receiver, and a smaller one pass unnoticed."""
        shape, dtype = self.of(key, data), torch.get_default_dtype()
        found = type(value).__name__
        if isinstance(value, Tensor):
            fits = value.is_floating_point() and value.itemsize <= dtype.itemsize
            if fits and value.shape == shape:
                return
            found = f"{value.dtype} of shape {tuple(value.shape)}"
        raise UserError(
            f"block {self._writers[key].name} wrote {key[0]!r} as {found}, but between ranks it "
            f"must be one tensor of shape {shape}, in {dtype} or a narrower float."
        )


@dataclass
class Pass:
    """One run of a schedule, as the stages of a lane share it."""

    chunks: Batch
    context: Context
    actions: frozenset[Action]
    contexts: dict[int, Context] = field(default_factory=dict)
    results: list[Values] = field(default_factory=list)


class Relay:
    """Runs one stage on the cargo that reaches it, and returns the cargo that goes on."""

    def __init__(self, lane: Lane, index: int, computing: Callable[[], Any]) -> None:
        self.lane, self.stage, self._computing = lane, lane.stages[index], computing
        self.behind, self.ahead = crossing(lane.plan, index - 1), crossing(lane.plan, index)

    def forward(self, run: Pass, chunk: int, cargo: Cargo) -> Cargo:
        stage = self.stage
        with self._computing(), blame(stage, f"the forward pass of chunk {chunk}"):
            if chunk not in run.contexts:
                run.contexts[chunk] = self.lane.context_for(run.chunks[chunk], run.context)
            inputs = {route.name: cargo[route.name, route.source] for route in stage.incoming}
            if Action(Kind.BACKWARD, stage.index, chunk) in run.actions:
                recompute = Action(Kind.RECOMPUTE, stage.index, chunk) in run.actions
                outputs = stage.forward(chunk, run.contexts[chunk], inputs, recompute)
            else:
                outputs = stage.infer(run.contexts[chunk], inputs)
        if stage.is_last:
            run.results.append(outputs)
        return {key: cargo[key] if key in cargo else outputs[key[0]] for key in self.ahead}

    def backward(self, run: Pass, chunk: int, cargo: Cargo) -> Cargo:
        """Here the cargo is gradients: a list for each value, with None where there is none."""
        stage = self.stage
        with self._computing(), blame(stage, f"the backward pass of chunk {chunk}"):
            if Action(Kind.RECOMPUTE, stage.index, chunk) in run.actions:
                stage.recompute(chunk)
            own = [(key[0], cargo[key]) for key in self.ahead if key[1] == stage.index]
            found = stage.backward(chunk, own)
            for route in stage.incoming:
                key, mine = (route.name, route.source), found[route.name]
                cargo[key] = list(map(_sum, mine, cargo[key])) if key in cargo else mine
        return {key: cargo[key] for key in self.behind}


def _sum(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    return other if one is None else one if other is None else one + other
