"""Which of the cache's entries running processes use, so that none of those is evicted.

Each process lists its entries in one locked file. A lock for each entry would take too many
descriptors, and reading a list also works between hosts.
"""

import atexit
import fcntl
import os
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

_FOLDER = ".in-use"
# Another host's lock may not show here, so its list counts until no job can still be running.
_LONGEST_JOB_SECONDS = 60 * 24 * 3600

_leases: dict[tuple[Path, int], IO[str]] = {}
"""By cache and process."""


def lease(entry: Path) -> None:
    """Keep an entry from eviction until this process ends."""
    key = entry.parent, os.getpid()
    with suppress(OSError):  # Nothing is evicted from a cache that cannot be written.
        if key not in _leases or not os.fstat(_leases[key].fileno()).st_nlink:
            _leases[key] = _new_lease(_folder(entry.parent))
        _leases[key].write(f"{entry.name}\n")
        _leases[key].flush()


def leased(cache: Path) -> set[str]:
    """Return the names of the entries in use, and remove the lists of processes that have ended."""
    names: set[str] = set()
    for path in _folder(cache).glob(".*.lease"):
        with (
            suppress(FileNotFoundError),
            path.open("r+", encoding="ascii", errors="replace") as file,
        ):
            if _is_live(path, file):
                names.update(file.read().split())
            else:
                path.unlink()
    return names


def _folder(cache: Path) -> Path:
    return cache / f"{_FOLDER}-{os.getuid()}"


def _host_prefix() -> str:
    return f".{socket.gethostname()}@"


def _new_lease(folder: Path) -> IO[str]:
    folder.mkdir(mode=0o700, exist_ok=True)
    descriptor, name = tempfile.mkstemp(".lease", _host_prefix(), folder)
    file = os.fdopen(descriptor, "w", encoding="ascii")
    atexit.register(_end_lease, file, Path(name), os.getpid())
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_EX)
    return file


def _end_lease(file: IO[str], path: Path, owner: int) -> None:
    with suppress(OSError), file:
        if os.getpid() == owner:  # A forked child may end before its parent.
            path.unlink()


def _is_live(path: Path, file: IO[str]) -> bool:
    is_recent = time.time() - path.stat().st_mtime < _LONGEST_JOB_SECONDS
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # The file system has no locks.
        return is_recent
    return is_recent and not path.name.startswith(_host_prefix())
