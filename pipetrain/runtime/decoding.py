"""Decoding through the pipeline: each lane runs its own blocks, and keeps their caches.

A batch first passes through the stages once. Blocks that are not `per_token` run as usual, and the
others' `start(context, *reads)` get what they read from those. Then, for each token, the search in
the last stage's lane sends a step to the lanes, whose `step(context, *reads)` give it the logits.

One batch keeps one lane busy at a time, so several are in flight. Each is a generator that yields
the key of the message that it needs, and a lane resumes whichever one's message has come.
"""

from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pipetrain.planning.blocks import Block
from pipetrain.planning.plan import make_plan
from pipetrain.runtime.context import Context
from pipetrain.runtime.cores import side_by_side
from pipetrain.runtime.lane import Lane
from pipetrain.runtime.stage import Stage, Values

Logits = Callable[[slice], Tensor]
"""What the last block's `step` returns. It gives [rows, vocab] for some of the hypotheses, or
for an ensemble [members, rows, vocab]."""
Waiting = Generator[Hashable, Any, Any]


class Step(NamedTuple):
    """The newest token of K hypotheses for each of B sentences: a step's `context.data`."""

    position: int
    tokens: Tensor  # [B * K]
    parents: Tensor  # [B * K], the row of the step before that each continues
    ancestors: Tensor | None  # [B, K, S], true for those of a sentence's S tokens that it has
    positions: Tensor  # [S], of each of those. Without ancestors, S counts one hypothesis's.
    moves: Tensor | None  # [2, M], to and from: sentences that take the places of finished ones
    width: int = 1  # K


class Search(Protocol):
    """Chooses the tokens of one batch."""

    result: Any

    def first(self) -> Step: ...

    def advance(self, logits: Logits) -> Step | None:
        """None once it has finished."""


class Request(NamedTuple):
    """A batch to decode. It can be pickled."""

    data: Any
    """As a chunk's."""
    search: Callable[[str], Search]
    """Starts its search on a device."""


class Capacity(NamedTuple):
    in_flight: int
    """Batches that keep a replica busy."""
    spare_tokens: float
    """Cached tokens that fit in the memory which training leaves free between updates."""

    @staticmethod
    def of(parts: Sequence["Capacity"], lanes: int) -> "Capacity":
        # One more than the lanes, so that they have work while a new batch is encoded.
        in_flight = max(lanes + (lanes > 1), *(part.in_flight for part in parts))
        return Capacity(in_flight, min(part.spare_tokens for part in parts))


class LaneDecoder:
    """One lane's part in decoding some requests."""

    def __init__(self, lane: Lane, requests: Mapping[int, Request], context: Context) -> None:
        self._lane, self._requests, self._context = lane, requests, context
        self._queue, self._found = iter(requests), dict[int, Any]()
        plan, modules = lane.plan, lane.modules
        self._searches = lane.index == plan.lane_of[-1]
        self._stepping_lanes = {
            plan.lane_of[stage]
            for stage, own in enumerate(plan.stages)
            if any(lane.blocks[index].per_token for index in own)
        }
        stepped = {block.name for block in lane.blocks if block.per_token} & modules.keys()
        starting, stepping = _two_passes(lane.blocks)
        starts = {**modules, **{name: modules[name].start for name in stepped}}
        self._starting = self._stages(starting, starts)
        self._stepping = self._stages(stepping, {name: modules[name].step for name in stepped})

    def run(self, in_flight: int, threads: int) -> dict[int, Any]:
        """The lane that searches returns each request's result."""
        slots = [self._serve(slot) for slot in range(min(in_flight, len(self._requests)))]
        threads = min(threads, len(slots))
        shares = [partial(self._interleave, slots[first::threads]) for first in range(threads)]
        side_by_side(shares, on_failure=self._lane.link.mailbox.abort)
        return self._found

    @torch.no_grad()
    def _interleave(self, slots: Iterable[Waiting]) -> None:
        waiting = {next(slot): slot for slot in slots}
        while waiting:
            key, value = self._lane.link.take_any(waiting)
            slot = waiting.pop(key)
            try:
                waiting[slot.send(value)] = slot
            except StopIteration:
                continue

    def _serve(self, slot: int) -> Waiting:
        """One batch after another. The lane that searches hands them out."""
        for turn in count():
            key = "batch", slot, turn
            if self._searches:
                self._tell(range(len(self._lane.plan.places)), key, next(self._queue, None))
            if (batch := (yield key)) is None:
                return
            yield from self._decode(batch)

    def _decode(self, batch: int) -> Waiting:
        lane, request = self._lane, self._requests[batch]
        context = replace(self._context, data=request.data.to(lane.device), caches={})
        yield from self._pass(self._starting, (batch, "start"), context)
        if not self._stepping:
            return
        if self._searches:
            search = request.search(lane.device)
            self._tell(self._stepping_lanes, ("step", batch, 0), search.first())
        for position in count():
            if (step := (yield "step", batch, position)) is None:
                return
            tag = batch, position
            outputs = yield from self._pass(self._stepping, tag, replace(context, data=step))
            if self._searches:
                with lane.working(self._stepping[-1], "the search"):
                    step = search.advance(outputs["logits"])
                self._found[batch] = search.result
                self._tell(self._stepping_lanes, ("step", batch, position + 1), step)

    def _pass(self, stages: Sequence[Stage], tag: Hashable, context: Context) -> Waiting:
        outputs: Values = {}
        for stage in stages:
            inputs = {}
            for route in stage.incoming:
                inputs[route.name] = yield route, tag
            with self._lane.working(stage, "decoding"):
                outputs = stage.infer(context, inputs)
            for route in stage.outgoing:
                self._lane.send(route.target, (route, tag), outputs[route.name])
        return outputs

    def _tell(self, lanes: Iterable[int], key: Hashable, value: Any) -> None:
        for lane in lanes:
            self._lane.link.put(lane, key, value)

    def _stages(self, blocks: Sequence[Block], calls: Mapping[str, Any]) -> list[Stage]:
        lane, whole = self._lane, self._lane.plan
        plan = make_plan(blocks, whole.balance, [whole.places[n] for n in whole.lane_of])
        stages = [Stage(plan, index, blocks, calls, lane.clock) for index in lane.stages]
        return [stage for stage in stages if stage.calls]


def _two_passes(blocks: Sequence[Block]) -> tuple[list[Block], list[Block]]:
    """The blocks as they are wired when a batch starts, and in each step."""
    starting, stepping, changing = [], [], set[str]()
    for block in blocks:
        if block.per_token:
            fixed = tuple(name for name in block.reads if name not in changing)
            starting.append(block._replace(reads=fixed, writes=()))
            stepping.append(block._replace(reads=tuple(n for n in block.reads if n in changing)))
            changing.update(block.writes)
        else:
            starting.append(block)
            stepping.append(block._replace(reads=(), writes=()))
            changing.difference_update(block.writes)
    stepping[-1] = stepping[-1]._replace(writes=("logits",))
    return starting, stepping
