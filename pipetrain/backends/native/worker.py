"""A rank's worker: the common update, over process groups and torch's pipelining."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pipetrain.backends.native.pipeline import Pipeline, Wire
from pipetrain.backends.native.relay import Pass, Relay, Shapes
from pipetrain.backends.native.team import NEVER, RankTeam
from pipetrain.backends.native.watchdog import Activity
from pipetrain.planning.schedule import FORWARD_ONLY, make_schedule
from pipetrain.runtime.context import Context
from pipetrain.runtime.engine import Batch, Job
from pipetrain.runtime.groups import Groups, tie_group
from pipetrain.runtime.stage import Values
from pipetrain.runtime.worker import Worker

REPLICAS = "replicas"
"""The name of the group of ranks that serve the same lane."""


class RankGroup:
    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self._device = group, device

    def sum_(self, tensor: Tensor) -> None:
        total = tensor.to(self._device)
        dist.all_reduce(total, group=self._group)
        if total is not tensor:
            tensor.copy_(total)


class RankWorker(Worker):
    # torch keeps what it has sent until its schedule ends, so a longer one needs more memory.
    joins_batches = False

    def __init__(self, job: Job, team: RankTeam) -> None:
        places, lanes = job.plan.places, len(job.plan.places)
        lane = team.rank % lanes
        on_gpus = all(place.kind == "cuda" for place in places) and dist.is_nccl_available()
        self._team, self._device = team, torch.device(places[lane].device if on_gpus else "cpu")
        self._process_groups: list[Any] = []
        shapes = Shapes(job.plan, job.make_blocks())

        firsts = range(0, team.size, lanes)
        own = self._connect([range(first, first + lanes) for first in firsts])
        self._wire = Wire(own, self._device, shapes)
        named = {
            tie_group(tie): [[first + member for member in tie.lanes] for first in firsts]
            for tie in job.plan.ties
            if len(tie.lanes) > 1
        }
        if job.replicas > 1:
            named[REPLICAS] = [[*range(member, team.size, lanes)] for member in range(lanes)]
        groups = Groups()
        for name, teams in named.items():
            if (group := self._connect(teams)) is not None:
                groups.declare(name, partial(RankGroup, group, self._device))

        self._computing = partial(team.watchdog.doing, Activity.COMPUTING)
        with self._computing():
            super().__init__(job, lane, None, groups)  # type: ignore[arg-type]
        self._relays = [Relay(self.lane, index, self._computing) for index in self.lane.stages]
        self._pipelines: dict[tuple[int, str], Pipeline] = {}

    def run(self, chunks: Batch, style: str, context: Context) -> list[Values]:
        plan, count = self.job.plan, len(chunks)
        if not count:
            return []
        order = "gpipe" if style == FORWARD_ONLY else style
        if (count, order) not in self._pipelines:
            schedule = make_schedule(plan, count, order, self.job.recompute)
            self._pipelines[count, order] = Pipeline(self._relays, self._wire, schedule, count)
        actions = make_schedule(plan, count, style, self.job.recompute)[self.lane.index]
        run = Pass(chunks, context, frozenset(actions))
        self._pipelines[count, order].run(run)
        return run.results

    def sum_gradients(self) -> None:
        # Replicas first: their sum rounds by position in the buffer, and tied copies would drift.
        if self.job.replicas > 1:
            assert self.weights.flat_gradient is not None
            self.groups[REPLICAS].sum_(self.weights.flat_gradient)
        super().sum_gradients()

    def close(self) -> None:
        self._pipelines.clear()
        while self._process_groups:
            dist.destroy_process_group(self._process_groups.pop())

    def _connect(self, teams: Sequence[Sequence[int]]) -> Any:
        """This rank's group, if it is in one. torch has every rank make every group."""
        backend = "nccl" if self._device.type == "cuda" else "gloo"
        own = None
        for ranks in teams:
            group = dist.new_group(list(ranks), timeout=NEVER, backend=backend)
            if self._team.rank in ranks:
                own = group
                self._process_groups.append(group)
        if own is not None:
            # NCCL connects on first use, and needs every member for that.
            dist.all_reduce(torch.zeros(1, device=self._device), group=own)
        return own
