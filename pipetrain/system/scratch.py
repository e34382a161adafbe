"""Folders for unfinished files, which neither an error nor a signal leaves behind."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pipetrain.system.signals import uninterrupted, unwinding

SCRATCH_PREFIX = ".pipetrain-partial-"
_IN_USE = ".in-use"


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """An empty folder. While it exists, a signal that would kill raises SystemExit instead."""
    sweep(folder)
    with unwinding(), ExitStack() as stack:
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


def _remove(scratch: Path) -> None:
    with uninterrupted():
        shutil.rmtree(scratch, ignore_errors=True)
