"""The engine that drives a worker in each lane's thread."""

from typing import Any

from torch import nn

from pipetrain.backends.streams.devices import Devices
from pipetrain.backends.streams.threads import LaneThreads
from pipetrain.runtime.driver import Driver
from pipetrain.runtime.engine import Job
from pipetrain.runtime.worker import Worker


class StreamsEngine(Driver):
    """A lane builds, uses and steps its weights on its own stream, so steps need no fence."""

    def __init__(self, job: Job, devices: Devices | None = None) -> None:
        self._threads = threads = LaneThreads(job.plan.places, job.timeout, devices)
        try:
            self.workers = threads.run(lambda lane: Worker(job, lane, threads.links[lane]))
            self.call("equalise_ties")
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *args: Any) -> list[Any]:
        return self._threads.run(
            lambda lane: getattr(self.workers[lane], method)(*args),
            progress=lambda: sum(worker.lane.actions_done for worker in self.workers),
        )

    def modules(self) -> dict[str, nn.Module]:
        """The live modules, each on its own device: nothing is copied or gathered."""
        self._threads.synchronize()
        return {name: m for worker in self.workers for name, m in worker.weights.modules.items()}

    def close(self) -> None:
        self._threads.close()
