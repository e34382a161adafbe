"""The loop that works through one lane's schedule."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from pipetrain.planning.blocks import Block
from pipetrain.planning.plan import Plan
from pipetrain.planning.schedule import Action, Kind
from pipetrain.runtime.clock import LaneClock
from pipetrain.runtime.context import Context
from pipetrain.runtime.engine import Chunk
from pipetrain.runtime.link import Link
from pipetrain.runtime.stage import Stage, Values, blame


class Lane:
    def __init__(
        self,
        plan: Plan,
        index: int,
        blocks: Sequence[Block],
        modules: Mapping[str, nn.Module],
        link: Link,
    ) -> None:
        self.plan, self.index, self.link = plan, index, link
        self.clock = LaneClock(plan.places[index])
        self.stages = {
            s: Stage(plan, s, blocks, modules, self.clock) for s in plan.stages_on(index)
        }
        self.actions_done = 0
        """A watchdog reads this to tell a slow lane from a frozen one."""

    def start(self, training: bool) -> None:
        for stage in self.stages.values():
            stage.start(training)

    def run(
        self, actions: Sequence[Action], chunks: Sequence[Chunk], context: Context
    ) -> list[Values]:
        """Do the actions. The lane of the last stage returns each chunk's results."""
        planned = set(actions)
        contexts: dict[int, Context] = {}
        results = []
        for kind, index, chunk in actions:
            stage = self.stages[index]
            with blame(stage, f"the {kind} pass of chunk {chunk}"):
                if kind is Kind.FORWARD:
                    if chunk not in contexts:
                        contexts[chunk] = self.context_for(chunks[chunk], context)
                    outputs = self._forward(stage, chunk, contexts[chunk], planned)
                    if stage.is_last:
                        results.append(outputs)
                elif kind is Kind.RECOMPUTE:
                    stage.recompute(chunk)
                else:
                    self._backward(stage, chunk)
            self.actions_done += 1
        return results

    def context_for(self, chunk: Chunk, step: Context) -> Context:
        data = chunk.data.to(self.plan.places[self.index].device, non_blocking=True)
        return replace(step, data=data, seed=chunk.seed)

    def _forward(self, stage: Stage, chunk: int, context: Context, actions: set[Action]) -> Values:
        inputs = {r.name: self.link.take((Kind.FORWARD, r, chunk)) for r in stage.incoming}
        if Action(Kind.BACKWARD, stage.index, chunk) in actions:
            recompute = Action(Kind.RECOMPUTE, stage.index, chunk) in actions
            outputs = stage.forward(chunk, context, inputs, recompute)
        else:
            outputs = stage.infer(context, inputs)
        for route in stage.outgoing:
            self._send(route.target, (Kind.FORWARD, route, chunk), outputs[route.name])
        return outputs

    def _backward(self, stage: Stage, chunk: int) -> None:
        # Taken in the order of the routes, so gradients that meet are always summed alike.
        received = [(r.name, self.link.take((Kind.BACKWARD, r, chunk))) for r in stage.outgoing]
        gradients = stage.backward(chunk, received)
        for route in stage.incoming:
            self._send(route.source, (Kind.BACKWARD, route, chunk), gradients[route.name])

    def _send(self, stage: int, key: tuple, value: Any) -> None:
        self.link.put(self.plan.lane_of[stage], key, value)
