"""Filling a folder exactly once, whoever else tries and wherever the work is interrupted."""

import fcntl
import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pipetrain.errors import RunError, UserError
from pipetrain.system.files import NO_ROOM, adding, making

log = logging.getLogger(__name__)

_WHERE = "--destdir sets it for prepared data, and PIPETRAIN_CACHE for raw text's cache."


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
        with ExitStack() as stack:
            try:
                stack.enter_context(making(folder))
            except UserError as error:
                raise UserError(f"{error} {_WHERE}") from None
            stack.enter_context(taking_turns(folder))
            if done():
                return False
            with adding(folder, last) as staging:
                write(staging)
            return True
    except OSError as error:
        raise unwritable(folder, error) from None


def fingerprint(*parts: object) -> str:
    """A short name for plain values. Whatever is stored under it depends on them alone."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


@contextmanager
def taking_turns(folder: Path, quietly: bool = False) -> Iterator[None]:
    """The lock is on the folder itself, so it leaves no file, and ends with its process."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Where a file system has no such locks, each process makes the same files for itself.
        with suppress(OSError):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not quietly:
                    log.info(f"waiting for another process that is preparing {folder}")
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def unwritable(folder: Path, error: OSError) -> Exception:
    kind = RunError if error.errno in NO_ROOM else UserError
    return kind(
        f"cannot write {folder}: {error.strerror}. Expected a writable folder with room. {_WHERE}"
    )
