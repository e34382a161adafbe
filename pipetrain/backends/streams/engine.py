"""The engine that drives a worker in each lane's thread."""

from typing import Any

from pipetrain.backends.pinning import PinningWorker
from pipetrain.backends.streams.devices import Devices
from pipetrain.backends.streams.threads import LaneThreads
from pipetrain.backends.watchdog import Heartbeat
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.job import Job
from pipetrain.runtime.worker import Worker, WorkerCall


class StreamsEngine(Engine):
    """Runs each lane in a thread. A lane's weights stay on its stream, so steps need no fence."""

    def __init__(self, job: Job, devices: Devices | None = None) -> None:
        self.job = job
        self._threads = threads = LaneThreads(job.plan.places, job.timeout, devices)
        try:
            self.workers = threads.run(lambda lane: PinningWorker(job, lane, threads.links[lane]))
            self.call(Worker.broadcast_tied_weights)
        except BaseException:
            self.close()
            raise

    def _dispatch(self, call: WorkerCall) -> list[Any]:
        return self._threads.run(
            lambda lane: call.run(self.workers[lane]),
            heartbeat=lambda lane: Heartbeat.of(self.workers[lane].lane),
        )

    def _dispatch_to(self, lane: int, call: WorkerCall) -> Any:
        return self._threads.run(lambda _: call.run(self.workers[lane]), lanes=[lane])[0]

    def close(self) -> None:
        self._threads.close()
