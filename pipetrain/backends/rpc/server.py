"""A worker process: a thread for each of its lanes, and the functions that the driver calls."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from torch.distributed import rpc

from pipetrain.backends.failures import picklable_error
from pipetrain.backends.pinning import PinningWorker
from pipetrain.backends.rpc.link import RpcLink
from pipetrain.backends.rpc.network import DRIVER, connect_to, stop_listening
from pipetrain.backends.watchdog import Heartbeat
from pipetrain.errors import RunError
from pipetrain.runtime.cores import set_up_lane_thread
from pipetrain.runtime.job import Job
from pipetrain.runtime.worker import Worker, WorkerCall
from pipetrain.system.parent_process import exit_with_parent

_threads: dict[int, ThreadPoolExecutor] = {}
_workers: dict[int, Worker] = {}


@dataclass(frozen=True)
class Failure:
    """An error returned as a value. RPC would print it, and rebuild it from a garbled message."""

    error: BaseException


def main() -> None:
    """Join the driver's group, and serve its calls until it ends."""
    group, rank, announce = pickle.load(sys.stdin.buffer)
    watch = exit_with_parent(sys.stdin.fileno(), group.folder, lambda: os._exit(1))
    try:
        group.join(rank)
        rpc.rpc_sync(DRIVER, announce, (rank,))
    except Exception:
        traceback.print_exc()
        os._exit(1)
    watch.join()


def connect(lane: int, ranks: Sequence[int]) -> None:
    """Connect the process of a lane to these ranks."""
    connect_to(ranks)


def close_group(lane: int) -> Failure | None:
    """Have the process of a lane stop listening."""
    try:
        stop_listening()
    except RunError as error:
        return Failure(error)
    return None


def build(lane: int, job: Job, ranks: Sequence[int], cores: int) -> Any:
    """Start a lane's thread, and build its worker there."""
    place = job.plan.places[lane]

    def work() -> None:
        set_up_lane_thread(cores, place.device)
        _workers[lane] = PinningWorker(job, lane, RpcLink(ranks, lane, place.device))

    _threads[lane] = ThreadPoolExecutor(1, str(place))
    return _attempt(lane, work)


def call(lane: int, worker_call: WorkerCall) -> Any:
    """Run a call on a lane's worker, in that lane's thread."""
    return _attempt(lane, worker_call.run, _workers[lane])


def heartbeats() -> dict[int, Heartbeat]:
    """Return the state of each lane in this process, for the driver's watchdog."""
    return {lane: Heartbeat.of(worker.lane) for lane, worker in list(_workers.items())}


def _attempt(lane: int, work: Callable[..., Any], *args: Any) -> Any:
    """Run `work` in a lane's thread, and return its result or a Failure with its traceback."""
    future = _threads[lane].submit(work, *args)
    error = future.exception()
    if error is None:
        return future.result()
    shown = "".join(traceback.format_exception(error))
    error = picklable_error(error)
    error.__notes__ = [f"\nIn the worker process:\n{shown}"]
    return Failure(error)
