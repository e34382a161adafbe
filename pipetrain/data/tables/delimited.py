"""A TSV or CSV file as rows of cells: its line ends and its separator."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pipetrain.data.tables.columns import given_columns
from pipetrain.data.tables.labels import by_language, by_plain_role
from pipetrain.data.tables.request import Request
from pipetrain.data.text import MAX_LINE_BYTES, read_lines
from pipetrain.errors import UserError

FIRST_ROWS = 100
"""How many rows decide the separator and the columns."""

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs"}
_HINT = re.compile(r"sep=(.)")  # Excel's first line.


class Cells(NamedTuple):
    line: int
    cells: list[str]
    text: str
    """As it stands in the file."""


Rows = Callable[[], Iterator[Cells]]
"""Reads a file's rows from its start."""


def csv_rows(path: Path, request: Request) -> Rows:
    if hint := _HINT.fullmatch(next(read_lines(path), "")):
        return lambda: (row for row in split_rows(path, hint[1]) if row.line > 1)
    return partial(split_rows, path, _separator(path, request))


def split_rows(path: Path, separator: str, quoted: bool = True) -> Iterator[Cells]:
    """Yield the rows that are not empty."""
    held: list[str] = []
    start, size = 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in read_lines(path):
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
        raise Misquoted(
            f"{path}, line {start}, has a quote that does not enclose a whole cell ({error}). "
            'Write such a cell as "He said ""no""", or save the table as TSV without quoting.'
        ) from None


class Misquoted(UserError):
    """A file breaks CSV's rules for quotes."""


def _separator(path: Path, request: Request) -> str:
    """Find the separator that shows a header, or else that gives rows of an even width."""
    merits = {}
    for separator in _SEPARATORS:
        rows: list[Cells] = []
        with suppress(Misquoted):
            rows.extend(itertools.islice(split_rows(path, separator), FIRST_ROWS))
        if rows and _is_header(rows[0].cells, request):
            return separator
        widths = [len(row.cells) for row in rows]
        merits[separator] = sum(width > 1 for width in widths), len(set(widths)) == 1
    best = [separator for separator in merits if merits[separator] == max(merits.values())]
    if len(best) > 1 and merits[best[0]][0]:
        one, other = (_SEPARATORS[separator] for separator in best[:2])
        raise UserError(
            f"{path} could be split at {one} or at {other}. Put a header above it that has the "
            f"right one, such as {best[1].join(request.langs)}"
        )
    return best[0]


def _is_header(cells: list[str], request: Request) -> bool:
    if request.columns and not any(map(str.isdecimal, request.columns)):
        return request.is_met(given_columns(cells, request))
    with suppress(UserError):  # The header's own faults are reported when it is read.
        return None not in by_language(cells, request.langs, "") or None not in by_plain_role(cells)
    return True
