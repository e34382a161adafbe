"""Records which of the cache's entries running processes use, so that none of those is evicted.

Each process lists its entries in one locked file. A lock for each entry would take too many
descriptors, and reading a list also works between hosts.
"""

import atexit
import os
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from pipetrain.system.locks import LockResult, try_lock

# Another host's lock may not show here, so its list counts until no job can still be running.
_LONGEST_JOB_SECONDS = 60 * 24 * 3600

_lease_files: dict[tuple[Path, int], IO[str]] = {}
"""The open lease file for each cache and process id."""


def lease_entry(entry: Path) -> None:
    """Keep an entry from eviction until this process ends."""
    key = entry.parent, os.getpid()
    with suppress(OSError):  # Nothing is evicted from a cache that cannot be written.
        if key not in _lease_files or not os.fstat(_lease_files[key].fileno()).st_nlink:
            _lease_files[key] = _create_lease_file(_lease_folder(entry.parent))
        print(entry.name, file=_lease_files[key], flush=True)


def leased_entries(cache: Path) -> set[str]:
    """Return the names of the entries in use, and remove the lists of processes that have ended."""
    names: set[str] = set()
    for path in _lease_folder(cache).glob(".*.lease"):
        with (
            suppress(FileNotFoundError),
            path.open("r+", encoding="ascii", errors="replace") as file,
        ):
            if _may_be_running(path, file):
                names.update(file.read().split())
            else:
                path.unlink()
    return names


def _lease_folder(cache: Path) -> Path:
    return cache / f".in-use-{os.getuid()}"


def _host_prefix() -> str:
    return f".{socket.gethostname()}@"


def _create_lease_file(folder: Path) -> IO[str]:
    """Create a file that stays locked while this process runs, and is removed when it exits."""
    folder.mkdir(mode=0o700, exist_ok=True)
    descriptor, name = tempfile.mkstemp(".lease", _host_prefix(), folder)
    file = os.fdopen(descriptor, "w", encoding="ascii")
    atexit.register(_remove_lease_file, file, Path(name), os.getpid())
    try_lock(descriptor, wait=True)
    return file


def _remove_lease_file(file: IO[str], path: Path, owner_pid: int) -> None:
    with suppress(OSError), file:
        if os.getpid() == owner_pid:  # A forked child may end before its parent.
            path.unlink()


def _may_be_running(path: Path, file: IO[str]) -> bool:
    """Tell whether the process that wrote a lease file may still be running."""
    result = try_lock(file.fileno(), wait=False)
    if result is LockResult.UNSUPPORTED or not path.name.startswith(_host_prefix()):
        is_recent = time.time() - path.stat().st_mtime < _LONGEST_JOB_SECONDS
        return is_recent or result is LockResult.BUSY
    return result is LockResult.BUSY
