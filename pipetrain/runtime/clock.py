"""Records when a lane really worked."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from pipetrain.planning.placement import Place
from pipetrain.runtime.memory import peak_memory_bytes


class TraceSpan(NamedTuple):
    """One piece of a lane's work, such as a chunk's forward pass."""

    what: str
    stage: int | None
    chunk: int | None
    start: float
    """Seconds since the Unix epoch, so that the lanes of all processes line up."""
    end: float


@dataclass(frozen=True)
class LaneReport:
    """A lane's work since its last report, which includes the last update's optimiser step."""

    place: str
    busy: float
    """Seconds of work, without the time spent waiting for other lanes."""
    peak_bytes: int
    pool: tuple[str, int, str]
    """The host, process and device that `peak_bytes` describes. Lanes in one pool share an
    allocator, so their memory cannot be told apart."""
    spans: tuple[TraceSpan, ...] = ()


class LaneClock:
    """Times a lane's work. On a GPU it uses CUDA events, so the host never waits."""

    def __init__(self, place: Place) -> None:
        self.enabled = False
        self._place = place
        self._pool = socket.gethostname(), os.getpid(), place.device
        self._epoch = time.time() - time.perf_counter()
        self._spans: list[tuple[str, int | None, int | None, Any, Any]] = []

    def now(self) -> Any:
        """Return the present moment: `perf_counter` on a CPU, or a recorded event on a GPU."""
        if self._place.kind == "cpu":
            return time.perf_counter()
        stream = torch.cuda.current_stream(self._place.device)
        return stream.record_event(torch.cuda.Event(enable_timing=True))

    @contextmanager
    def span(self, what: str, stage: int | None = None, chunk: int | None = None) -> Iterator[None]:
        """Record the time of the `with` block, if the clock is enabled."""
        start = self.now() if self.enabled else None
        yield
        if start is not None:
            self._spans.append((what, stage, chunk, start, self.now()))

    def report(self, last: Any, with_spans: bool) -> LaneReport:
        """Sum up and clear the recorded spans.

        `last` is a moment after every span, which the host has just waited for.
        """
        host = time.perf_counter()

        def seconds(moment: Any) -> float:
            """Convert a moment from `now` to seconds since the Unix epoch."""
            on_cpu = self._place.kind == "cpu"
            return self._epoch + (moment if on_cpu else host - moment.elapsed_time(last) / 1000)

        spans = tuple(
            TraceSpan(str(what), stage, chunk, seconds(start), seconds(end))
            for what, stage, chunk, start, end in self._spans
        )
        self._spans.clear()
        return LaneReport(
            str(self._place),
            sum(span.end - span.start for span in spans),
            peak_memory_bytes(self._place.device),
            self._pool,
            spans if with_spans else (),
        )
