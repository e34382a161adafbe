"""Dividing the CPU among lanes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Thread

import joblib
import torch

from pipetrain.planning.placement import Place


def usable_cores() -> int:
    """Within the affinity mask, a container's quota and OMP_NUM_THREADS."""
    return max(1, min(torch.get_num_threads(), joblib.cpu_count()))


def usable_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def share_of(cores: int, lanes: int, lane: int) -> int:
    return max(1, cores // lanes + (lane < cores % lanes))


def lane_cores(places: Sequence[Place]) -> list[int]:
    """The CPU lanes divide the cores, and a GPU lane needs one."""
    on_cpu, cores = [place for place in places if place.kind == "cpu"], usable_cores()
    return [share_of(cores, len(on_cpu), on_cpu.index(p)) if p in on_cpu else 1 for p in places]


def use_threads(count: int) -> None:
    """Set the intra-op threads of the calling thread alone."""
    torch.get_num_threads()  # Until a thread has asked, it follows any thread's setting.
    torch.set_num_threads(count)


@contextmanager
def borrowing(cores: int) -> Iterator[None]:
    """Meanwhile the calling thread has so many, if that is more than its own."""
    own = torch.get_num_threads()
    use_threads(max(own, cores))
    try:
        yield
    finally:
        use_threads(own)


def become_lane(cores: int, device: str = "cpu") -> None:
    """Set the calling thread up to do a lane's work."""
    use_threads(cores)
    # Otherwise torch runs the backward passes of all lanes on one GPU in one thread of its own.
    torch.autograd.set_multithreading_enabled(False)
    if device != "cpu":
        torch.cuda.set_device(device)


def side_by_side(works: Sequence[Callable[[], object]], on_failure: Callable[[], object]) -> None:
    """Do each in a thread, with a share of the caller's cores, and raise the first failure.

    `on_failure` must wake those that wait for something.
    """
    if len(works) == 1:
        works[0]()
        return
    own, errors = torch.get_num_threads(), list[BaseException]()

    def attempt(work: Callable[[], object]) -> None:
        try:
            use_threads(max(1, own // len(works)))
            work()
        except BaseException as error:
            errors.append(error)
            on_failure()

    # Daemons, so that a frozen one cannot keep the process alive.
    threads = [Thread(target=attempt, args=(work,), daemon=True) for work in works]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    use_threads(own)  # A new thread starts from the last setting that any thread made.
    if errors:
        raise errors[0]
