"""Decides whether the quotes around a TSV file's cells are a spreadsheet's, or part of the text.

A spreadsheet puts a cell in quotes if it holds a quote, a tab or a line break. Excel also does so
for a comma, and some programs for every cell. In a published corpus, all quotes are text.
"""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from pipetrain.data.tables.columns import columns_by_name
from pipetrain.data.tables.delimited import QuotingError, split_rows
from pipetrain.data.tables.log import log
from pipetrain.data.tables.request import TableRequest
from pipetrain.data.text import read_lines
from pipetrain.errors import UserError

_CELL = re.compile(r'"((?:[^"]|"")*+)"|([^"\t]*)')
_IN_QUOTES = re.compile(r'"((?:[^"]|"")*+)"')


def has_quoting(path: Path, request: TableRequest) -> bool:
    """Tell whether a spreadsheet added the file's quotes. A file that leaves it open is refused."""
    first_line = next((number for number, line in enumerate(read_lines(path), 1) if '"' in line), 0)
    if not first_line:
        return False
    if (counts := _count_cells(path, request)) is None:
        _refuse_edited_export(path)
        return False
    quoted = counts["quoted"] + counts["quoted with comma"]
    bare = counts["bare"] + counts["bare with comma"]
    is_excels = counts["quoted with comma"] and not (counts["quoted"] or counts["bare with comma"])
    if counts["escaped"] or not bare or is_excels:
        log.info(f"{path} has a spreadsheet's quotes around cells, which are left out")
        return True
    # Excel may have quoted those for their commas, before someone edited the file.
    if counts["quoted with comma"] or quoted >= 9 * bare:
        raise _ambiguous_quotes_error(path, first_line)
    return False


def _count_cells(path: Path, request: TableRequest) -> Counter[str] | None:
    """Count the cells by how they are quoted. Return None if no spreadsheet writes such a file."""
    counts: Counter[str] = Counter()
    width = 0
    try:
        for index, row in enumerate(split_rows(path, "\t")):
            # Some programs quote all but the header and numbers.
            is_header = not index and _names_both_sides(row.cells, request)
            offset = 0
            for _ in row.cells:
                match: Any = _CELL.match(row.text, offset)
                inside, outside, offset = match[1], match[2], match.end() + 1
                if row.text[offset - 1 : offset] not in ("", "\t"):
                    return None
                if inside is None:
                    if any(map(str.isalpha, outside)) and not is_header:
                        counts["bare with comma" if "," in outside else "bare"] += 1
                elif "\t" in inside or "\n" in inside:
                    # A quotation that opens in one cell and closes in another changes the width.
                    if {"\t", "\n"} <= set(inside) or (width > 1 and len(row.cells) != width):
                        return None
                    counts["escaped"] += 1
                elif '"' in inside:
                    counts["escaped"] += 1
                else:
                    counts["quoted with comma" if "," in inside else "quoted"] += 1
            width = len(row.cells)
    except QuotingError:
        return None
    return counts


def _names_both_sides(cells: list[str], request: TableRequest) -> bool:
    try:
        return None not in columns_by_name(cells, TableRequest(request.langs), "")
    except UserError:
        return False


def _refuse_edited_export(path: Path) -> None:
    """Refuse a spreadsheet's file with a few stray quotes, which would turn all quotes to text."""
    escaped = quoted = stray = first = 0
    has_bare_comma = False
    for number, line in enumerate(read_lines(path), 1):
        if '"' not in line:
            has_bare_comma = has_bare_comma or "," in line
            continue
        for cell in line.split("\t"):
            if match := _IN_QUOTES.fullmatch(cell):
                escaped, quoted = escaped + ('"' in match[1]), quoted + 1
                first = first or number
            else:
                stray += '"' in cell
    if quoted and (escaped >= stray or (quoted >= 5 * stray and not has_bare_comma)):
        raise _ambiguous_quotes_error(path, first)


def _ambiguous_quotes_error(path: Path, line: int) -> UserError:
    return UserError(
        f"{path} has whole cells in quotes, the first on line {line}, but other rows are not "
        "quoted as a spreadsheet would quote them. If a spreadsheet added the quotes, end the "
        "file's name in .csv. If they are text, make a plain file for each language, with "
        "cut -f1 and cut -f2."
    )
