"""A TSV or CSV file as rows of cells: its line ends, its separator and its quotes."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from pipetrain.data.tables.columns import find_columns
from pipetrain.data.text import MAX_LINE_BYTES, opened, stream_lines
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.errors import UserError

log = logging.getLogger(__name__)

FIRST_ROWS = 100
"""Those that decide the separator and the columns."""

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs"}
_HINT = re.compile(r"sep=(.)")  # Excel's first line.
_TSV_CELL = re.compile(r'"((?:[^"]|"")*+)"|([^"\t]*)')


class Cells(NamedTuple):
    line: int
    cells: list[str]
    text: str
    """As it stands in the file."""


def tsv_rows(path: Path) -> Iterator[Cells]:
    return _rows(path, "\t", quoted=_has_quoting(path))


def csv_rows(path: Path, langs: Direction) -> Iterator[Cells]:
    if hint := _HINT.fullmatch(next(_lines(path), "")):
        return (row for row in _rows(path, hint[1]) if row.line > 1)
    return _rows(path, _separator(path, langs))


def _rows(path: Path, separator: str, quoted: bool = True) -> Iterator[Cells]:
    """Those that are not empty."""
    held: list[str] = []
    start, size = 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in _lines(path):
            if (size := size + len(line)) > MAX_LINE_BYTES:
                raise csv.Error(f"the row is over the limit of {MAX_LINE_BYTES:,} characters")
            held.append(line := line.replace("\r", " "))
            yield f"{line}\n"

    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_BYTES))
    reader = csv.reader(
        lines(),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=separator != "\t",
        strict=True,
    )
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Cells(start, cells, "\n".join(held))
            start, size = reader.line_num + 1, 0
            held.clear()
    except csv.Error as error:
        raise _Misquoted(
            f"{path}, line {start}, has a quote that does not enclose a whole cell ({error}). "
            'Write such a cell as "He said ""no""", or save the table as TSV without quoting.'
        ) from None


class _Misquoted(UserError):
    pass


def _has_quoting(path: Path) -> bool:
    """Spreadsheets put cells in quotes. In a published corpus, quotes are part of the text."""
    needed = needless = bare = bare_comma = False
    first = 0
    try:
        for index, row in enumerate(_rows(path, "\t")):
            at = 0
            for _ in row.cells:
                match: Any = _TSV_CELL.match(row.text, at)
                inside, outside, at = match[1], match[2], match.end() + 1
                if row.text[at - 1 : at] not in ("", "\t") or {"\t", "\n"} <= set(inside or ""):
                    return False
                if inside is not None:
                    first = first or row.line
                    needed |= any(mark in inside for mark in '"\t\n')
                    needless |= "," not in inside  # Excel also quotes for a comma.
                elif index:  # Some programs quote all but the header and numbers.
                    bare = bare or any(map(str.isalpha, outside))
                    bare_comma |= "," in outside
    except _Misquoted:
        return False
    quoted = needed or not bare or not (needless or bare_comma)
    if first and not quoted:
        log.warning(
            f"{path} has whole cells in quotes, the first on line {first}, and the quotes are kept "
            "as text. If a spreadsheet added them, save the table as CSV."
        )
    elif first:
        log.info(f"{path} has a spreadsheet's quotes around cells, which are left out")
    return quoted


def _separator(path: Path, langs: Direction) -> str:
    """The one that shows a header, or else that gives rows of an even width."""
    merits = {}
    for separator in _SEPARATORS:
        rows: list[Cells] = []
        with suppress(_Misquoted):
            rows.extend(itertools.islice(_rows(path, separator), FIRST_ROWS))
        if any(None not in find_columns(row.cells, langs, str(path)) for row in rows[:1]):
            return separator
        widths = [len(row.cells) for row in rows]
        merits[separator] = sum(width > 1 for width in widths), len(set(widths)) == 1
    best = [separator for separator in merits if merits[separator] == max(merits.values())]
    if len(best) > 1 and merits[best[0]][0]:
        one, other = (_SEPARATORS[separator] for separator in best[:2])
        raise UserError(
            f"{path} could be split at {one} or at {other}. Put a header above it that has the "
            f"right one, such as {best[1].join(langs)}"
        )
    return best[0]


def _lines(path: Path) -> Iterator[str]:
    with opened(path) as file:
        start = file.read(1 << 16).rstrip()
        file.seek(0)
        # Excel for the Mac still offers such line ends.
        is_mac = b"\r" in start and b"\n" not in start
        yield from stream_lines(io.BufferedReader(_LineFeeds(file)) if is_mac else file, str(path))


class _LineFeeds(io.RawIOBase):
    """A file with those in the place of its carriage returns."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._file.read(len(buffer)).replace(b"\r", b"\n")
        buffer[: len(block)] = block
        return len(block)
