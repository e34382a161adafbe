"""The cache's entries: folders that are named after all that their files depend on."""

import json
import logging
import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pipetrain.data.caching.leases import lease
from pipetrain.data.caching.staging import build_once, fingerprint, taking_turns, unwritable
from pipetrain.data.caching.upkeep import (
    RECORD,
    evict,
    make_cache_private,
    make_private,
    size_limit,
)
from pipetrain.data.text import checksum

log = logging.getLogger(__name__)

_written: dict[Path, float] = {}
"""For each cache that this process has used, the bytes that it added since it last evicted."""


def cache_folder() -> Path:
    if folder := os.environ.get("PIPETRAIN_CACHE"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "pipetrain"


def cached(key: tuple[object, ...], write: Callable[[Path], None]) -> Path:
    """Return the folder of the files that `write` makes. It stays while this process runs.

    Only this user can read it. A damaged entry is made again.
    """
    cache, limit = cache_folder(), size_limit()
    entry = cache / fingerprint(RECORD, *key)

    def write_and_record(staging: Path) -> None:
        make_private(entry)
        write(staging)
        (staging / RECORD).write_text(json.dumps(_checksums(staging)), encoding="utf-8")
        for file in _files(staging):
            make_private(file)
            _written[cache] += file.stat().st_size

    try:
        _open_cache(cache)
        if entry.exists() and entry.stat().st_uid != os.getuid() and not os.access(entry, os.R_OK):
            entry = cache / fingerprint(RECORD, os.getuid(), *key)  # The cache is shared.
        with taking_turns(cache, quietly=True):  # An eviction either sees the lease, or is over.
            lease(entry)
        if entry.is_dir() and not _is_whole(entry):
            _clear(entry)
    except OSError as error:
        raise unwritable(entry, error) from None
    is_new = build_once(entry, [RECORD], write_and_record)
    with suppress(OSError):
        os.utime(entry)  # The date of its last use.
        if is_new and _written[cache] > limit / 100:
            _written[cache] = 0
            with taking_turns(cache, quietly=True):
                evict(cache)
    return entry


def _open_cache(cache: Path) -> None:
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    if cache not in _written:
        _written[cache] = math.inf  # The first new entry starts an eviction.
        make_cache_private(cache, is_default=not os.environ.get("PIPETRAIN_CACHE"))


def _clear(entry: Path) -> None:
    with suppress(FileNotFoundError), taking_turns(entry):
        # Another process may just have made it.
        if (files := _files(entry)) and not _is_whole(entry):
            log.warning(f"the cache entry {entry} is damaged, so it is made again")
            for file in files:
                file.unlink(missing_ok=True)


def _is_whole(entry: Path) -> bool:
    try:
        record = json.loads((entry / RECORD).read_bytes())
        return bool(record) and record == _checksums(entry)
    except (OSError, ValueError):
        return False


def _checksums(entry: Path) -> dict[str, str]:
    return {file.name: checksum(file) for file in _files(entry) if file.name != RECORD}


def _files(entry: Path) -> list[Path]:
    return sorted(f for f in entry.glob("[!.]*") if f.is_file())
