"""One run at a time in a folder."""

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from pipetrain.errors import UserError
from pipetrain.system.files import making, refusing

# Seconds. A killed process keeps its lock until the system has taken back its memory.
_PATIENCE = 2.0


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold the folder. The system drops the lock when the process dies, however it dies."""
    with making(folder), ExitStack() as stack:
        with refusing(folder):
            while not _take(folder / ".lock", stack):
                stack.close()
        yield


def _take(path: Path, stack: ExitStack) -> bool:
    """False if the file went away meanwhile, so that a lock on it means nothing."""
    try:
        descriptor, is_new = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666), True
    except FileExistsError:
        descriptor, is_new = os.open(path, os.O_RDWR | os.O_CREAT, 0o666), False
    stack.callback(os.close, descriptor)
    try:
        _lock(descriptor)
    except BlockingIOError:
        raise UserError(
            f"another run is training in {path.parent}. Stop it, or choose another --save-dir."
        ) from None
    except OSError:  # This file system has no locks, so the file itself is one.
        if not is_new:
            _remove_if_stale(path)
            return False
        os.write(descriptor, f"{os.getpid()}\n{socket.gethostname()}\n".encode())
    with suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            if is_new:
                stack.callback(path.unlink, missing_ok=True)
            return True
    return False


def _lock(descriptor: int) -> None:
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _remove_if_stale(path: Path) -> None:
    process, host, *_ = [*path.read_text(errors="replace").split(), "", ""]
    if host != socket.gethostname() or not process.isdecimal() or psutil.pid_exists(int(process)):
        holder = f"process {process} on {host}" if host else "another run"
        raise UserError(
            f"{holder} may be training in {path.parent}, and its file system has no locks that "
            f"could tell. If that run has ended, remove {path}."
        )
    path.unlink()
