"""Writing a file so that, whatever happens, its name holds the old content or all of the new."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipetrain.errors import UserError

SCRATCH_PREFIX = ".pipetrain-partial-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write, which takes the place of `path` when the block ends without an error."""
    path = path.resolve()
    try:
        if path.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        scratch = tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=path.parent)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError) as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Name another file.") from None
    with scratch:
        partial = Path(scratch.name) / path.name
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # A writer that uses a temporary file of its own leaves it private.
        _flush(partial)
        partial.replace(path)
    _flush(path.parent)


def link_or_copy(source: Path, path: Path) -> None:
    """Give a finished file another name. Nothing is written where the file system has links."""
    with replacing(path) as partial:
        partial.unlink()
        try:
            partial.hardlink_to(source.resolve())
        except OSError:
            shutil.copyfile(source, partial)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
