"""Fills a folder exactly once, whoever else tries and wherever the work is interrupted."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from pipetrain.errors import DISK_FULL_ERRNOS, RunError, UserError
from pipetrain.system.atomic_files import add_files, make_folder
from pipetrain.system.locks import lock_folder

log = logging.getLogger(__name__)

_WHERE = "--destdir sets it for prepared data, and PIPETRAIN_CACHE for raw text's cache."


def build_once(folder: Path, last: Sequence[str], write: Callable[[Path], None]) -> bool:
    """Have `write` make files in an empty folder, and move them into `folder`.

    The files named in `last` arrive last, so the work is done once they are all there. No file of
    `folder` is replaced. Returns whether this call did the work.
    """

    def is_done() -> bool:
        return all((folder / name).exists() for name in last)

    try:
        if is_done():
            return False
        with ExitStack() as stack:
            try:
                stack.enter_context(make_folder(folder))
            except UserError as error:
                raise UserError(f"{error} {_WHERE}") from None
            waiting = partial(log.info, f"waiting for another process that is preparing {folder}")
            stack.enter_context(lock_folder(folder, on_wait=waiting))
            if is_done():
                return False
            with add_files(folder, last) as staging:
                write(staging)
            return True
    except OSError as error:
        raise unwritable_error(folder, error) from None


def fingerprint(*parts: object) -> str:
    """Hash the `repr` of plain values into a short name."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def unwritable_error(folder: Path, error: OSError) -> Exception:
    """Make the error for a folder that cannot be written. A full disk is no wrong input."""
    kind = RunError if error.errno in DISK_FULL_ERRNOS else UserError
    return kind(
        f"cannot write {folder}: {error.strerror}. Expected a writable folder with room. {_WHERE}"
    )
