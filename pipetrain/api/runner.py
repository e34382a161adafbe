"""Runs the chunks of one call through the lanes, on modules that the caller owns."""

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from pipetrain.api.copies import LaneCopies, find_owners, return_gradients
from pipetrain.api.losses import Loss
from pipetrain.backends.streams.threads import LaneThreads
from pipetrain.errors import RunError
from pipetrain.models.custom.buffers import BatchNormStatistics
from pipetrain.models.custom.wrapper import BlockWrapper, ModelIO, wire_blocks, wrap_blocks
from pipetrain.planning.blocks import Block, derive_seed
from pipetrain.planning.placement import Place
from pipetrain.planning.plan import make_plan
from pipetrain.planning.schedule import FORWARD_ONLY, make_schedule
from pipetrain.runtime.context import Context
from pipetrain.runtime.cores import borrow_cores, usable_cores
from pipetrain.runtime.job import Chunk
from pipetrain.runtime.lane import Lane, Round
from pipetrain.runtime.values import map_tensors

_RESULT = "result"


@dataclass(frozen=True)
class Feed:
    """A chunk's data: its inputs by name and, in training, its target and loss function."""

    inputs: Mapping[str, Any]
    target: Any = None
    loss: Loss | None = None

    def to(self, device: str, non_blocking: bool = False) -> "Feed":
        return replace(self, inputs=map_tensors(lambda tensor: tensor.to(device), self.inputs))

    def input(self, name: str) -> Any:
        return self.inputs[name]

    def finish(self, output: Any) -> Any:
        """Return the last block's output, or in training its loss."""
        return output if self.loss is None else self.loss(output, self.target)


FEED_IO = ModelIO(Feed.input, Feed.finish, (_RESULT,))


class Runner:
    """Holds a Pipeline's plan and the threads of its lanes."""

    def __init__(
        self, blocks: Sequence[Block], balance: Sequence[int], places: Sequence[Place]
    ) -> None:
        self.wirings = wire_blocks(blocks)
        # Without their builders, which would keep a replaced module alive and may not pickle.
        self._blocks = [
            b._replace(module=nn.Module, shapes=None) for b in wrap_blocks(blocks, FEED_IO)
        ]
        self.plan = plan = make_plan(self._blocks, balance, places)
        self.lanes = [plan.lane_of[s] for s, stage in enumerate(plan.stages) for _ in stage]
        """The lane of each block."""
        self.devices = [plan.places[lane].device for lane in self.lanes]
        self._threads: LaneThreads | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave the threads out, so that a copy starts threads of its own."""
        return {**vars(self), "_threads": None}

    def run(
        self,
        modules: Sequence[nn.Module],
        feeds: Sequence[Feed],
        style: str = FORWARD_ONLY,
        recompute: str = "never",
        trial: bool = False,
    ) -> list[Any]:
        """Return each chunk's result. Unless `style` is FORWARD_ONLY, add gradients to `.grad`.

        `style` names the schedule. A `trial` changes neither buffers nor the caller's generator.
        """
        plan = self.plan
        owners, sharers = find_owners(modules, self.lanes)
        copies = [LaneCopies(lane, place.device, owners) for lane, place in enumerate(plan.places)]
        statistics = [BatchNormStatistics() for _ in modules]
        seeded = style != FORWARD_ONLY or any(module.training for module in modules)
        wrappers = {}
        for index, (module, wiring) in enumerate(zip(modules, self.wirings, strict=True)):
            if index in sharers:
                module = copies[self.lanes[index]].module(module)
            wrappers[wiring.name] = BlockWrapper(module, wiring, FEED_IO, statistics[index])
            wrappers[wiring.name].training = seeded  # `train()` would overrule the user's modes.

        # From the caller's generator, so that `torch.manual_seed` repeats a run.
        seed = int(torch.randint(1 << 62, (), device="cpu")) if seeded and not trial else 0
        chunks = [
            self._lane_chunks(feeds, lane, copied, seed) for lane, copied in enumerate(copies)
        ]
        schedule = make_schedule(plan, len(feeds), style, recompute)
        context = Context(dtype=autocast_dtype(plan.places), recomputing=trial)
        threads = self._ensure_threads()
        cores = usable_cores() if plan.places[0].kind == "cpu" else 0

        def work(index: int) -> list[Any]:
            """Run one lane's part of the schedule, in its thread."""
            lane = Lane(plan, index, self._blocks, wrappers, threads.links[index])
            round = Round(schedule[index], chunks[index], context)
            if index != plan.lane_of[0] or len(round.actions) < 2:
                return lane.run(round)
            # Every other lane waits for this one's first pass, and has finished before its last.
            first, *middle, last = round.actions
            with borrow_cores(cores):
                lane.run(round, [first])
            lane.run(round, middle)
            with borrow_cores(0 if style == FORWARD_ONLY else cores):
                return lane.run(round, [last])

        try:
            results = threads.run(work)[plan.lane_of[-1]]
        except BaseException as error:
            self._threads = None  # A lane may still be in a long operator.
            threads.close()
            # Running out of memory is torch's error here, without the launcher's advice.
            if isinstance(error, RunError) and error.__cause__:
                error.__cause__.add_note(str(error).splitlines()[0])
                raise error.__cause__ from None
            raise
        finally:
            threads.synchronize_caller()
        return_gradients(copies)
        originals = {
            clone: module for copied in copies for clone, module in copied.originals.items()
        }
        for seen in statistics:
            seen.commit(lambda norm: originals.get(norm, norm))
        return [result[_RESULT] for result in results]

    def _lane_chunks(
        self, feeds: Sequence[Feed], lane: int, copies: LaneCopies, seed: int
    ) -> list[Chunk]:
        """Make a lane's chunks, with the inputs that it reads, and the target if it needs it."""
        wirings = [
            wiring for wiring, at in zip(self.wirings, self.lanes, strict=True) if at == lane
        ]
        names = sorted({name for wiring in wirings for name in wiring.model_inputs})
        chunks = []
        for index, feed in enumerate(feeds):
            inputs = map_tensors(copies.tensor, {name: feed.inputs[name] for name in names})
            target = map_tensors(copies.tensor, feed.target) if wirings[-1].is_last else None
            chunks.append(Chunk(Feed(inputs, target, feed.loss), derive_seed(seed, index)))
        return chunks

    def _ensure_threads(self) -> LaneThreads:
        """Return the lanes' threads, starting them on first use."""
        if self._threads is None:
            self._threads = LaneThreads(self.plan.places, timeout=math.inf)
            weakref.finalize(self, self._threads.close)
        return self._threads


def autocast_dtype(places: Sequence[Place]) -> torch.dtype | None:
    """Return the caller's autocast type, which the threads of the lanes do not inherit."""
    kinds = [place.kind for place in places if torch.is_autocast_enabled(place.kind)]
    return torch.get_autocast_dtype(kinds[0]) if kinds else None
