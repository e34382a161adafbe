"""Dividing the CPU among lanes."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import joblib
import torch

from pipetrain.planning.placement import Place


def usable_cores() -> int:
    """Within the affinity mask, a container's quota and OMP_NUM_THREADS."""
    return max(1, min(torch.get_num_threads(), joblib.cpu_count()))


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


def become_lane(cores: int, device: str = "cpu") -> None:
    """Set the calling thread up to do a lane's work."""
    use_threads(cores)
    # Otherwise torch runs the backward passes of all lanes on one GPU in one thread of its own.
    torch.autograd.set_multithreading_enabled(False)
    if device != "cpu":
        torch.cuda.set_device(device)


@contextmanager
def side_by_side(threads: int) -> Iterator[Callable]:
    """A `map` over at most so many threads, which divide the caller's cores."""
    own, cores = torch.get_num_threads(), usable_cores()
    threads = min(threads, cores)
    if threads < 2:
        yield map
        return
    try:
        yield _pool(threads, cores // threads).map
    finally:
        use_threads(own)  # A new thread starts from the last setting that any thread made.


@cache
def _pool(threads: int, cores_each: int) -> ThreadPoolExecutor:
    """Kept, because new threads move to other heaps of glibc's, and memory grows with each."""
    return ThreadPoolExecutor(threads, initializer=use_threads, initargs=(cores_each,))
