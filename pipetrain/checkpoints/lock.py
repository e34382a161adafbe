"""The lock that lets one run at a time train in a folder."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout

from pipetrain.errors import UserError
from pipetrain.system.atomic_files import make_folder, refuse_unwritable
from pipetrain.system.locks import LockResult, try_lock

LOCK = ".lock"
# A killed process keeps its lock until the system has taken back its memory.
_WAIT_SECONDS = 2.0


@contextmanager
def lock_run_folder(folder: Path) -> Iterator[None]:
    """Create and lock a run's folder, or refuse if another run trains in it.

    The lock is on a file, because NFS shows no other host the lock of a folder.
    """
    with make_folder(folder), ExitStack() as stack:
        with refuse_unwritable(folder):
            with tempfile.TemporaryFile(dir=folder) as probe:
                has_locks = try_lock(probe.fileno()) is not LockResult.UNSUPPORTED
            stack.enter_context((_system_lock if has_locks else _marker_lock)(folder / LOCK))
        yield


@contextmanager
def _system_lock(path: Path) -> Iterator[None]:
    """Hold the system's lock on a file, which ends with the process, however that dies."""
    try:
        lock = FileLock(path).acquire(_WAIT_SECONDS)
    except Timeout:
        raise UserError(
            f"another run is training in {path.parent}. Stop it, or choose another --save-dir."
        ) from None
    with lock, ExitStack() as stack:
        if not path.stat().st_size:  # A file with content is not ours.
            stack.callback(path.unlink, missing_ok=True)
        yield


@contextmanager
def _marker_lock(path: Path) -> Iterator[None]:
    """Hold a file that names this process. One that names a dead process of this host is free."""
    lock = SoftFileLock(path)
    is_foreign = os.path.lexists(path) and lock.pid is None  # SoftFileLock would replace it.
    try:
        if is_foreign:
            raise Timeout(str(path))
        held = lock.acquire(_WAIT_SECONDS)
    except Timeout:
        holder = "process {} on {}".format(*path.read_text().split()) if lock.pid else "another run"
        raise UserError(
            f"{holder} may be training in {path.parent}, and its file system has no locks that "
            f"could tell. If that run has ended, remove {path}."
        ) from None
    with held:
        yield
