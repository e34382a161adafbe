"""A rank's worker: the common one, over process groups and torch's pipelining."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pipetrain.backends.native.gpu_link import GpuLink
from pipetrain.backends.native.link import RankLink
from pipetrain.backends.native.relay import Borders, Relay
from pipetrain.backends.native.self_test import run_self_test
from pipetrain.backends.native.team import NEVER, RankTeam
from pipetrain.backends.native.torch_schedule import TorchSchedule, Transport
from pipetrain.backends.pinning import PinningWorker
from pipetrain.backends.watchdog import Activity
from pipetrain.planning.schedule import FORWARD_ONLY, make_schedule
from pipetrain.runtime.decoding import DecodeRequest
from pipetrain.runtime.groups import Groups, tie_group
from pipetrain.runtime.job import Job
from pipetrain.runtime.lane import Round
from pipetrain.runtime.stage import Values

REPLICAS = "replicas"
"""The name of the group of ranks that serve the same lane."""


class RankGroup:
    """A Group over a torch process group."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self._device = group, device

    def sum_(self, tensor: Tensor) -> None:
        self._run_collective(partial(dist.all_reduce, group=self._group), tensor)

    def broadcast_(self, tensor: Tensor) -> None:
        """Give every member the first member's tensor."""
        self._run_collective(partial(dist.broadcast, group=self._group, group_src=0), tensor)

    def _run_collective(self, collective: Any, tensor: Tensor) -> None:
        """Run an in-place collective, through a dense copy on the group's device if need be."""
        moved = tensor.to(self._device).contiguous()
        collective(moved)
        if moved is not tensor:
            tensor.copy_(moved)


class RankWorker(PinningWorker):
    """A worker whose rounds run on torch's pipelining, and whose sums use process groups."""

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
        host_group = self._connect(pipelines, torch.device("cpu"))
        group = self._connect(pipelines, self._device)
        self.link: RankLink
        if on_gpus:  # The last stage's lane has the search, and so is an end of most transfers.
            self.link = GpuLink(host_group, group, places[lane], sequencer=job.plan.lane_of[-1])
        else:
            self.link = RankLink(host_group, places[lane].device)
        self._transport = Transport(group, self._device, borders, self.link)
        run_self_test(job.plan, lane, self._transport, job.schedule)
        named = {
            tie_group(tie): [[first + member for member in tie.lanes] for first in firsts]
            for tie in job.plan.ties
            if len(tie.lanes) > 1
        }
        if job.replicas > 1:
            named[REPLICAS] = [[*range(member, team.size, lanes)] for member in range(lanes)]
        groups = Groups()
        for name, rank_lists in named.items():
            if (group := self._connect(rank_lists, self._device)) is not None:
                groups.declare(name, partial(RankGroup, group, self._device))

        with team.monitor.report_activity(Activity.COMPUTING):
            super().__init__(job, lane, self.link, groups, replica)
        self._relays = [Relay(self.lane, index) for index in self.lane.stages]
        self._schedules: dict[tuple[int, str], TorchSchedule] = {}

    def run_round(self, round: Round, style: str) -> list[Values]:
        self.pin_chunks(round)
        if count := len(round.chunks):
            style = "gpipe" if style == FORWARD_ONLY else style
            if (count, style) not in self._schedules:
                order = make_schedule(self.job.plan, count, style, self.job.recompute)
                schedule = TorchSchedule(self._relays, self._transport, order, count)
                self._schedules[count, style] = schedule
            self._schedules[count, style].run(round)
        return round.results

    def sum_gradients(self) -> None:
        """All-reduce the gradients over the replicas, and then those of tied weights."""
        # Replicas first: their sum rounds by position in the buffer, and tied copies would drift.
        if self.job.replicas > 1:
            assert self.weights.flat_gradient is not None
            self.groups[REPLICAS].sum_(self.weights.flat_gradient)
        super().sum_gradients()

    def decode(self, requests: Sequence[DecodeRequest], in_flight: int) -> dict[int, Any]:
        with self.link.listen():
            return super().decode(requests, in_flight)

    def finish_loading(self) -> None:
        """Broadcast the loaded tensors from the first replica, which alone was given them."""
        if self.job.replicas > 1:
            replicas: Any = self.groups[REPLICAS]
            for tensor in self.weights.loaded_tensors():
                with self._team.communicate():
                    replicas.broadcast_(tensor)
        super().finish_loading()

    def close(self) -> None:
        """End the link's thread, and destroy this worker's process groups."""
        self._schedules.clear()
        self.link.close()
        while self._process_groups:
            dist.destroy_process_group(self._process_groups.pop())

    def _connect(self, rank_lists: Sequence[Sequence[int]], device: torch.device) -> Any:
        """Make a process group of each list of ranks, and return this rank's, or None.

        torch has every rank make every group.
        """
        backend = "nccl" if device.type == "cuda" else "gloo"
        joined = None
        for ranks in rank_lists:
            group = dist.new_group(list(ranks), timeout=NEVER, backend=backend)
            if self._team.rank in ranks:
                joined = group
                self._process_groups.append(group)
        if joined is not None:
            # NCCL connects on first use, and needs every member for that.
            dist.all_reduce(torch.zeros(1, device=device), group=joined)
        return joined
