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
from threading import Thread

import psutil

from pipetrain.backends.failures import describe_kill
from pipetrain.backends.native.monitor import GRACE
from pipetrain.backends.native.rendezvous import FOLDER
from pipetrain.backends.watchdog import Activity, Heartbeat, Watchdog
from pipetrain.errors import RunError
from pipetrain.system.parent_process import exit_with_parent, parent_pipe
from pipetrain.system.signals import STOP_SIGNALS

_LIFELINE = "PIPETRAIN_LIFELINE"
_TICK = 0.1


def launch(argv: Sequence[str], ranks: int, timeout: float, with_input: bool = False) -> int:
    """Run `python -m pipetrain ARGV` in every rank, and return the run's exit status.

    With `with_input`, this process's standard input is passed on as rank 0's.
    """
    # The ranks look for modules in the working folder only if this process does.
    safe_path = [] if str(Path.cwd()) in sys.path else ["-P"]
    command = [sys.executable, *safe_path, "-m", "pipetrain", *argv]
    return run_ranks(command, ranks, timeout, with_input)


def run_ranks(command: Sequence[str], count: int, timeout: float, with_input: bool = False) -> int:
    """Run `command` in `count` processes, return the run's exit status, and leave none behind."""
    ranks: list[subprocess.Popen] = []
    with (
        tempfile.TemporaryDirectory(prefix="pipetrain-") as folder,
        _forward_signals(ranks) as signals,
        parent_pipe() as watched,
    ):
        shared = {**os.environ, "WORLD_SIZE": str(count), FOLDER: folder, _LIFELINE: str(watched)}
        try:
            for rank in range(count):
                environment = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
                stdin = _pipe_stdin() if with_input and not rank else os.open(os.devnull, 0)
                # In a group of its own, a rank gets Ctrl-C once, and its children die with it.
                # A rank inherits open files, which an argument such as /dev/fd/63 may name.
                ranks.append(
                    subprocess.Popen(
                        command, env=environment, stdin=stdin, process_group=0, close_fds=False
                    )
                )
                os.close(stdin)
            return _supervise(ranks, timeout, signals)
        finally:
            for process in ranks:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            for process in ranks:
                process.wait()


def end_with_launcher() -> None:
    """In a rank that our launcher started, arrange to be killed when the launcher dies."""
    if FOLDER in os.environ and os.getpgrp() == os.getpid():
        folder, watched = Path(os.environ[FOLDER]), int(os.environ[_LIFELINE])
        exit_with_parent(watched, folder, lambda: os.killpg(0, signal.SIGKILL))


def _pipe_stdin() -> int:
    """Return a pipe that gets our standard input. A rank may not read the terminal itself."""
    reading, writing = os.pipe()

    def pass_on() -> None:
        with contextlib.suppress(OSError), os.fdopen(writing, "wb") as pipe:
            while block := os.read(0, 1 << 16):
                pipe.write(block)
                pipe.flush()

    Thread(target=pass_on, daemon=True).start()
    return reading


@contextlib.contextmanager
def _forward_signals(ranks: Sequence[subprocess.Popen]) -> Iterator[list[int]]:
    """Pass stop signals and Ctrl-Z on to the ranks. Yield the list of signals received."""
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        for process in ranks:
            process.send_signal(number)

    def suspend(number: int, frame: object) -> None:
        """Stop the ranks and this process together. Ctrl-Z reaches only the terminal's group."""
        for process in ranks:
            process.send_signal(signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)
        for process in ranks:
            process.send_signal(signal.SIGCONT)

    handlers = dict.fromkeys(STOP_SIGNALS, forward) | {signal.SIGTSTP: suspend}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # The ranks inherit nohup only this way.
        del handlers[signal.SIGHUP]
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _supervise(ranks: Sequence[subprocess.Popen], timeout: float, signals: Sequence[int]) -> int:
    """Wait for the ranks, and return the run's exit status.

    Ranks report their own errors and each other's freezes. The rest is reported here.
    """
    watchdog, ending = Watchdog(timeout, _TICK, GRACE), 0.0
    while True:
        statuses = [process.poll() for process in ranks]
        for rank, status in enumerate(statuses):
            if status is not None and status < 0:
                if -status in signals:  # The signal came before there was anything to save.
                    return 128 - status
                raise RunError(describe_kill(f"rank {rank}", -status))
        running = [rank for rank, status in enumerate(statuses) if status is None]
        # Once a rank has ended, the others are expected to.
        activity = Activity.IDLE if len(running) == len(ranks) else Activity.COMPUTING
        heartbeats = {
            f"rank {r}": Heartbeat(activity, alive=not _is_stopped(ranks[r])) for r in running
        }
        failure = next(filter(None, statuses), 0)
        ending += _TICK if failure else 0.0
        # The rank that has the cause gets time to show it.
        if not running or (
            failure and (ending > GRACE or not any(p.alive for p in heartbeats.values()))
        ):
            return failure
        watchdog.check(heartbeats)
        time.sleep(_TICK)


def _is_stopped(process: subprocess.Popen) -> bool:
    """Return whether a process is suspended, as by SIGSTOP."""
    try:
        return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False
