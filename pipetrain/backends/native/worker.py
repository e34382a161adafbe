"""A rank's worker: the common one, over process groups and torch's pipelining."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pipetrain.backends.native.link import RankLink
from pipetrain.backends.native.rehearsal import rehearse
from pipetrain.backends.native.relay import Borders, Relay
from pipetrain.backends.native.team import NEVER, RankTeam
from pipetrain.backends.native.torch_schedule import TorchSchedule, Transport
from pipetrain.backends.watchdog import Activity
from pipetrain.planning.schedule import FORWARD_ONLY, make_schedule
from pipetrain.runtime.decoding import Request
from pipetrain.runtime.groups import Groups, tie_group
from pipetrain.runtime.job import Job
from pipetrain.runtime.lane import Round
from pipetrain.runtime.stage import Values
from pipetrain.runtime.worker import Worker

REPLICAS = "replicas"
"""The name of the group of ranks that serve the same lane."""


class RankGroup:
    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self._device = group, device

    def sum_(self, tensor: Tensor) -> None:
        self._together(partial(dist.all_reduce, group=self._group), tensor)

    def follow_first_(self, tensor: Tensor) -> None:
        self._together(partial(dist.broadcast, group=self._group, group_src=0), tensor)

    def _together(self, collective: Any, tensor: Tensor) -> None:
        moved = tensor.to(self._device).contiguous()
        collective(moved)
        if moved is not tensor:
            tensor.copy_(moved)


class RankWorker(Worker):
    # torch keeps what it has sent until its schedule ends, so a longer one needs more memory.
    joins_batches = False

    def __init__(self, job: Job, team: RankTeam) -> None:
        places, lanes = job.plan.places, len(job.plan.places)
        replica, lane = divmod(team.rank, lanes)
        on_gpus = all(place.kind == "cuda" for place in places) and dist.is_nccl_available()
        self._team, self._device = team, torch.device(places[lane].device if on_gpus else "cpu")
        self._process_groups: list[Any] = []
        borders = Borders(job.plan, job.make_blocks())

        firsts = range(0, team.size, lanes)
        pipelines = [range(first, first + lanes) for first in firsts]
        self.link = RankLink(self._connect(pipelines, torch.device("cpu")), places[lane].device)
        group = self._connect(pipelines, self._device)
        self._transport = Transport(group, self._device, borders, self.link)
        rehearse(job.plan, lane, self._transport, job.schedule)
        named = {
            tie_group(tie): [[first + member for member in tie.lanes] for first in firsts]
            for tie in job.plan.ties
            if len(tie.lanes) > 1
        }
        if job.replicas > 1:
            named[REPLICAS] = [[*range(member, team.size, lanes)] for member in range(lanes)]
        groups = Groups()
        for name, teams in named.items():
            if (group := self._connect(teams, self._device)) is not None:
                groups.declare(name, partial(RankGroup, group, self._device))

        with team.monitor.doing(Activity.COMPUTING):
            super().__init__(job, lane, self.link, groups, replica)
        self._relays = [Relay(self.lane, index) for index in self.lane.stages]
        self._schedules: dict[tuple[int, str], TorchSchedule] = {}

    def run_round(self, round: Round, style: str) -> list[Values]:
        if count := len(round.chunks):
            style = "gpipe" if style == FORWARD_ONLY else style
            if (count, style) not in self._schedules:
                order = make_schedule(self.job.plan, count, style, self.job.recompute)
                made = TorchSchedule(self._relays, self._transport, order, count)
                self._schedules[count, style] = made
            self._schedules[count, style].run(round)
        return round.results

    def sum_gradients(self) -> None:
        # Replicas first: their sum rounds by position in the buffer, and tied copies would drift.
        if self.job.replicas > 1:
            assert self.weights.flat_gradient is not None
            self.groups[REPLICAS].sum_(self.weights.flat_gradient)
        super().sum_gradients()

    def decode(self, requests: Sequence[Request], in_flight: int) -> dict[int, Any]:
        with self.link.listening():
            return super().decode(requests, in_flight)

    def finish_loading(self) -> None:
        """Only the first replica has been given the tensors."""
        if self.job.replicas > 1:
            replicas: Any = self.groups[REPLICAS]
            for key in self.inventory().held():
                with self._team.talking():
                    replicas.follow_first_(self.weights.stored(key))
        super().finish_loading()

    def close(self) -> None:
        self._schedules.clear()
        self.link.close()
        while self._process_groups:
            dist.destroy_process_group(self._process_groups.pop())

    def _connect(self, teams: Sequence[Sequence[int]], device: torch.device) -> Any:
        """This rank's group, if it is in one. torch has every rank make every group."""
        backend = "nccl" if device.type == "cuda" else "gloo"
        own = None
        for ranks in teams:
            group = dist.new_group(list(ranks), timeout=NEVER, backend=backend)
            if self._team.rank in ranks:
                own = group
                self._process_groups.append(group)
        if own is not None:
            # NCCL connects on first use, and needs every member for that.
            dist.all_reduce(torch.zeros(1, device=device), group=own)
        return own
