"""Locks between processes, on top of `filelock`.

A lock belongs to an open file or folder, and ends when that is closed or its process dies. It
leaves no file behind and needs no right to write. A forked child shares its parent's locks.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path

from filelock import lock_descriptor


class LockResult(Enum):
    ACQUIRED = auto()
    BUSY = auto()
    """Another process, or another open file of this process, holds the lock."""
    UNSUPPORTED = auto()
    """The file system has no locks."""


def try_lock(descriptor: int, wait: bool = False) -> LockResult:
    """Lock an open file or folder until it is closed. With `wait`, the result is never BUSY."""
    try:
        acquired = lock_descriptor(descriptor, blocking=wait)
    except OSError:
        return LockResult.UNSUPPORTED
    return LockResult.ACQUIRED if acquired else LockResult.BUSY


@contextmanager
def lock_folder(folder: Path, on_wait: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Hold a folder's lock for the block, calling `on_wait` first if another process has it.

    On a file system without locks, the block runs at once.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if try_lock(descriptor) is LockResult.BUSY:
            on_wait()
            try_lock(descriptor, wait=True)
        yield
    finally:
        os.close(descriptor)
