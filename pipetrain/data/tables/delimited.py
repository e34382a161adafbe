"""Splits a TSV or CSV file into rows of cells, and finds a CSV file's separator."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pipetrain.data.tables.columns import columns_from_flag
from pipetrain.data.tables.labels import has_verdicts, match_language, match_source_target
from pipetrain.data.tables.request import TableRequest
from pipetrain.data.text import MAX_LINE_BYTES, read_lines
from pipetrain.errors import UserError

FIRST_ROWS = 100
"""How many rows decide the separator and the columns."""

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs"}
_SEPARATOR_HINT = re.compile(r"sep=(.)")  # Excel's first line.


class Row(NamedTuple):
    """One row of a file, with the number of the line that it starts on."""

    line: int
    cells: list[str]
    text: str
    """The row as it stands in the file."""


RowReader = Callable[[], Iterator[Row]]
"""A function that reads a file's rows anew from its start."""


def csv_row_reader(path: Path, request: TableRequest) -> RowReader:
    """Return a reader of a CSV file's rows, split at the separator that the file uses."""
    if hint := _SEPARATOR_HINT.fullmatch(next(read_lines(path), "")):
        return lambda: (row for row in split_rows(path, hint[1]) if row.line > 1)
    return partial(split_rows, path, _find_separator(path, request))


def split_rows(path: Path, separator: str, quoted: bool = True) -> Iterator[Row]:
    """Yield the rows that are not empty."""
    row_lines: list[str] = []
    start, size = 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in read_lines(path):
            if (size := size + len(line)) > MAX_LINE_BYTES:
                raise csv.Error(f"the row is over the limit of {MAX_LINE_BYTES:,} characters")
            row_lines.append(line := line.replace("\r", " "))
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
                yield Row(start, cells, "\n".join(row_lines))
            start, size = reader.line_num + 1, 0
            row_lines.clear()
    except csv.Error as error:
        raise QuotingError(
            f"{path}, line {start}, has a quote that does not enclose a whole cell ({error}). "
            'Write such a cell as "He said ""no""", or save the table as TSV without quoting.'
        ) from None


class QuotingError(UserError):
    """A file breaks CSV's rules for quotes."""


def _find_separator(path: Path, request: TableRequest) -> str:
    """Find the separator that shows a header, or else that gives rows of an even width."""
    scores = {}
    for separator in _SEPARATORS:
        rows: list[Row] = []
        with suppress(QuotingError):
            rows.extend(itertools.islice(split_rows(path, separator), FIRST_ROWS))
        if rows and _is_header(rows[0].cells, request):
            return separator
        widths = [len(row.cells) for row in rows]
        scores[separator] = sum(width > 1 for width in widths), len(set(widths)) == 1
    best = [separator for separator in scores if scores[separator] == max(scores.values())]
    if len(best) > 1 and scores[best[0]][0]:
        one, other = (_SEPARATORS[separator] for separator in best[:2])
        raise UserError(
            f"{path} could be split at {one} or at {other}. Put a header above it that has the "
            f"right one, such as {best[1].join(request.langs)}"
        )
    return best[0]


def _is_header(cells: list[str], request: TableRequest) -> bool:
    """Tell whether cells name the columns of --columns, both languages, or source and target."""
    if request.columns and not any(map(str.isdecimal, request.columns)):
        return request.has_columns(columns_from_flag(cells, request))
    if has_verdicts(cells, request.langs):
        return True
    with suppress(UserError):  # The header's own faults are reported when it is read.
        by_language = match_language(cells, request.langs, "")
        return None not in by_language or None not in match_source_target(cells)
    return True
