"""The cache's entries: folders that are named after all that their files depend on."""

import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pipetrain.data.caching.staging import build_once, fingerprint, taking_turns, unwritable
from pipetrain.data.text import checksum

log = logging.getLogger(__name__)

_RECORD = "checksums.json"


def cache_folder() -> Path:
    if folder := os.environ.get("PIPETRAIN_CACHE"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "pipetrain"


def cached(key: tuple[object, ...], write: Callable[[Path], None]) -> Path:
    """The folder of the files that `write` makes. A damaged entry is made again."""
    entry = cache_folder() / fingerprint(_RECORD, *key)

    def write_and_record(staging: Path) -> None:
        write(staging)
        (staging / _RECORD).write_text(json.dumps(_checksums(staging)), encoding="utf-8")

    try:
        if entry.is_dir() and not _is_whole(entry):
            _clear(entry)
    except OSError as error:
        raise unwritable(entry, error) from None
    build_once(entry, [_RECORD], write_and_record)
    return entry


def _clear(entry: Path) -> None:
    with suppress(FileNotFoundError), taking_turns(entry):
        # Another process may just have made it.
        if (files := _files(entry)) and not _is_whole(entry):
            log.warning(f"the cache entry {entry} is damaged, so it is made again")
            for file in files:
                file.unlink(missing_ok=True)


def _is_whole(entry: Path) -> bool:
    try:
        record = json.loads((entry / _RECORD).read_bytes())
        return bool(record) and record == _checksums(entry)
    except (OSError, ValueError):
        return False


def _checksums(entry: Path) -> dict[str, str]:
    return {file.name: checksum(file) for file in _files(entry) if file.name != _RECORD}


def _files(entry: Path) -> list[Path]:
    return sorted(f for f in entry.glob("[!.]*") if f.is_file())
