"""The one reader for all text: corpora, dictionaries, merges, configs and standard input."""

import bz2
import codecs
import errno
import functools
import gzip
import lzma
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from pipetrain.errors import UserError
from pipetrain.system.atomic_files import file_sha256

MAX_LINE_BYTES = 1_000_000

_LARGE_BYTES, _SETTLED_SECONDS = 10_000_000, 3
_COMPRESSIONS: dict[str, tuple[str, Callable[[Path], Any]]] = {
    ".gz": ("gzip", gzip.open),
    ".xz": ("xz", lzma.open),
    ".bz2": ("bzip2", bz2.open),
}


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yield the lines of a UTF-8 file, plain or compressed, without their line ends."""
    with open_bytes(Path(path)) as file:
        yield from stream_lines(file, str(Path(path)))


@dataclass(frozen=True)
class FileLines:
    """A file's lines, which are read afresh for each loop over them."""

    path: Path

    def __iter__(self) -> Iterator[str]:
        return read_lines(self.path)


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for reading bytes, decompressed if its name ends in .gz, .xz or .bz2."""
    kind, open_compressed = _COMPRESSIONS.get(path.suffix.lower(), ("", None))
    try:
        with open_compressed(path) if open_compressed else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:  # gzip and bz2 raise it without a number.
            raise unreadable_error(path, error) from None
        raise UserError(f"{path} is not a whole {kind} file ({error}). Copy it again.") from None


def stream_lines(file: IO[bytes], name: str) -> Iterator[str]:
    """Yield lines as they arrive. Only a line feed ends one, so parallel files stay aligned."""
    limit = MAX_LINE_BYTES + len(codecs.BOM_UTF8 + b"\r\n")
    for number, raw in enumerate(iter(lambda: file.readline(limit), b""), 1):
        if number == 1 and not (raw := raw.removeprefix(codecs.BOM_UTF8)):
            return
        content = raw.removesuffix(b"\n").removesuffix(b"\r")
        if len(content) > MAX_LINE_BYTES:
            raise UserError(
                f"{name}, line {number}, is longer than the limit of {MAX_LINE_BYTES:,} bytes. "
                "Expected one sentence on each line, ended by a line feed."
            )
        try:
            line = content.decode("utf-8")
        except UnicodeDecodeError as error:
            raise not_utf8_error(f"{name}, line {number},", error) from None
        # Without its mark, UTF-16 can be valid UTF-8. Its line feed then has a zero byte beside it.
        if number <= 2 and line != line.strip("\0"):
            raise UserError(
                f"{name}, line {number}, is not UTF-8: found byte 0x00. Save it as UTF-8 text."
            )
        if number == 1 and "\r" in line and not raw.endswith(b"\n"):
            raise UserError(
                f"{name}, line 1, has carriage returns (CR) and no line feed, so it could be one "
                "line or several. Save it with LF or CRLF line ends."
            )
        yield line


def read_text(path: str | os.PathLike[str]) -> str:
    """Return a whole file's text, with a line feed after every line."""
    return "".join(f"{line}\n" for line in read_lines(path))


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Write UTF-8 text, with a line feed after every line."""
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


class Snapshot:
    """The checksums, sizes and dates of files, taken before the files are read."""

    def __init__(self, *paths: Path) -> None:
        self._paths = paths
        self._stamps = list(map(_size_and_date, paths))
        self.checksums = tuple(map(checksum, paths))

    def check_unchanged(self) -> None:
        """Refuse a file that has changed. The date gives away a change that was undone again."""
        for path, stamp, digest in zip(self._paths, self._stamps, self.checksums, strict=True):
            if _size_and_date(path) != stamp or checksum(path) != digest:
                raise changed_error(path)


def _size_and_date(path: Path) -> tuple[int, int]:
    with refuse_unreadable(path):
        status = path.stat()
    return status.st_size, status.st_mtime_ns


def checksum(path: Path) -> str:
    """Return a file's SHA-256. The result is remembered for a large file that has not changed."""
    with refuse_unreadable(path):
        status = path.stat()
        # A second change within one tick of the file system's clock would leave the same dates.
        if time.time() - status.st_ctime < _SETTLED_SECONDS or status.st_size < _LARGE_BYTES:
            return file_sha256(path)
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return _remembered_checksum(path.absolute(), stamp)


@functools.lru_cache(1024)
def _remembered_checksum(path: Path, stamp: tuple[int, ...]) -> str:
    """Hash a file once for each `stamp`. A command asks several times, and a corpus is large."""
    return file_sha256(path)


@contextmanager
def refuse_unreadable(path: Path) -> Iterator[None]:
    """Turn the system's failure to read `path` into a UserError."""
    try:
        yield
    except OSError as error:
        raise unreadable_error(path, error) from None


def unreadable_error(path: Path, error: OSError) -> UserError:
    remedy = "Check the path and its permissions."
    if error.errno == errno.EMFILE:
        remedy = "Raise the limit of open files, as with ulimit -n 8192."
    return UserError(f"cannot read {path}: {error.strerror}. {remedy}")


def not_utf8_error(where: str, error: UnicodeDecodeError) -> UserError:
    byte = error.object[error.start]
    return UserError(f"{where} is not UTF-8: found byte 0x{byte:02x}. Save it as UTF-8 text.")


def changed_error(path: Path) -> UserError:
    return UserError(
        f"{path} changed while it was being read, so nothing made from it is kept. "
        "Run the command again once the file is complete."
    )


def name_and_ending(path: Path) -> tuple[str, str]:
    """Split a file's name at its last dot, ignoring compression: train and de for train.de.gz."""
    name, _, ending = (path.stem if is_compressed(path) else path.name).rpartition(".")
    return name, ending


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _COMPRESSIONS
