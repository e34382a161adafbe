"""Folders for unfinished files, which neither an error nor a signal leaves behind."""

import fcntl
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

SCRATCH_PREFIX = ".pipetrain-partial-"
_IN_USE = ".in-use"
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """An empty folder. While it exists, a signal that would kill raises SystemExit instead."""
    sweep(folder)
    with _handling(_leave), ExitStack() as stack:
        with uninterrupted():
            work = None
            while not work:  # A sweep can take a new folder before it is locked.
                scratch = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=folder))
                stack.callback(_remove, scratch)
                with suppress(FileNotFoundError):
                    lock = stack.enter_context((scratch / _IN_USE).open("ab"))
                    with suppress(OSError):  # Without locks, nothing is swept either.
                        fcntl.flock(lock, fcntl.LOCK_EX)
                    work = Path(tempfile.mkdtemp(dir=scratch))
        yield work


def sweep(folder: Path) -> None:
    """Remove what killed processes left, and nothing that a live one is writing."""
    for scratch in folder.glob(f"{SCRATCH_PREFIX}*"):
        if not scratch.is_symlink():
            with suppress(OSError), (scratch / _IN_USE).open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(scratch)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For a few quick steps that belong together: a signal waits until they are done."""
    arrived: list[int] = []
    try:
        with _handling(lambda number, _: arrived.append(number)):
            yield
    finally:
        for number in arrived[:1]:
            signal.raise_signal(number)


def _remove(scratch: Path) -> None:
    with uninterrupted():
        shutil.rmtree(scratch, ignore_errors=True)


def _leave(number: int, _: object) -> None:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def _handling(handler: Callable[[int, Any], object]) -> Iterator[None]:
    """Signals that are ignored, or that training takes as a request to stop, stay as they are."""
    fatal = signal.SIG_DFL, signal.default_int_handler, _leave
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {n: signal.signal(n, handler) for n in numbers if signal.getsignal(n) in fatal}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
