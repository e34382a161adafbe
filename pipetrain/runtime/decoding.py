"""Decoding through the pipeline: each lane runs its own blocks, and keeps their caches.

A batch's prompts first pass through all the stages, and the blocks that are `per_token` run their
`prefill(context, *reads)`. That gives the search, in the last stage's lane, its first logits. For
each further token the search sends its `Choice` to the lanes. Each makes a `Step` of it, and those
blocks run their `step(context, *reads)` on the reads that change from token to token.

One batch keeps one lane busy at a time, so several are in flight. Each is a generator that yields
the key of the message that it needs, and a lane resumes whichever one's message has come.
"""

from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pipetrain.planning.blocks import Block
from pipetrain.planning.plan import make_plan
from pipetrain.runtime.building import cached_child_lookups
from pipetrain.runtime.context import Context
from pipetrain.runtime.cores import run_in_threads
from pipetrain.runtime.footprint import Footprint
from pipetrain.runtime.lane import Lane
from pipetrain.runtime.stage import Stage, Values
from pipetrain.runtime.transfers import to_device

CACHE_GROWTH_STEPS = 8  # A full cache gets room for so many more steps.

Logits = Callable[[slice], Tensor]
"""What the last block returns in decoding: a function that gives [rows, vocab] for some of the
hypotheses, or for an ensemble [members, rows, vocab]."""
Coroutine = Generator[Hashable, Any, Any]
"""A generator that yields a message's key, and is sent the message."""


class Choice(NamedTuple):
    """The newest token of K hypotheses for each of B sentences, on the host. All are int64."""

    tokens: np.ndarray  # [B * K]
    parents: np.ndarray  # [B * K], the hypothesis of the step before that each continues
    positions: np.ndarray  # [B * K], each token's position, counted from the start of its prompt
    sentences: np.ndarray  # [B], the sentences of the batch that are not finished, in their order

    def to(self, device: str) -> "Step":
        """Copy the choice to a device, in one piece and without waiting."""
        joined = to_device(np.concatenate(self), device)
        tokens, parents, positions, sentences = joined.split_with_sizes([len(a) for a in self])
        return Step(tokens, parents, positions, sentences, int(self.positions.max()) + 1, self)


@dataclass(frozen=True)
class Step:
    """A `Choice` on a lane's device: a step's `context.data`."""

    tokens: Tensor
    parents: Tensor
    positions: Tensor
    sentences: Tensor
    max_length: int  # More than any of the positions.
    choice: Choice
    shared: dict[Hashable, Any] = field(default_factory=dict)
    """What the first layer that needs it makes for all the others, in this step."""


class Search(Protocol):
    """Chooses the tokens of one batch."""

    result: Any

    def advance(self, logits: Logits) -> Choice | None:
        """Choose the next tokens, or return None if the search has finished."""


class DecodeRequest(NamedTuple):
    """A batch to decode. Picklable."""

    data: Any
    """The prompts, in the form of a chunk's data, with a `pin_memory` method."""
    search: Callable[[str], Search]
    """Starts the batch's search on a device."""


class Capacity(NamedTuple):
    """How much a lane, or a whole pipeline, can decode at once."""

    in_flight: int
    """Batches that keep a replica busy."""
    spare_tokens: float
    """Cached tokens that fit in the memory which training leaves free between updates."""
    gpus: tuple[tuple[Footprint, float], ...] = ()
    """For each lane on a GPU: what it needs, and the bytes that are free beside its weights."""

    @staticmethod
    def of(parts: Sequence["Capacity"], lanes: int) -> "Capacity":
        """Combine the lanes' capacities into the pipeline's."""
        # One more than the lanes, so that they have work while a new batch is encoded.
        in_flight = max(lanes + (lanes > 1), *(part.in_flight for part in parts))
        gpus = tuple(gpu for part in parts for gpu in part.gpus)
        return Capacity(in_flight, min(part.spare_tokens for part in parts), gpus)


class LaneDecoder:
    """One lane's part in decoding some requests."""

    def __init__(self, lane: Lane, requests: Mapping[int, DecodeRequest], context: Context) -> None:
        self._lane, self._requests, self._context = lane, requests, context
        self._queue, self._results = iter(requests), dict[int, Any]()
        plan, modules = lane.plan, lane.modules
        self._has_search = lane.index == plan.lane_of[-1]
        self._stepping_lanes = {
            plan.lane_of[stage]
            for stage, indices in enumerate(plan.stages)
            if any(lane.blocks[index].per_token for index in indices)
        }
        per_token = {block.name for block in lane.blocks if block.per_token} & modules.keys()
        blocks = [*lane.blocks[:-1], lane.blocks[-1]._replace(writes=("logits",))]
        prefills = {**modules, **{name: modules[name].prefill for name in per_token}}
        self._prefill_stages = self._make_stages(blocks, prefills)
        steps = {name: modules[name].step for name in per_token}
        self._step_stages = self._make_stages(_wire_for_steps(blocks), steps)

    def run(self, in_flight: int, threads: int) -> dict[int, Any]:
        """Decode all requests. The lane that has the search returns each one's result."""
        streams = [self._serve(stream) for stream in range(min(in_flight, len(self._requests)))]
        threads = min(threads, len(streams))
        shares = [partial(self._interleave, streams[first::threads]) for first in range(threads)]
        with cached_child_lookups(self._lane.modules.values()):
            run_in_threads(shares, on_failure=self._lane.link.mailbox.abort)
        return self._results

    @torch.no_grad()
    def _interleave(self, coroutines: Iterable[Coroutine]) -> None:
        """Resume whichever coroutine's message arrives, until all have ended."""
        waiting = {next(coroutine): coroutine for coroutine in coroutines}
        while waiting:
            key, message = self._lane.link.take_any(waiting)
            coroutine = waiting.pop(key)
            try:
                waiting[coroutine.send(message)] = coroutine
            except StopIteration:
                continue

    def _serve(self, stream: int) -> Coroutine:
        """Decode one batch after another, as the lane with the search hands them out."""
        for turn in count():
            key = "batch", stream, turn
            if self._has_search:
                self._send_to(range(len(self._lane.plan.places)), key, next(self._queue, None))
            if (batch := (yield key)) is None:
                return
            yield from self._decode(batch)

    def _decode(self, batch: int) -> Coroutine:
        """Run the prefill of one batch, and then its steps."""
        lane, request = self._lane, self._requests[batch]
        if lane.device != "cpu":
            request.data.pin_memory()  # A copy from other memory would wait for the device.
        data = request.data.to(lane.device, non_blocking=True)
        context = replace(self._context, data=data, is_decoding=True, caches={})
        outputs = yield from self._run_stages(self._prefill_stages, (batch, "prefill"), context)
        if not self._step_stages:
            return
        search = request.search(lane.device) if self._has_search else None
        for number in count():
            if search:
                with lane.track_pass(self._step_stages[-1], "the search"):
                    choice = search.advance(outputs["logits"])
                self._results[batch] = search.result
                self._send_to(self._stepping_lanes, ("step", batch, number), choice)
            if (choice := (yield "step", batch, number)) is None:
                return
            context = replace(context, data=choice.to(lane.device))
            outputs = yield from self._run_stages(self._step_stages, (batch, number), context)

    def _run_stages(self, stages: Sequence[Stage], tag: Hashable, context: Context) -> Coroutine:
        """Run this lane's stages once, each when its inputs come. Return the last outputs."""
        outputs: Values = {}
        for stage in stages:
            inputs = {}
            for route in stage.incoming:
                inputs[route.name] = yield route, tag
            with self._lane.track_pass(stage, "decoding"):
                outputs = stage.infer(context, inputs)
            for route in stage.outgoing:
                self._lane.send(route.target, (route, tag), outputs[route.name])
        return outputs

    def _send_to(self, lanes: Iterable[int], key: Hashable, message: Any) -> None:
        for lane in lanes:
            self._lane.link.put(lane, key, message)

    def _make_stages(self, blocks: Sequence[Block], calls: Mapping[str, Any]) -> list[Stage]:
        """Return this lane's stages for blocks that are wired anew, but for those with no call."""
        lane, whole = self._lane, self._lane.plan
        plan = make_plan(blocks, whole.balance, [whole.places[n] for n in whole.lane_of])
        stages = [Stage(plan, index, blocks, calls, lane.clock) for index in lane.stages]
        return [stage for stage in stages if stage.calls]


def _wire_for_steps(blocks: Sequence[Block]) -> list[Block]:
    """Return the blocks with only the reads and writes that change from token to token."""
    wired, changing = [], set[str]()
    for block in blocks:
        if block.per_token:
            wired.append(block._replace(reads=tuple(n for n in block.reads if n in changing)))
            changing.update(block.writes)
        else:
            wired.append(block._replace(reads=(), writes=()))
            changing.difference_update(block.writes)
    return wired
