"""The one reader for all text: corpora, dictionaries, merges, configs and standard input."""

import codecs
import gzip
import hashlib
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from pipetrain.errors import UserError

MAX_LINE_BYTES = 1_000_000


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """The lines of a UTF-8 file, plain or `.gz`, without their line ends."""
    path = Path(path)
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            yield from stream_lines(file, str(path))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise unreadable(path, error) from None


def stream_lines(file: IO[bytes] | gzip.GzipFile, name: str) -> Iterator[str]:
    """Lines as they arrive. Only a line feed ends one, so that parallel files stay aligned."""
    room = MAX_LINE_BYTES + len(codecs.BOM_UTF8 + b"\r\n")
    for number, raw in enumerate(iter(lambda: file.readline(room), b""), 1):
        if number == 1 and not (raw := raw.removeprefix(codecs.BOM_UTF8)):
            return
        if number == 1 and not raw.endswith(b"\n") and raw.count(b"\r") > 1:
            raise UserError(
                f"{name}, line 1, has several carriage returns and no line feed, as on old Macs. "
                "Save it with LF or CRLF line ends."
            )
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
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise unreadable(path, error) from None


def unreadable(path: Path, error: OSError) -> UserError:
    return UserError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.")


def _is_utf16(raw: bytes) -> bool:
    # Without a byte-order mark, UTF-16 in most alphabets also decodes as UTF-8. It gives itself
    # away by half of the line end beside the line feed, and by a tiny byte in every character.
    return 0 in raw[:1] + raw[-1:] and 4 * sum(byte < 9 for byte in raw) >= len(raw)


def _not_utf8(name: str, number: int, found: str) -> UserError:
    return UserError(f"{name}, line {number}, is not UTF-8: found {found}. Save it as UTF-8.")
