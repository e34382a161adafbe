"""Times a piece of work in the conditions that a lane would give it."""

import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import TypeVar

import torch

from pipetrain.planning.placement import Place
from pipetrain.runtime.cores import set_thread_count, set_up_lane_thread

T = TypeVar("T")
TimedWork = Callable[[], Iterator[None]]
"""Work that yields at the end of each of its parts."""

_SECONDS = 0.4  # For which short work is repeated. A shared machine drifts over shorter times.
_MOST_ROUNDS = 25


@dataclass(frozen=True)
class Bench:
    """Runs and times work as a lane would. One bench stands for all lanes with its hardware."""

    place: Place
    threads: int = 1
    at_once: int = 1
    """Lanes that work at once. CPU lanes slow each other: they share caches and the GIL."""

    def run(self, *tasks: Callable[[], T]) -> list[T]:
        """Run all the tasks at once, each in a thread that is set up as a lane's is."""

        def as_lane(task: Callable[[], T]) -> T:
            set_up_lane_thread(self.threads, self.place.device)
            return task()

        before = torch.get_num_threads()
        try:
            with ThreadPoolExecutor(len(tasks)) as pool:
                return list(pool.map(as_lane, tasks))
        finally:
            set_thread_count(
                before
            )  # A new thread starts from the last setting that any thread made.

    def time(self, tasks: Sequence[TimedWork]) -> tuple[list[float], list[float]]:
        """Return each part's median time, and the host's share of it. Each task gets a thread."""
        start, enough = threading.Barrier(len(tasks)), threading.Event()

        def repeat(task: TimedWork) -> list[list[tuple[float, float]]]:
            """Time a task again and again, and drop the first round if there are others."""
            start.wait()
            rounds: list[list[tuple[float, float]]] = []
            deadline = perf_counter() + _SECONDS
            try:
                while not rounds or not enough.is_set():
                    rounds.append(self._time_parts(task))
                    if perf_counter() > deadline or len(rounds) == _MOST_ROUNDS:
                        break
            finally:
                enough.set()  # The others would go on alone, and so too fast.
            return rounds[1:] or rounds

        rounds_by_task = self.run(*(partial(repeat, task) for task in tasks))
        parts = list(zip(*(times for rounds in rounds_by_task for times in rounds), strict=True))
        whole, host = ([statistics.median(t[i] for t in part) for part in parts] for i in (0, 1))
        return whole, host

    def _time_parts(self, task: TimedWork) -> list[tuple[float, float]]:
        """Run a task once, and return each part's whole time and the time until it was launched."""
        times, start = [], perf_counter()
        for _ in task():
            launched = perf_counter()
            if self.place.kind == "cuda":
                torch.cuda.synchronize(self.place.device)
            times.append((perf_counter() - start, launched - start))
            start = perf_counter()
        return times
