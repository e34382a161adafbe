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
from pathlib import Path
from typing import IO, Any

from pipetrain.errors import UserError
from pipetrain.system.files import sha256

MAX_LINE_BYTES = 1_000_000

_LARGE_BYTES, _SETTLED_SECONDS = 10_000_000, 3
_PACKINGS: dict[str, tuple[str, Callable[[Path], Any]]] = {
    ".gz": ("gzip", gzip.open),
    ".xz": ("xz", lzma.open),
    ".bz2": ("bzip2", bz2.open),
}
_AS_UTF8 = "Save it as UTF-8."
_UNPACK = "Unpack it, or give it as a file whose name ends in {}."
# No UTF-8 sentence starts with any of these.
_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): ("the mark of UTF-32", _AS_UTF8),
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): ("the mark of UTF-16", _AS_UTF8),
    (b"\x1f\x8b",): ("gzip data", _UNPACK.format(".gz")),
    (b"\xfd7zXZ",): ("xz data", _UNPACK.format(".xz")),
    (b"\x28\xb5\x2f\xfd",): ("zstd data", "Unpack it, or compress it with gzip, xz or bzip2."),
    tuple(b"BZh%d1AY&SY" % n for n in range(1, 10)): ("bzip2 data", _UNPACK.format(".bz2")),
    (b"PK\x03\x04",): ("a zip archive or an Office file", "Save its text as UTF-8."),
}


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """The lines of a UTF-8 file, plain or compressed, without their line ends."""
    with opened(Path(path)) as file:
        yield from stream_lines(file, str(Path(path)))


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """A file's bytes, unpacked if its name ends in .gz, .xz or .bz2."""
    kind, unpack = _PACKINGS.get(path.suffix.lower(), ("", None))
    try:
        with unpack(path) if unpack else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:  # gzip and bz2 raise it without a number.
            raise unreadable(path, error) from None
        raise UserError(f"{path} is not a whole {kind} file ({error}). Copy it again.") from None


def stream_lines(file: IO[bytes], name: str) -> Iterator[str]:
    """Lines as they arrive. Only a line feed ends one, so that parallel files stay aligned."""
    room = MAX_LINE_BYTES + len(codecs.BOM_UTF8 + b"\r\n")
    waiting: list[bytes] = []
    raws = iter(lambda: waiting.pop() if waiting else file.readline(room), b"")
    for number, raw in enumerate(raws, 1):
        if number == 1 and not (raw := raw.removeprefix(codecs.BOM_UTF8)):
            return
        if number == 1:
            _check_mark(raw, name)
        if number == 1 and _may_be_cr_lines(raw):
            if not raw.endswith(b"\n") or not (ahead := file.readline(room)):
                raise UserError(
                    f"{name}, line 1, is all of the text and has several carriage returns (CR), "
                    "the line ends of old Macs. Save it with LF or CRLF line ends."
                )
            waiting.append(ahead)
        raw = raw.removesuffix(b"\n").removesuffix(b"\r")
        if len(raw) > MAX_LINE_BYTES:
            raise UserError(
                f"{name}, line {number}, is longer than the limit of {MAX_LINE_BYTES:,} bytes. "
                "Expected one sentence on each line, ended by a line feed."
            )
        try:
            line = raw.decode("utf-8")
        except UnicodeDecodeError as error:
            raise _not_utf8(name, number, f"byte 0x{raw[error.start]:02x}") from None
        if number <= 2 and _is_utf16(raw):
            raise _not_utf8(name, number, "the zero bytes of UTF-16")
        yield line


def read_text(path: str | os.PathLike[str]) -> str:
    """A whole file, with a line feed after every line."""
    return "".join(f"{line}\n" for line in read_lines(path))


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


def checksum(path: Path) -> str:
    try:
        status = path.stat()
        # A second change within one tick of the file system's clock would leave the same dates.
        if time.time() - status.st_ctime < _SETTLED_SECONDS or status.st_size < _LARGE_BYTES:
            return sha256(path)
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return _remembered_checksum(path.absolute(), stamp)
    except OSError as error:
        raise unreadable(path, error) from None


@functools.lru_cache(1024)
def _remembered_checksum(path: Path, stamp: tuple[int, ...]) -> str:
    """A command asks several times for the checksum of a corpus, which may be gigabytes."""
    return sha256(path)


def unreadable(path: Path, error: OSError) -> UserError:
    remedy = "Check the path and its permissions."
    if error.errno == errno.EMFILE:
        remedy = "Raise the limit of open files, as with ulimit -n 8192."
    return UserError(f"cannot read {path}: {error.strerror}. {remedy}")


def changed(path: Path) -> UserError:
    return UserError(
        f"{path} changed while it was being read, so nothing made from it is kept. "
        "Run the command again once the file is complete."
    )


def name_and_ending(path: Path) -> tuple[str, str]:
    """train and de, for train.de.gz."""
    name, _, ending = (path.stem if is_compressed(path) else path.name).rpartition(".")
    return name, ending


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _PACKINGS


def _check_mark(start: bytes, name: str) -> None:
    for marks, (found, remedy) in _MARKS.items():
        if start.startswith(marks):
            raise _not_utf8(name, 1, found, remedy)


def _may_be_cr_lines(first: bytes) -> bool:
    # An editor or `echo` may have added one last line feed.
    return (first.rstrip(b"\r\n") if first.endswith(b"\n") else first).count(b"\r") > 1


def _is_utf16(raw: bytes) -> bool:
    # Without a byte-order mark, UTF-16 in most alphabets also decodes as UTF-8. It gives itself
    # away by half of the line end beside the line feed, and by a tiny byte in every character.
    return 0 in raw[:1] + raw[-1:] and 4 * sum(byte < 9 for byte in raw) >= len(raw)


def _not_utf8(name: str, number: int, found: str, remedy: str = _AS_UTF8) -> UserError:
    return UserError(f"{name}, line {number}, is not UTF-8: found {found}. {remedy}")
