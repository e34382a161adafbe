"""Keeps the cache within its size, and leaves alone whatever else lies in its folder."""

import json
import logging
import os
import re
import stat
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pipetrain.data.caching.leases import leased_entries
from pipetrain.errors import UserError
from pipetrain.system.scratch import SCRATCH_PREFIX, remove_stale_scratch

log = logging.getLogger(__name__)

CHECKSUMS_FILE = "checksums.json"
"""Each entry lists its other files here, with their checksums."""
DEFAULT_GB = 5
MAX_UNUSED_SECONDS = 30 * 24 * 3600

_ENTRY_NAME = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True)
class _Entry:
    folder: Path
    files: list[Path]
    bytes: int
    last_used: float


def size_limit() -> float:
    """Return the most bytes that the cache keeps."""
    text = os.environ.get("PIPETRAIN_CACHE_GB") or str(DEFAULT_GB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise UserError(
        f"PIPETRAIN_CACHE_GB is {text!r}, but must be a number of gigabytes, such as 20."
    )


def evict(cache: Path) -> None:
    """Remove entries that were long unused, then the least recently used while over the limit."""
    entries = sorted(filter(None, map(_read_entry, cache.iterdir())), key=lambda e: e.last_used)
    excess, freed = sum(entry.bytes for entry in entries) - size_limit(), 0
    in_use = leased_entries(cache)
    for entry in entries:
        is_stale = time.time() - entry.last_used > MAX_UNUSED_SECONDS
        if entry.folder.name not in in_use and (is_stale or freed < excess):
            _remove_entry(entry)
            freed += entry.bytes
    if freed:
        log.info(f"removed {freed / 1e6:,.1f} MB of the least recently used entries from {cache}")


def _remove_entry(entry: _Entry) -> None:
    with suppress(OSError):
        remove_stale_scratch(entry.folder)  # A killed process may have left a scratch folder.
        # The checksums go last, so that an entry that is half removed is still known as one.
        for file in sorted(entry.files, key=lambda file: file.name == CHECKSUMS_FILE):
            file.unlink()
        entry.folder.rmdir()


def _read_entry(folder: Path) -> _Entry | None:
    """Describe an entry, or return None unless it is this user's and holds only its own files."""
    with suppress(OSError, ValueError, TypeError):
        status = folder.lstat()
        is_my_folder = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
        if not (is_my_folder and _ENTRY_NAME.fullmatch(folder.name) and any(folder.iterdir())):
            return None
        files = [path for path in folder.iterdir() if not path.name.startswith(SCRATCH_PREFIX)]
        listed = json.loads((folder / CHECKSUMS_FILE).read_bytes()) if files else {}
        for file in files:
            if file.name not in (CHECKSUMS_FILE, *listed) or not stat.S_ISREG(file.lstat().st_mode):
                return None
        size = sum(path.lstat().st_size for path in folder.rglob("*"))
        return _Entry(folder, files, size, status.st_mtime)
    return None
