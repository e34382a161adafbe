"""The pairs in a TSV or CSV file's rows, with or without a header."""

import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from pipetrain.data.tables.columns import Row, find_columns, lacking, names_a_language
from pipetrain.data.tables.delimited import FIRST_ROWS, Cells, csv_rows, tsv_rows
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.errors import UserError

log = logging.getLogger(__name__)

_HEADER_ROWS = 10  # A title or notes may stand above the header.
_NUMBER = re.compile(r"\s*-?\d+([.,]\d+)?\s*")


def read_tsv(path: Path, langs: Direction) -> Iterator[Row]:
    return _pairs(path, tsv_rows(path), langs, is_csv=False)


def read_csv(path: Path, langs: Direction) -> Iterator[Row]:
    return _pairs(path, csv_rows(path, langs), langs, is_csv=True)


def is_reversed(path: Path, langs: Direction) -> bool:
    """news.de-en.tsv has German first, whichever way it is translated."""
    return f"{langs[1]}-{langs[0]}" in path.name.split(".")


def _pairs(path: Path, rows: Iterator[Cells], langs: Direction, is_csv: bool) -> Iterator[Row]:
    if not (first := list(itertools.islice(rows, FIRST_ROWS))):
        return
    header: list[str] = []
    if found := _header(path, first, langs):
        at, (source, target) = found
        header, first = first[at].cells, first[at + 1 :]
    else:
        first = _without_title(path, first, langs)
        _check_no_header_is_needed(path, first, langs)
        source, target = (1, 0) if is_reversed(path, langs) else (0, 1)
        log.info(f"{path} has no header, so {langs[0]} is read from column {source + 1}")
    width, needed = len(header or first[0].cells), max(source, target) + 1
    wider = first_wider = 0
    for line, cells, _ in itertools.chain(first, rows):
        if len(cells) < needed:
            raise UserError(
                f"{path}, line {line}, has {len(cells)} of the {needed} cells that a pair needs: "
                f"{cells[0][:40]!r}. Expected {'commas or semicolons' if is_csv else 'tabs'} "
                "between the cells. Complete the row, or remove it."
            )
        if len(cells) > width and any(map(str.strip, cells[width:])):
            if is_csv:
                raise UserError(
                    f"{path}, line {line}, has {len(cells)} cells, but the first row has {width}. "
                    "Put a sentence that holds the separator in quotes."
                )
            wider, first_wider = wider + 1, first_wider or line
        if cells != header:  # Joined files repeat it.
            yield line, cells[source], cells[target]
    if wider:
        log.warning(
            f"{path} has more than {width} cells in {wider:,} of its rows, the first on line "
            f"{first_wider}. The further cells are left out, so replace a tab inside a sentence."
        )


def _header(path: Path, rows: list[Cells], langs: Direction) -> tuple[int, list[int]] | None:
    """Its place among the rows, and the two columns."""
    for at, row in enumerate(rows[:_HEADER_ROWS]):
        found = find_columns(row.cells, langs, f"{path}, line {row.line},")
        if len(columns := [column for column in found if column is not None]) < 2:
            continue
        for above in rows[:at]:
            if sum(bool(cell.strip()) for cell in above.cells) > 1 and above.text[0] != "#":
                raise UserError(
                    f"{path}, line {row.line}, looks like a header, but line {above.line} looks "
                    "like a pair. Make the header the first row."
                )
        if at:
            log.info(f"{path} has its header on line {row.line}; what stands above is left out")
        return at, columns
    return None


def _without_title(path: Path, rows: list[Cells], langs: Direction) -> list[Cells]:
    """Above the first pair, a row with nothing but its first cell is no pair."""
    at = next((at for at, row in enumerate(rows) if any(map(str.strip, row.cells[1:]))), 0)
    if not 0 < at <= _HEADER_ROWS or find_columns(rows[0].cells, langs, str(path)) != [None, None]:
        return rows
    log.warning(
        f"{path} has its first pair on line {rows[at].line}. What stands above is taken for a "
        f"title, and left out: {rows[0].cells[0][:40]!r}"
    )
    return rows[at:]


def _check_no_header_is_needed(path: Path, rows: list[Cells], langs: Direction) -> None:
    where, labels = f"{path}, line {rows[0].line},", [cell.strip() for cell in rows[0].cells]
    if len(labels) == 1:  # The separator is at fault, which reading the row reports.
        return
    found = find_columns(labels, langs, where)
    if found != [None, None] or len({label for label in labels if names_a_language(label)}) > 1:
        raise lacking(f"{where} looks like a header, but", "column", labels, found, langs)
    below = [row.cells for row in rows[1:] if len(row.cells) > 1]
    for column in (0, 1):
        if len(below) > 1 and all(_NUMBER.fullmatch(cells[column]) for cells in below):
            raise UserError(
                f"{path} has numbers in column {column + 1}, where sentences are expected. Put a "
                f"header above it that calls the right columns {langs[0]} and {langs[1]}."
            )
