"""Keeping the cache private and within its size. Whatever else lies in its folder is left alone."""

import json
import logging
import math
import os
import re
import stat
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pipetrain.data.caching.leases import leased
from pipetrain.errors import UserError
from pipetrain.system.scratch import SCRATCH_PREFIX, sweep

log = logging.getLogger(__name__)

RECORD = "checksums.json"
"""In each entry: the checksum of each of its other files."""
DEFAULT_GB = 5
UNUSED_SECONDS = 30 * 24 * 3600

_ENTRY = re.compile("[0-9a-f]{32}")
# The files of the first release's entries, which have no record.
_UNRECORDED = re.compile(
    r"(source|target)\.(bin|idx)|dict\..+\.txt|pipetrain\.json|sentencepiece\.model|bpe\.codes"
)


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
        if 0 <= float(text) <= math.inf:
            return float(text) * 1e9
    raise UserError(
        f"PIPETRAIN_CACHE_GB is {text!r}, but must be a number of gigabytes, such as 20."
    )


def make_private(path: Path) -> None:
    """Take away the access of the group and of others, if the path is this user's."""
    with suppress(OSError):
        status = path.lstat()
        is_mine = status.st_uid == os.getuid() and not stat.S_ISLNK(status.st_mode)
        if is_mine and status.st_mode & 0o077:
            path.chmod(stat.S_IMODE(status.st_mode) & ~0o077)


def make_cache_private(cache: Path, is_default: bool) -> None:
    """Close entries that earlier releases left open to all, and a folder that has only those."""
    entries = _entries(cache)
    for entry in entries:
        for path in (entry.folder, *entry.files):
            make_private(path)
    with suppress(OSError):
        is_shared = cache.stat().st_mode & 0o022
        if is_default or not (is_shared or len(list(cache.glob("[!.]*"))) > len(entries)):
            make_private(cache.resolve())


def evict(cache: Path) -> None:
    """Remove entries that were long unused, then the least recently used while over the limit."""
    limit, entries = size_limit(), sorted(_entries(cache), key=lambda entry: entry.last_used)
    total, freed = sum(entry.bytes for entry in entries), 0
    with suppress(OSError):  # Without the list of entries in use, none may go.
        in_use = leased(cache)
        for entry in entries:
            is_stale = time.time() - entry.last_used > UNUSED_SECONDS
            if entry.folder.name not in in_use and (is_stale or total - freed > limit):
                _remove(entry)
                freed += entry.bytes
    if freed:
        log.info(f"removed {freed / 1e6:,.1f} MB of the least recently used entries from {cache}")


def _remove(entry: _Entry) -> None:
    with suppress(OSError):
        sweep(entry.folder)  # What a killed process left.
        # The record goes last, so that an entry that is half removed is still known as one.
        for file in sorted(entry.files, key=lambda file: file.name == RECORD):
            file.unlink()
        entry.folder.rmdir()


def _entries(cache: Path) -> list[_Entry]:
    entries = []
    for folder in cache.glob("*"):
        with suppress(OSError, ValueError):
            if _ENTRY.fullmatch(folder.name) and (entry := _read_entry(folder)):
                entries.append(entry)
    return entries


def _read_entry(folder: Path) -> _Entry | None:
    """Return None for a folder of another user's, or with a file that pipetrain did not write."""
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
        return None
    paths = list(folder.iterdir())
    files = [path for path in paths if not path.name.startswith(SCRATCH_PREFIX)]
    record = json.loads((folder / RECORD).read_bytes()) if folder / RECORD in files else {}
    if not paths or not isinstance(record, dict):
        return None
    for file in files:
        is_listed = file.name in (RECORD, *record) if record else _UNRECORDED.fullmatch(file.name)
        if not is_listed or file.is_symlink() or not file.is_file():
            return None
    size = sum(path.lstat().st_size for path in folder.rglob("*"))
    return _Entry(folder, files, size, status.st_mtime)
