"""What the lanes of a real run did: their busy share, their peak memory, and a trace."""

import json
import logging
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pipetrain.planning.costs import format_bytes
from pipetrain.reporting.run_files import TRACE, run_file, write_run_file
from pipetrain.runtime.clock import LaneReport
from pipetrain.system.terminal import on_terminal

log = logging.getLogger(__name__)

_KEPT_UPDATES = 5  # Only the last traced updates are kept, since warming up slows the first.

Lanes = dict[str, LaneReport]
"""One update's reports, by the names of the lanes."""


def name_lanes(reports: Sequence[LaneReport]) -> Lanes:
    """Key the reports by place, and by replica too if a place occurs more than once."""
    replicated = len({report.place for report in reports}) < len(reports)
    seen: Counter[str] = Counter()
    lanes = {}
    for report in reports:
        prefix = f"replica {seen[report.place]} " if replicated else ""
        lanes[prefix + report.place] = report
        seen[report.place] += 1
    return lanes


class LaneUsage:
    """The lanes' busy time and peak memory, over the updates that one log event covers."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._busy: dict[str, float] = {}
        self._latest: Lanes = {}

    def add(self, lanes: Lanes, seconds: float) -> None:
        """Add an update that took `seconds`."""
        self._seconds += seconds
        self._latest = lanes
        for name, report in lanes.items():
            self._busy[name] = self._busy.get(name, 0.0) + report.busy

    def scalars(self) -> dict[str, float]:
        """Return each lane's busy share and peak memory, under TensorBoard's tags."""
        busy = {f"busy/{name}": self._busy_share(name) for name in self._latest}
        return busy | {f"peak_bytes/{name}": r.peak_bytes for name, r in self._latest.items()}

    def __bool__(self) -> bool:
        return bool(self._latest)

    def __str__(self) -> str:
        pools: dict[tuple, list[str]] = {}
        for name, report in self._latest.items():
            pools.setdefault(report.pool, []).append(name)
        peaks = []
        for (*_, device), names in pools.items():
            peak = format_bytes(max(self._latest[name].peak_bytes for name in names))
            what = "whole process" if device == "cpu" else "tensors"
            peaks.append(f"{' + '.join(names)} {peak} ({what})")
        busy = ", ".join(f"{name} {self._busy_share(name):.0%}" for name in self._latest)
        return f"busy {busy} | peak memory {', '.join(peaks)}"

    def _busy_share(self, name: str) -> float:
        return min(1.0, self._busy[name] / self._seconds)


class Trace:
    """A few updates in Chrome's trace format, with a track for each lane."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._updates: deque[tuple[int, Lanes]] = deque(maxlen=_KEPT_UPDATES)

    def add(self, lanes: Lanes, update: int) -> None:
        """Keep a traced update, or write the file when the first untraced one comes."""
        if any(report.spans for report in lanes.values()):
            self._updates.append((update, lanes))
            if not run_file(self._folder, TRACE).exists():  # The run may be killed early.
                self._write_file()
        else:
            self.write()

    def write(self) -> None:
        """Write the kept updates to trace.json, if there are any."""
        if not self._updates:
            return
        first, last = self._updates[0][0], self._updates[-1][0]
        try:
            path = self._write_file()
        finally:
            self._updates.clear()  # A write that has failed is not tried again.
        message = f"wrote {path}, a trace of updates {first} to {last} that Perfetto opens"
        log.info(message, extra=on_terminal(""))

    def _write_file(self) -> Path:
        text = json.dumps({"traceEvents": list(self._events())})
        return write_run_file(self._folder, TRACE, text)

    def _events(self) -> Iterator[dict[str, Any]]:
        """Yield the kept updates as Chrome trace events."""
        first = self._updates[0][1]
        origin = min(span.start for report in first.values() for span in report.spans)
        yield {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "pipetrain"}}
        for track, name in enumerate(first, 1):
            yield {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}}
            for _, lanes in self._updates:
                for what, stage, chunk, start, end in lanes[name].spans:
                    yield {
                        "ph": "X",
                        "name": what if stage is None else f"{what} stage {stage} chunk {chunk}",
                        "cat": what,
                        "pid": 1,
                        "tid": track,
                        # Whole microseconds, so that rounding cannot make neighbours overlap.
                        "ts": (begun := round(1e6 * (start - origin))),
                        "dur": round(1e6 * (end - origin)) - begun,
                    }
