"""The engine as one rank sees it. Every rank makes the same calls and gets the same totals."""

import sys
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipetrain.backends.native.seating import Seat, assign_gpus, threads_of
from pipetrain.backends.native.team import RankTeam
from pipetrain.backends.native.watchdog import Activity
from pipetrain.backends.native.worker import RankWorker
from pipetrain.errors import UserError
from pipetrain.runtime.cores import use_threads
from pipetrain.runtime.engine import AdamStep, Batch, Job, Totals
from pipetrain.runtime.stage import blame
from pipetrain.runtime.weights import build_modules, named_tensors


class NativeEngine:
    def __init__(self, job: Job, team: RankTeam) -> None:
        lanes = len(job.plan.places)
        if team.size != lanes * job.replicas:
            raise UserError(
                f"{team.size} rank(s) were started, but {lanes} lane(s) times {job.replicas} "
                f"replica(s) need {lanes * job.replicas}.\n  Start one rank for each lane of each "
                "replica, or change --pipeline-devices or --data-parallel."
            )
        self._team, self._replica = team, team.rank // lanes
        self._job = job = _take_seat(job, team)
        with self._team.talking():
            self.worker = RankWorker(job, team)
            self.worker.equalise_ties()

    def accumulate(self, batches: Sequence[Batch], loss_scale: float = 1.0) -> Totals:
        with self._team.talking():
            part = self.worker.accumulate(self._own(batches), loss_scale)
            # Every replica now has the same gradient, and it counts once.
            part = replace(part, squared_norm=0.0) if self._replica else part
            return Totals.of(self._team.gather(part))

    def step(self, adam: AdamStep) -> None:
        with self._team.watchdog.doing(Activity.COMPUTING):
            self.worker.step(adam)

    def evaluate(self, batches: Sequence[Batch]) -> Mapping[str, float]:
        with self._team.talking():
            return Totals.of(self._team.gather(self.worker.evaluate(self._own(batches)))).results

    def state(self, optimizer: bool = True) -> dict[str, Tensor]:
        team = self._team
        with self._team.talking():
            state = {} if self._replica else self.worker.state(optimizer)
            layouts = team.gather({key: (t.shape, t.dtype) for key, t in state.items()})
            if not team.is_leader:
                for tensor in state.values():
                    with team.talking():
                        dist.send(tensor.contiguous(), 0)
                return {}
            for rank, layout in enumerate(layouts[1:], 1):
                for key, (shape, dtype) in layout.items():
                    state[key] = torch.empty(shape, dtype=dtype)
                    with team.talking():
                        dist.recv(state[key], rank)
            return state

    def load(self, state: Mapping[str, Tensor]) -> None:
        with self._team.watchdog.doing(Activity.COMPUTING):
            self.worker.load(state)

    def modules(self) -> dict[str, nn.Module]:
        """The leader's own modules and copies of the rest, all on its device."""
        job, weights = self._job, self.worker.weights
        state = self.state(optimizer=False) if len(job.plan.places) > 1 else {}
        if not self._team.is_leader:
            return {}
        others = [block for block in job.make_blocks() if block.name not in weights.modules]
        with self._team.deciding(), blame("rank 0", "gathering the model"), torch.no_grad():
            copies = build_modules(others, job.seed, weights.device)
            for name, tensor in named_tensors(copies, job.plan).items():
                tensor.copy_(state[f"model/{name}"])
        return weights.modules | copies

    def parameter_counts(self) -> list[int]:
        counts = ChainMap(*self._team.gather(self.worker.parameter_counts()))
        return [counts[stage] for stage in sorted(counts)]

    def close(self) -> None:
        # After a failure, closing a group would wait for its work or hide the cause from others.
        if sys.exception() is None:
            self.worker.close()

    def _own(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        return batches[self._replica :: self._job.replicas]


def _take_seat(job: Job, team: RankTeam) -> Job:
    """The job with this rank's lane on its local GPU."""
    places = list(job.plan.places)
    seats = team.gather(Seat.here(any(place.kind == "cuda" for place in places)))
    use_threads(threads_of(team.rank, seats, team.cores))
    gpu = assign_gpus(places, seats)[team.rank]
    if gpu is not None:
        lane = team.rank % len(places)
        places[lane] = replace(places[lane], gpu=gpu)
        torch.cuda.set_device(gpu)
    return replace(job, plan=replace(job.plan, places=tuple(places)))
