"""The engine that drives a worker for each lane over RPC."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from pipetrain.backends.rpc import server
from pipetrain.backends.rpc.processes import START_TIMEOUT, Processes
from pipetrain.runtime.cores import lane_cores
from pipetrain.runtime.driver import Driver
from pipetrain.runtime.engine import Job
from pipetrain.runtime.weights import MOMENTS, Weights


class RpcEngine(Driver):
    """torch allows a process one RPC group, so only one of these can be open at a time."""

    def __init__(self, job: Job) -> None:
        self.job, places = job, job.plan.places
        self._lanes = range(len(places))
        cores = lane_cores(places)
        self._processes = processes = Processes(places, job.timeout)
        orders = {lane: (job, processes.ranks, cores[lane]) for lane in self._lanes}
        self._names = processes.run(server.build, orders, max(job.timeout, START_TIMEOUT))
        self.call("equalise_ties")

    def call(self, method: str, *args: Any) -> list[Any]:
        orders = dict.fromkeys(self._lanes, (method, *args))
        return self._processes.run(server.call, orders, self.job.timeout)

    def load(self, state: Mapping[str, Tensor]) -> None:
        """A lane at a time, so that the driver never reads more than one lane's share."""
        for lane, names in enumerate(self._names):
            keys = [f"{kind}/{name}" for kind in ("model", *MOMENTS) for name in names]
            own = {key: state[key].detach().cpu() for key in keys if key in state}
            self._processes.run(server.call, {lane: ("load", own)}, self.job.timeout)

    def modules(self) -> dict[str, nn.Module]:
        """A copy of the whole model in the driver, with each block on its lane's device."""
        job, state = self.job, self.state(optimizer=False)
        blocks, modules = job.make_blocks(), {}
        for lane in self._lanes:
            weights = Weights(blocks, job.plan, lane, job.seed)
            weights.load(state)
            modules.update(weights.modules)
        return {block.name: modules[block.name] for block in blocks}

    def close(self) -> None:
        self._processes.close()
