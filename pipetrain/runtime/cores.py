"""Divides the CPU's cores among lanes and threads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Thread

import joblib
import torch

from pipetrain.planning.placement import Place


def usable_cores() -> int:
    """Count the cores within the affinity mask, a container's quota and OMP_NUM_THREADS."""
    return max(1, min(torch.get_num_threads(), joblib.cpu_count()))


def usable_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def core_share(cores: int, lanes: int, lane: int) -> int:
    """Return one lane's share of the cores: at least 1, with the remainder to the first lanes."""
    return max(1, cores // lanes + (lane < cores % lanes))


def lane_cores(places: Sequence[Place]) -> list[int]:
    """Return each lane's thread count. CPU lanes divide the cores, and a GPU lane gets one."""
    on_cpu, cores = [place for place in places if place.kind == "cpu"], usable_cores()
    return [core_share(cores, len(on_cpu), on_cpu.index(p)) if p in on_cpu else 1 for p in places]


def set_thread_count(count: int) -> None:
    """Set the intra-op threads of the calling thread alone."""
    torch.get_num_threads()  # Until a thread has asked, it follows any thread's setting.
    torch.set_num_threads(count)


@contextmanager
def borrow_cores(cores: int) -> Iterator[None]:
    """Raise the calling thread's intra-op threads to at least `cores` for the `with` block."""
    before = torch.get_num_threads()
    set_thread_count(max(before, cores))
    try:
        yield
    finally:
        set_thread_count(before)


def set_up_lane_thread(cores: int, device: str = "cpu") -> None:
    """Set the calling thread up to do a lane's work."""
    set_thread_count(cores)
    # Otherwise torch runs the backward passes of all lanes on one GPU in one thread of its own.
    torch.autograd.set_multithreading_enabled(False)
    if device != "cpu":
        torch.cuda.set_device(device)


def run_in_threads(tasks: Sequence[Callable[[], object]], on_failure: Callable[[], object]) -> None:
    """Run each task in a thread with a share of the caller's cores, and raise the first failure.

    `on_failure` must wake the tasks that are waiting for something.
    """
    if len(tasks) == 1:
        tasks[0]()
        return
    cores, errors = torch.get_num_threads(), list[BaseException]()

    def attempt(task: Callable[[], object]) -> None:
        try:
            set_thread_count(max(1, cores // len(tasks)))
            task()
        except BaseException as error:
            errors.append(error)
            on_failure()

    # Daemons, so that a frozen one cannot keep the process alive.
    threads = [Thread(target=attempt, args=(task,), daemon=True) for task in tasks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    set_thread_count(cores)  # A new thread starts from the last setting that any thread made.
    if errors:
        raise errors[0]
