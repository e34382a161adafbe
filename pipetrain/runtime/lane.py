"""The loop that works through one lane's schedule."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from pipetrain.planning.blocks import Block
from pipetrain.planning.plan import Plan
from pipetrain.planning.schedule import Action, PassKind
from pipetrain.runtime.clock import LaneClock
from pipetrain.runtime.context import Context
from pipetrain.runtime.job import Batch
from pipetrain.runtime.link import Link
from pipetrain.runtime.stage import Gradients, Stage, Values, annotate_errors


@dataclass
class Round:
    """One run of a lane's schedule."""

    actions: Sequence[Action]
    chunks: Batch
    context: Context
    contexts: dict[int, Context] = field(default_factory=dict)
    """Each chunk's context, with its data on the device, until its last forward pass here."""
    results: list[Values] = field(default_factory=list)
    """The last block's values for each chunk. Only the last stage's lane has any."""

    def __post_init__(self) -> None:
        self._planned = set(self.actions)

    def has(self, kind: PassKind, stage: Stage, chunk: int) -> bool:
        """Return whether the schedule has this pass."""
        return Action(kind, stage.index, chunk) in self._planned


class Lane:
    """Runs the stages that share a place, one pass at a time."""

    def __init__(
        self,
        plan: Plan,
        index: int,
        blocks: Sequence[Block],
        modules: Mapping[str, nn.Module],
        link: Link,
    ) -> None:
        self.plan, self.index, self.blocks, self.modules = plan, index, blocks, modules
        self.link, self.device = link, plan.places[index].device
        self.clock = LaneClock(plan.places[index])
        self.stages = {
            s: Stage(plan, s, blocks, modules, self.clock) for s in plan.stages_on(index)
        }
        self.passes_done = 0
        """The watchdog reads this and `active_stages` to tell a slow lane from a frozen one."""
        self.active_stages: list[Stage] = []

    def start(self, training: bool) -> None:
        """Drop what an earlier call left, and put the modules in training or evaluation mode."""
        for stage in self.stages.values():
            stage.reset()
        for module in self.modules.values():
            if module.training != training:
                module.train(training)

    def run(self, round: Round, part: Sequence[Action] | None = None) -> list[Values]:
        """Run the round's actions, or `part` of them, passing values over the link."""
        for kind, index, chunk in round.actions if part is None else part:
            stage = self.stages[index]
            if kind is PassKind.FORWARD:
                inputs = {r.name: self.link.take((kind, r, chunk)) for r in stage.incoming}
                outputs = self.forward(round, stage, chunk, inputs)
                for route in stage.outgoing:
                    self.send(route.target, (kind, route, chunk), outputs[route.name])
            elif kind is PassKind.BACKWARD:
                # Taken in the order of the routes, so gradients that meet are always summed alike.
                routes = [route for route in stage.outgoing if route.has_gradient]
                received = [(r.name, self.link.take((kind, r, chunk))) for r in routes]
                gradients = self.backward(round, stage, chunk, received)
                for route in stage.incoming:
                    if route.has_gradient:
                        self.send(route.source, (kind, route, chunk), gradients[route.name])
            else:
                self.local_pass(kind, stage, chunk)
        return round.results

    def forward(self, round: Round, stage: Stage, chunk: int, inputs: Values) -> Values:
        """Run a stage's forward pass, keeping a graph only if a backward pass is scheduled."""
        with self.track_pass(stage, f"the forward pass of chunk {chunk}"):
            if chunk not in round.contexts:
                data, seed = round.chunks[chunk]
                data = data.to(self.device, non_blocking=True)
                round.contexts[chunk] = replace(round.context, data=data, seed=seed)
            if round.has(PassKind.BACKWARD, stage, chunk):
                recompute = round.has(PassKind.RECOMPUTE, stage, chunk)
                outputs = stage.forward(chunk, round.contexts[chunk], inputs, recompute)
            else:
                outputs = stage.infer(round.contexts[chunk], inputs)
        if stage.index == max(self.stages):
            del round.contexts[chunk]
        if stage.is_last:
            round.results.append(outputs)
        return outputs

    def backward(
        self, round: Round, stage: Stage, chunk: int, received: Sequence[tuple[str, Gradients]]
    ) -> dict[str, Gradients]:
        """Run a stage's backward pass, and return the gradients of its inputs."""
        with self.track_pass(stage, f"the backward pass of chunk {chunk}"):
            return stage.backward(chunk, received, defer=round.has(PassKind.WEIGHTS, stage, chunk))

    def local_pass(self, kind: PassKind, stage: Stage, chunk: int) -> None:
        """Run a recompute or weights pass, which neither receives nor sends anything."""
        with self.track_pass(stage, f"the {kind} pass of chunk {chunk}"):
            (stage.recompute if kind is PassKind.RECOMPUTE else stage.backward_weights)(chunk)

    def send(self, stage: int, key: tuple, value: Any) -> None:
        """Send a value to the lane of `stage`."""
        self.link.put(self.plan.lane_of[stage], key, value)

    @contextmanager
    def track_pass(self, stage: Stage, doing: str) -> Iterator[None]:
        """Count the `with` block as a pass for the watchdog, and name the stage in its errors."""
        self.active_stages.append(stage)
        try:
            with annotate_errors(stage, doing):
                yield
        finally:
            self.active_stages.remove(stage)
            self.passes_done += 1
