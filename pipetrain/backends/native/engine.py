"""The engine as one rank sees it. Every rank makes the same calls and gets the same results."""

import sys
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

import torch

from pipetrain.backends.failures import is_communication_error
from pipetrain.backends.gpus import check_kernels
from pipetrain.backends.native.hardware import Hardware, assign_gpus, count_rank_threads
from pipetrain.backends.native.team import RankTeam
from pipetrain.backends.native.wire import MalformedMessage
from pipetrain.backends.native.worker import RankWorker
from pipetrain.backends.watchdog import Activity
from pipetrain.errors import UserError
from pipetrain.runtime.cores import set_thread_count
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.job import Job
from pipetrain.runtime.optimizer import OptimizerStep
from pipetrain.runtime.worker import Worker, WorkerCall

T = TypeVar("T")


class NativeEngine(Engine):
    """Runs this rank's worker, and gathers the results of all ranks."""

    def __init__(self, job: Job, team: RankTeam) -> None:
        lanes = len(job.plan.places)
        if team.size != lanes * job.replicas:
            raise UserError(
                f"{team.size} rank(s) were started, but {lanes} lane(s) times {job.replicas} "
                f"replica(s) need {lanes * job.replicas}.\n  Start one rank for each lane of each "
                "replica, or change --pipeline-devices or --data-parallel."
            )
        self._team, self.job = team, _claim_hardware(job, team)
        with team.communicate():
            self.worker = RankWorker(self.job, team)
            self.worker.broadcast_tied_weights()
        team.monitor.lane = self.worker.lane

    def _dispatch(self, call: WorkerCall) -> list[Any]:
        with self._team.communicate():
            return self._team.gather(call.run(self.worker))

    def step(self, step: OptimizerStep) -> None:
        """Step this rank's weights. There is no result, so no rank waits for the others."""
        with self._team.monitor.report_activity(Activity.COMPUTING):
            self.worker.step(step)

    def _dispatch_to(self, lane: int, call: WorkerCall) -> Any:
        if lane == 0:
            return call.run(self.worker)
        self.worker.link.channel.send(lane, call)
        return self.worker.link.channel.receive(lane)

    def run_on_leader(self, work: Callable[[], T]) -> T:
        """Run `work` in the leader, while the first replica's other ranks serve its `call_lane`."""
        team, channel, lanes = self._team, self.worker.link.channel, len(self.job.plan.places)
        outcome: Future[T] = Future()
        with team.communicate():
            if team.is_leader:
                try:
                    with team.monitor.report_activity(Activity.LEADER_WORK):
                        outcome.set_result(work())
                except Exception as error:  # A full disk, say. The others must hear of it.
                    if is_communication_error(error):
                        raise
                    outcome.set_exception(error)
                for lane in range(1, lanes):
                    channel.send(lane, None)
            elif team.rank < lanes:
                while (call := channel.receive(0)) is not None:
                    channel.send(0, _checked(call).run(self.worker))
        return team.run_on_leader(outcome.result)

    def close(self) -> None:
        self._team.monitor.lane = None
        # After a failure, closing a group would wait for its work or hide the cause from others.
        if sys.exception() is None:
            self.worker.close()


def _checked(call: Any) -> WorkerCall:
    """Return the leader's call, if it is of a public method of Worker."""
    if type(call) is not WorkerCall or call.name not in vars(Worker) or call.name.startswith("_"):
        raise MalformedMessage("it is no call that a worker serves")
    return call


def _claim_hardware(job: Job, team: RankTeam) -> Job:
    """Take this rank's cores and GPU, and return the job with its lane on that GPU."""
    places = list(job.plan.places)
    hardware = team.gather(Hardware.detect(any(place.kind == "cuda" for place in places)))
    set_thread_count(count_rank_threads(team.rank, hardware, team.cores))
    gpu = assign_gpus(places, hardware)[team.rank]
    if gpu is not None:
        lane = team.rank % len(places)
        places[lane] = replace(places[lane], gpu=gpu)
        check_kernels([gpu], "add --cpu")
        torch.cuda.set_device(gpu)
    return replace(job, plan=replace(job.plan, places=tuple(places)), cores=team.cores)
