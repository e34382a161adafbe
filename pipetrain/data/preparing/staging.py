"""Filling a folder exactly once, whoever else tries and wherever the work is interrupted."""

import errno
import filecmp
import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from pipetrain.errors import RunError, UserError

log = logging.getLogger(__name__)

_LOCK, _STAGING = ".pipetrain.lock", ".pipetrain.staging"


def build_once(folder: Path, last: Sequence[str], write: Callable[[Path], None]) -> bool:
    """Have `write` make files in an empty folder, and move them into `folder`.

    The files named in `last` arrive last, so the work is done once they are all there. No file of
    `folder` is replaced. Returns whether this call did the work.
    """

    def done() -> bool:
        return all((folder / name).exists() for name in last)

    try:
        if done():
            return False
        import filelock

        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / _LOCK)
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            log.info(f"waiting for another process that is preparing {folder}")
            lock.acquire()
        try:
            if done():
                return False
            _stage_and_move(folder, last, write)
            return True
        finally:
            lock.release()
    except OSError as error:
        kind = RunError if error.errno in (errno.ENOSPC, errno.EDQUOT) else UserError
        raise kind(
            f"cannot write to {folder}: {error.strerror}. Expected a writable folder with room; "
            "--destdir sets it for prepared data, and PIPETRAIN_CACHE for raw text's cache."
        ) from None


def fingerprint(*parts: object) -> str:
    """A short name for plain values. Whatever is stored under it depends on them alone."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _stage_and_move(folder: Path, last: Sequence[str], write: Callable[[Path], None]) -> None:
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)  # Left by a process that was killed.
    staging.mkdir()
    try:
        write(staging)
        files = [file for file in staging.iterdir() if file.is_file()]
        for file in files:
            # Preparing is deterministic, so an interrupted move left files equal to these.
            there = folder / file.name
            if there.exists() and not filecmp.cmp(file, there, shallow=False):
                raise UserError(f"{there} exists and would be replaced. Choose another folder.")
            with file.open("ab") as opened:
                os.fsync(opened.fileno())
        for file in sorted(files, key=lambda file: file.name in last):
            if not (folder / file.name).exists():
                file.rename(folder / file.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
