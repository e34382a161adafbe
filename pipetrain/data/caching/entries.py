"""The cache's entries: folders that are named after all that their files depend on."""

import json
import logging
import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pipetrain.data.caching.eviction import CHECKSUMS_FILE, evict, size_limit
from pipetrain.data.caching.leases import lease_entry
from pipetrain.data.caching.staging import build_once, fingerprint, unwritable_error
from pipetrain.data.text import checksum
from pipetrain.system.home import expand_home
from pipetrain.system.locks import lock_folder

log = logging.getLogger(__name__)

_bytes_since_eviction: dict[Path, float] = {}
"""How much this process has added to each cache since it last evicted from it."""


def cache_folder() -> Path:
    if folder := os.environ.get("PIPETRAIN_CACHE"):
        return expand_home(folder).absolute()
    return expand_home(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "pipetrain"


def cache_entry(key: tuple[object, ...], write: Callable[[Path], None]) -> Path:
    """Return the entry for `key`, and have `write` make its files if it is missing or damaged.

    Only this user can read the entry, and it is not evicted while this process runs.
    """
    cache, limit = cache_folder(), size_limit()
    entry = cache / fingerprint(os.getuid(), *key)
    _bytes_since_eviction.setdefault(cache, math.inf)  # The first new entry starts an eviction.

    def write_with_checksums(staging: Path) -> None:
        with suppress(OSError):  # Some file systems have no modes.
            entry.chmod(0o700)
        write(staging)
        (staging / CHECKSUMS_FILE).write_text(json.dumps(_checksums(staging)), encoding="utf-8")
        for file in _files(staging):
            with suppress(OSError):
                file.chmod(0o600)
            _bytes_since_eviction[cache] += file.stat().st_size

    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        with lock_folder(cache):  # An eviction either sees the lease, or is over.
            lease_entry(entry)
        if entry.is_dir() and not _is_intact(entry):
            _clear_if_damaged(entry)
    except OSError as error:
        raise unwritable_error(entry, error) from None
    is_new = build_once(entry, [CHECKSUMS_FILE], write_with_checksums)
    with suppress(OSError):
        os.utime(entry)  # Eviction takes this for the date of the last use.
        if is_new and _bytes_since_eviction[cache] > limit / 100:
            _bytes_since_eviction[cache] = 0
            with lock_folder(cache):
                evict(cache)
    return entry


def find_entry(key: tuple[object, ...]) -> Path | None:
    """Return the entry for `key` if it is whole. It is not evicted while this process runs."""
    cache = cache_folder()
    entry = cache / fingerprint(os.getuid(), *key)
    with suppress(OSError):
        with lock_folder(cache):
            lease_entry(entry)
        if _is_intact(entry):
            os.utime(entry)
            return entry
    return None


def _clear_if_damaged(entry: Path) -> None:
    """Wait for any process that is building the entry, then remove its files if they are wrong."""
    waiting = f"waiting for another process that is preparing {entry}"
    with suppress(FileNotFoundError), lock_folder(entry, on_wait=lambda: log.info(waiting)):
        if (files := _files(entry)) and not _is_intact(entry):
            log.warning(f"the cache entry {entry} is damaged, so it is made again")
            for file in files:
                file.unlink(missing_ok=True)


def _is_intact(entry: Path) -> bool:
    """Tell whether the entry's files match the checksums that were stored with them."""
    try:
        stored = json.loads((entry / CHECKSUMS_FILE).read_bytes())
        return bool(stored) and stored == _checksums(entry)
    except (OSError, ValueError):
        return False


def _checksums(entry: Path) -> dict[str, str]:
    return {file.name: checksum(file) for file in _files(entry) if file.name != CHECKSUMS_FILE}


def _files(entry: Path) -> list[Path]:
    """List an entry's files, without hidden ones."""
    return sorted(path for path in entry.glob("[!.]*") if path.is_file())
