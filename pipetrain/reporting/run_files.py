"""The text files of a run's folder, and the list that tells them from a user's files.

The list has a checksum for each file: of all of config.yaml, and of the first line of the others,
which grow. It is updated before the file, so the two agree wherever a kill falls. A file that does
not match stays as it is, and the run writes NAME.pipetrain.SUFFIX instead.
"""

import hashlib
import io
import itertools
import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pipetrain.checkpoints.upgrading import find_unlisted_run_files
from pipetrain.system.atomic_files import replace_unchecked

log = logging.getLogger(__name__)

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
LOG = "train.log"
TRACE = "trace.json"
WORST_SENTENCES = "worst_sentences.json"
FILE_LIST = ".pipetrain-run.json"


def run_file(folder: Path, name: str) -> Path:
    """Return where the run in `folder` has, or would write, the file with this usual name."""
    path = folder / name
    fallback = path.with_suffix(f".pipetrain{path.suffix}")
    with suppress(OSError):
        if not (fallback.exists() or path.is_symlink()) and _may_write(path):
            return path
    return fallback


def run_file_to_write(folder: Path, name: str) -> Path:
    """Return `run_file`, with a warning the first time that a user's file has the usual name."""
    path = run_file(folder, name)
    if path.name != name and not path.exists():
        log.warning(f"{folder / name} is not this run's, so it stays; the run writes {path.name}")
    return path


def list_run_file(path: Path, content: bytes) -> None:
    """List `path` as the run's. Call this before writing `content`, its start, into the file."""
    checksums = [_checksum(path.name, io.BytesIO(content))]
    if path.is_file() and path.stat().st_size:  # A kill may leave the present content in place.
        checksums.append(_file_checksum(path))
    _write_list(path.parent, _read_list(path.parent) | {path.name: checksums})


def write_run_file(folder: Path, name: str, text: str) -> Path:
    """Make `text` the whole content of one of the run's files, and return the file's path."""
    path = run_file_to_write(folder, name)
    if not _holds(path, text):
        list_run_file(path, text.encode())
        with replace_unchecked(path) as file:
            file.write_bytes(text.encode())
    return path


def begin_new_run(folder: Path, config: str) -> None:
    """Write a new run's config. Keep the metrics of an earlier run that left no checkpoint."""
    earlier = [run_file(folder, METRICS), run_file(folder, CONFIG)]
    has_metrics = earlier[0].exists() and earlier[0].stat().st_size
    if has_metrics and not _holds(earlier[1], config):  # The same config repeats the same rows.
        _rename_with_number([path for path in earlier if path.exists()])
    run_file(folder, WORST_SENTENCES).unlink(missing_ok=True)
    write_run_file(folder, CONFIG, config)


def begin_resumed_run(folder: Path, config: str, stored_config: str) -> None:
    """Make sure that the run has a config file, which changes only when the checkpoints do."""
    _write_list(folder, _read_list(folder))  # A missing list is worked out from these checkpoints.
    if _holds(folder / CONFIG, config):  # A user has edited it into what a save would write.
        list_run_file(folder / CONFIG, config.encode())
    if not run_file(folder, CONFIG).exists():
        write_run_file(folder, CONFIG, stored_config)


def _may_write(path: Path) -> bool:
    """Return whether a file is missing, empty or listed."""
    if not path.is_file():
        return not path.exists()
    checksums = _read_list(path.parent).get(path.name)
    return not path.stat().st_size or bool(checksums and _file_checksum(path) in checksums)


def _read_list(folder: Path) -> dict[str, list[str]]:
    """Return the checksums that each of the run's files may have, by name."""
    with suppress(OSError, ValueError, TypeError):
        stored = dict(json.loads((folder / FILE_LIST).read_bytes()))
        return {name: list(checksums) for name, checksums in stored.items()}
    return {path.name: [_file_checksum(path)] for path in find_unlisted_run_files(folder)}


def _write_list(folder: Path, checksums: dict[str, list[str]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)  # The folder may have been removed meanwhile.
    with replace_unchecked(folder / FILE_LIST) as file:
        file.write_text(json.dumps(checksums, indent=2), encoding="utf-8")


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return _checksum(path.name, file)


def _checksum(name: str, file: BinaryIO) -> str:
    """Hash all of a config, and the first line of any other file."""
    return hashlib.sha256(file.read() if name.endswith(".yaml") else file.readline()).hexdigest()


def _holds(path: Path, text: str) -> bool:
    """Return whether `path` is a readable file with exactly this text."""
    with suppress(OSError):
        return path.is_file() and path.read_bytes() == text.encode()
    return False


def _rename_with_number(paths: list[Path]) -> None:
    """Rename each file to NAME.N.SUFFIX, with the lowest N that is free for all of them."""
    for number in itertools.count(1):
        targets = [path.with_suffix(f".{number}{path.suffix}") for path in paths]
        if not any(map(os.path.lexists, targets)):
            break
    for path, target in zip(paths, targets, strict=True):
        path.rename(target)
    log.info(f"an earlier run's {' and '.join(target.name for target in targets)} are kept")
