"""Folders for unfinished files, which neither an error nor a signal leaves behind."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pipetrain.system.locks import LockResult, try_lock
from pipetrain.system.signals import defer_signals, exit_on_signal

SCRATCH_PREFIX = ".pipetrain-partial-"
_IN_USE = ".in-use"


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty temporary folder inside `folder`.

    While it exists, a signal that would kill raises SystemExit instead.
    """
    remove_stale_scratch(folder)
    with exit_on_signal(), ExitStack() as stack:
        with defer_signals():
            work = None
            while not work:  # Another process can remove a new folder before it is locked.
                scratch = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=folder))
                stack.callback(_remove, scratch)
                with suppress(FileNotFoundError):
                    lock = stack.enter_context((scratch / _IN_USE).open("ab"))
                    try_lock(lock.fileno(), wait=True)
                    work = Path(tempfile.mkdtemp(dir=scratch))
        yield work


def remove_stale_scratch(folder: Path) -> None:
    """Remove the scratch folders of killed processes. Without locks to tell, remove none."""
    for scratch in folder.glob(f"{SCRATCH_PREFIX}*"):
        if not scratch.is_symlink():
            with suppress(OSError), (scratch / _IN_USE).open("ab") as lock:
                if try_lock(lock.fileno()) is LockResult.ACQUIRED:
                    _remove(scratch)


def _remove(scratch: Path) -> None:
    with defer_signals():
        shutil.rmtree(scratch, ignore_errors=True)
