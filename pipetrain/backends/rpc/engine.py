"""The engine that drives a worker for each lane over RPC."""

from typing import Any

from pipetrain.backends.rpc import server
from pipetrain.backends.rpc.processes import START_TIMEOUT, WorkerProcesses
from pipetrain.runtime.cores import lane_cores
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.job import Job
from pipetrain.runtime.worker import Worker, WorkerCall


class RpcEngine(Engine):
    """Drives worker processes. torch allows one RPC group, so only one can be open at a time."""

    def __init__(self, job: Job) -> None:
        self.job, places = job, job.plan.places
        self._lanes = range(len(places))
        cores = lane_cores(places)
        self._processes = processes = WorkerProcesses(places, job.timeout)
        orders = {lane: (job, processes.ranks, cores[lane]) for lane in self._lanes}
        processes.run(server.build, orders, max(job.timeout, START_TIMEOUT))
        self.call(Worker.broadcast_tied_weights)

    def _dispatch(self, call: WorkerCall) -> list[Any]:
        orders = dict.fromkeys(self._lanes, (call,))
        return self._processes.run(server.call, orders, self.job.timeout)

    def _dispatch_to(self, lane: int, call: WorkerCall) -> Any:
        return self._processes.run(server.call, {lane: (call,)}, self.job.timeout)[0]

    def close(self) -> None:
        self._processes.close()
