"""Starts the ranks of a run on this host, and sees to it that they all end."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from pipetrain.backends.failures import killed
from pipetrain.backends.native.meeting import FOLDER
from pipetrain.backends.native.watchdog import GRACE, frozen_ranks
from pipetrain.errors import RunError
from pipetrain.runtime.orphans import end_with_parent

_TICK = 0.1
_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


def launch(argv: Sequence[str], ranks: int, timeout: float) -> int:
    """Run `python -m pipetrain ARGV` in every rank, and return the run's exit status."""
    # The ranks look for modules in the working folder only if this process does.
    safe_path = [] if str(Path.cwd()) in sys.path else ["-P"]
    return run_ranks([sys.executable, *safe_path, "-m", "pipetrain", *argv], ranks, timeout)


def run_ranks(command: Sequence[str], count: int, timeout: float) -> int:
    ranks: list[subprocess.Popen] = []
    with tempfile.TemporaryDirectory(prefix="pipetrain-") as folder, _forwarding(ranks) as signals:
        shared = {**os.environ, "WORLD_SIZE": str(count), FOLDER: folder}
        try:
            for rank in range(count):
                environment = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
                # In a group of its own, a rank gets Ctrl-C once, and its children die with it.
                ranks.append(
                    subprocess.Popen(
                        command, env=environment, stdin=subprocess.PIPE, process_group=0
                    )
                )
            return _supervise(ranks, timeout, signals)
        finally:
            for process in ranks:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            for process in ranks:
                process.communicate()


def end_with_launcher() -> None:
    if FOLDER in os.environ and os.getpgrp() == os.getpid():
        end_with_parent(Path(os.environ[FOLDER]), lambda: os.killpg(0, signal.SIGKILL))


@contextlib.contextmanager
def _forwarding(ranks: Sequence[subprocess.Popen]) -> Iterator[list[int]]:
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        for process in ranks:
            process.send_signal(number)

    def suspend(number: int, frame: object) -> None:
        """Ctrl-Z reaches only the terminal's process group."""
        for process in ranks:
            process.send_signal(signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)
        for process in ranks:
            process.send_signal(signal.SIGCONT)

    handlers = dict.fromkeys(_FORWARDED, forward) | {signal.SIGTSTP: suspend}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # The ranks inherit nohup only this way.
        del handlers[signal.SIGHUP]
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _supervise(ranks: Sequence[subprocess.Popen], timeout: float, signals: Sequence[int]) -> int:
    """Ranks report their own errors and each other's freezes. The rest is reported here."""
    stopped, ending = [0.0] * len(ranks), 0.0
    while True:
        statuses = [process.poll() for process in ranks]
        for rank, status in enumerate(statuses):
            if status is not None and status < 0:
                if -status in signals:  # It came before there was anything to save.
                    return 128 - status
                raise RunError(killed(f"rank {rank}", -status))
        running = [rank for rank, status in enumerate(statuses) if status is None]
        stopped = [
            seconds + _TICK if rank in running and _is_stopped(ranks[rank]) else 0.0
            for rank, seconds in enumerate(stopped)
        ]
        failure = next(filter(None, statuses), 0)
        ending += _TICK if len(running) < len(ranks) else 0.0
        # The rank that has the cause gets time to show it.
        if not running or (failure and (ending > GRACE or all(stopped[r] for r in running))):
            return failure
        if ending > timeout + GRACE:
            raise RunError(frozen_ranks(running, timeout))
        if not failure and max(stopped) > timeout + GRACE / 2:
            raise RunError(frozen_ranks([rank for rank in running if stopped[rank]], timeout))
        time.sleep(_TICK)


def _is_stopped(process: subprocess.Popen) -> bool:
    try:
        return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False
