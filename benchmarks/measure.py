"""What the benchmarks share: running a command on some cores, and summing up repeated runs."""

import contextlib
import json
import os
import platform
import re
import resource
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil

PIPETRAIN = [sys.executable, "-m", "pipetrain"]

_POLL = 0.2  # Seconds. Looking more often would take time from what is measured.

# These switch off what the default recipe would add to the work that is measured.
PLAIN_FINETUNING = [
    *("--bf16=false", "--label-smoothing=0", "--eval-bleu=false", "--validate-first=false"),
]


@dataclass(frozen=True)
class Run:
    seconds: float
    output: str
    """Standard output, then standard error."""
    peak: int
    """The highest sum of the resident bytes of the process and its descendants."""
    peaks: list[int]
    """The highest resident bytes of each of them, in the order they started."""
    own: list[int]
    """The summed resident bytes over time, without mapped files, which the system may drop."""


@dataclass(frozen=True)
class Training(Run):
    rows: list[dict]
    """One `train_inner` row of metrics.jsonl for each update."""

    def wps(self, warmup: int = 1) -> float:
        """Target tokens per second over all updates but the first `warmup`."""
        rows = self.rows[warmup:]
        return sum(row["wpb"] for row in rows) / sum(row["wpb"] / row["wps"] for row in rows)


@dataclass(frozen=True)
class Spread:
    """Of repeated measurements. `f"{spread:.1f}"` gives `2.0 (1.9 to 2.3)`."""

    median: float
    low: float
    high: float

    @staticmethod
    def of(values: Iterable[float]) -> "Spread":
        values = list(values)
        return Spread(statistics.median(values), min(values), max(values))

    def __format__(self, style: str) -> str:
        spread = f" ({self.low:{style}} to {self.high:{style}})" if self.low < self.high else ""
        return f"{self.median:{style}}{spread}"


def run(
    command: Sequence[object],
    cores: int | None = None,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    limit: int | None = None,
) -> Run:
    """Run a command on so many cores, or on all. Its failure ends the benchmark.

    `limit` is the bytes that each of its processes may allocate.
    """
    words, env = list(map(str, command)), {**os.environ, **(env or {})}
    if cores:
        env |= {"OMP_NUM_THREADS": str(cores), "MKL_NUM_THREADS": str(cores)}
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        start, peak, peaks, own = time.perf_counter(), 0, {}, []
        with _pinned(cores):
            process = subprocess.Popen(words, cwd=cwd, env=env, stdout=out, stderr=err)
        if limit:
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (limit, limit))
        ended = os.pidfd_open(process.pid)
        try:
            while not select.select([ended], [], [], _POLL)[0]:
                memory = _memory_of_tree(process.pid)
                peak = max(peak, sum(sizes["VmRSS"] for sizes in memory.values()))
                peaks |= {pid: sizes["VmHWM"] for pid, sizes in memory.items()}
                own.append(sum(sizes["RssAnon"] for sizes in memory.values()))
            seconds = time.perf_counter() - start
        finally:
            os.close(ended)
            process.terminate()
            process.wait()
        out.seek(0)
        err.seek(0)
        output = (out.read() + err.read()).decode(errors="replace")
    if process.returncode:
        sys.exit(f"{output}\nfailed with status {process.returncode}: {' '.join(words)}")
    return Run(seconds, output, peak, list(peaks.values()), own)


def train(
    *flags: object, updates: int, cores: int | None = None, cwd: Path | None = None
) -> Training:
    """`pipetrain train` for so many updates, without validating or saving."""
    with tempfile.TemporaryDirectory(prefix="pipetrain-benchmark-") as folder:
        bare = ["--disable-validation", "--no-save", "--log-interval", 1, "--save-dir", folder]
        done = run([*PIPETRAIN, "train", *flags, *bare, "--max-update", updates], cores, cwd)
        return Training(**vars(done), rows=metrics(Path(folder), "train_inner"))


def metrics(save_dir: Path, event: str) -> list[dict]:
    lines = (save_dir / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    return [row for row in map(json.loads, lines) if row["event"] == event]


def machine() -> str:
    """A line to print above the figures."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"Python {platform.python_version()}, torch {version('torch')}"
    )


@contextlib.contextmanager
def _pinned(cores: int | None) -> Iterator[None]:
    """Processes started meanwhile inherit the cores."""
    allowed = sorted(os.sched_getaffinity(0))
    if cores and cores > len(allowed):
        sys.exit(f"this benchmark needs {cores} cores, but may use only {len(allowed)}")
    os.sched_setaffinity(0, allowed[:cores])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def _memory_of_tree(root: int) -> dict[int, dict[str, int]]:
    """Each process's resident bytes: now, at their highest so far, and without mapped files."""
    memory = {}
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(root).children(recursive=True)
        for pid in [root, *sorted(child.pid for child in children)]:
            with contextlib.suppress(OSError):  # It has just ended.
                status = Path(f"/proc/{pid}/status").read_text()
                if sizes := re.findall(r"(VmRSS|VmHWM|RssAnon):\s*(\d+)", status):
                    memory[pid] = {name: 1024 * int(size) for name, size in sizes}
    return memory
