"""Finds a TSV or CSV file's header, if it has one, and the columns of the two sides."""

import functools
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pipetrain.data.tables.columns import (
    ColumnClassifier,
    choose_columns,
    choose_rejected,
    columns_by_name,
    columns_from_flag,
    language_code_columns,
)
from pipetrain.data.tables.contents import Content, classify_cell, classify_column, look_parallel
from pipetrain.data.tables.delimited import Row, RowReader
from pipetrain.data.tables.labels import (
    has_verdicts,
    is_language_code,
    is_usual_label,
    language_in_label,
    match_language,
    match_mention,
    match_source_target,
    may_be_label,
)
from pipetrain.data.tables.log import log
from pipetrain.data.tables.request import Columns, TableRequest, quote_cells
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.errors import UserError

_HEADER_ROWS = 10  # A title or notes may stand above the header.


@dataclass(frozen=True)
class Layout:
    """Where a TSV or CSV file's pairs start, and in which columns they stand."""

    start: int
    """How many rows stand above the first pair."""
    header: list[str]
    columns: Columns
    codes: list[int] = field(default_factory=list)
    """The columns that give each row's two languages, if there are such."""
    rejected: int | None = None
    """The column of the rejected translations, if they are wanted and there is one."""


def name_is_reversed(path: Path, langs: Direction) -> bool:
    """Tell whether a file's name puts the target first, as news.de-en.tsv does for -s en -t de."""
    return f"{langs[1]}-{langs[0]}" in path.name.split(".")


def find_layout(path: Path, rows: RowReader, first: list[Row], request: TableRequest) -> Layout:
    """Find the header and the sides' columns. `first` has the file's first rows, at least one."""
    top = _skip_title(first)
    header_row = _find_header(path, first, top, request)
    if header_row is None:
        above, start, header, level = top, top, [], logging.WARNING
    else:
        above, start, level = header_row, header_row + 1, logging.INFO
        header = first[header_row].cells
    if above:
        title = first[0].cells[0][:40]
        log.log(
            level,
            f"{path} starts on line {first[above].line}. What stands above is taken for a title, "
            f"and left out: {title!r}",
        )

    @functools.cache
    def classify(column: int) -> Content:
        return classify_column(_column_cells(itertools.islice(rows(), start, None), column))

    where = f"{path}, line {first[above].line},"
    if len(header) == 1 and not request.columns and re.search("[,;]", header[0]):
        raise UserError(
            f"{where} has the header {header[0][:40]!r}, which seems to name several columns. "
            "Put tabs between the cells of a TSV file, or end the file's name in .csv."
        )
    if header and (request.columns or not _is_numbering(header)):
        labels, columns = header, choose_columns(header, request, classify, where)
    elif request.columns:
        columns = choose_columns(first[top].cells, request, classify, where)
        unnamed = [""] * max(len(row.cells) for row in first[top:])
        return Layout(start, [], columns, [], choose_rejected(unnamed, columns, request, where))
    elif not first[start:]:
        return Layout(start, header, [None, None])
    else:
        labels = [""] * max(len(row.cells) for row in first[start:])
        columns = _columns_by_position(path, first[start:], request, classify)
    codes = language_code_columns(labels, columns, request, classify)
    if not (any(labels) or codes):
        if name_is_reversed(path, request.langs):
            columns.reverse()
        if (column := columns[side := request.sides[0]]) is not None:
            name = request.langs[side] or "the text"
            log.info(f"{path} has no header, so {name} is read from column {column + 1}")
        columns = request.keep_wanted(columns)
    return Layout(start, header, columns, codes, choose_rejected(labels, columns, request, where))


def _column_cells(rows: Iterable[Row], column: int) -> Iterator[str]:
    """Yield each row's cell in a column, or "" where a row is too short."""
    return (row.cells[column] if column < len(row.cells) else "" for row in rows)


def _nonblank(row: Row) -> list[str]:
    """Return the cells that are not blank, stripped."""
    return [cell.strip() for cell in row.cells if cell.strip()]


def _skip_title(rows: list[Row]) -> int:
    """Return the index of the first row below a title, which fills only its rows' first cells."""
    has_more = (index for index, row in enumerate(rows) if any(map(str.strip, row.cells[1:])))
    return index if (index := next(has_more, 0)) <= _HEADER_ROWS else 0


def _find_header(path: Path, rows: list[Row], top: int, request: TableRequest) -> int | None:
    """Return the index of the header among the first rows, or None if there is no header."""
    if request.is_pair and len(rows[top].cells) == 1:
        return None  # The separator is at fault, which reading the row reports.
    if any(not name.isdecimal() for name in request.columns):
        lookups = (columns_from_flag(row.cells, request) for row in rows[:_HEADER_ROWS])
        return next((i for i, columns in enumerate(lookups) if request.has_columns(columns)), top)
    for index, row in enumerate(rows[:_HEADER_ROWS]):
        if not _names_both_sides(row, rows[top:index] + rows[index + 1 :], request.langs):
            continue
        pairs = [other for other in rows[:index] if _nonblank(other)[1:] and other.text[0] != "#"]
        if not pairs:
            return index
        if not (request.columns or _is_header(rows[top], rows[top + 1 :], request.langs)):
            raise UserError(
                f"{path}, line {row.line}, looks like a header, but line {pairs[0].line} looks "
                f"like a pair. Make the header the first row. Or: {request.advice}"
            )
    return top if _is_header(rows[top], rows[top + 1 :], request.langs) else None


def _names_both_sides(row: Row, others: list[Row], langs: Direction) -> bool:
    """Tell whether a row is a header with both sides' names, and not a pair with its codes."""
    try:
        columns = match_language(row.cells, langs, "")
    except UserError:  # Two cells name one language. Without a third, they are a pair.
        return len(_nonblank(row)) > 2 and all(map(may_be_label, _nonblank(row)))
    if None in columns:
        return None not in match_source_target(row.cells) or has_verdicts(row.cells, langs)
    return not all(_column_repeats(row, others, col) for col in columns if col is not None)


def _column_repeats(row: Row, others: list[Row], column: int) -> bool:
    """Tell whether the column's other cells are language codes, or the same as this one."""
    cells = list(_column_cells(others, column))
    alike = sum(cell == row.cells[column] or is_language_code(cell) for cell in cells)
    return alike > len(cells) / 2


def _is_header(row: Row, below: list[Row], langs: Direction) -> bool:
    """Recognise a header that does not simply name the two languages."""
    cells = _nonblank(row)
    if _is_numbering(row.cells):
        return True
    if not all(map(may_be_label, cells)) or len(set(cells)) < min(2, len(cells)):
        return False
    labels = [
        "" if not cell.strip() or (cells[2:] and _column_repeats(row, below, col)) else cell.strip()
        for col, cell in enumerate(row.cells)
    ]
    usual_labels = sum(map(is_usual_label, labels))
    if None not in match_mention(labels, langs) or usual_labels >= min(2, len(cells)):
        return True
    if len(set(map(language_in_label, filter(None, labels))) - {None}) > 1:
        return True
    try:
        if columns_by_name(labels, TableRequest(langs), "") != [None, None]:
            return True
    except UserError:  # Both cells name one language, so one translates the other.
        return False
    # A word above a column of numbers or addresses is that column's name.
    not_words = (Content.NUMBERS, Content.ADDRESSES, Content.CODES)
    return len(cells) > 2 and any(
        classify_cell(label) == Content.SENTENCES
        and classify_column(_column_cells(below, col)) in not_words
        for col, label in enumerate(labels)
    )


def _is_numbering(cells: list[str]) -> bool:
    """Tell whether the cells are 0, 1 and so on, as pandas calls unnamed columns."""
    numbers = cells[1:] if cells[:1] == [""] else cells
    return len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))


def _columns_by_position(
    path: Path, rows: list[Row], request: TableRequest, classify: ColumnClassifier
) -> Columns:
    """Choose the sides of a table without a header: its first two columns of sentences."""
    if (width := max(len(row.cells) for row in rows)) == 1:
        # For a pair the separator is at fault, which reading the row reports.
        return [0, 1] if request.is_pair else [0, 0]
    # A column that few rows have is a note, or the result of a stray separator.
    cells = [list(_column_cells(rows, col)) for col in range(width)]
    usual = [col for col in range(width) if 2 * sum(map(bool, cells[col])) > len(cells[col])]
    usual = usual if usual[1:] else list(range(min(width, 2)))
    texts = [col for col in usual if classify(col) == Content.SENTENCES]
    if len(texts) == 1 and not request.is_pair:
        return [texts[0], texts[0]]
    if len(texts) < 2:
        texts = [col for col in usual if classify(col) in (Content.SENTENCES, Content.CATEGORIES)]
    if len(texts) < 2:
        col = next(col for col in usual if col not in texts)
        fault = f"has {classify(col)} in column {col + 1}, where sentences are expected"
        if classify(col) == Content.NOTHING:
            fault = f"has an empty column {col + 1}, where sentences are expected"
    elif _are_pair(texts, cells, classify) and (request.is_pair or not _may_be_prose(path, texts)):
        return [texts[0], texts[1]]
    else:
        fault = "has no header, and several columns that could hold the sentences"
    raise UserError(
        f"{path} {fault}. Line {rows[0].line} has: {quote_cells(rows[0].cells)}. {request.advice}"
    )


def _are_pair(texts: list[int], cells: list[list[str]], classify: ColumnClassifier) -> bool:
    """Tell whether the first two of these columns are the pair, and any others are notes."""
    if look_parallel(cells[texts[0]], cells[texts[1]]):
        return not any(look_parallel(cells[texts[1]], cells[col]) for col in texts[2:])
    if any(classify(col) == Content.CATEGORIES for col in range(texts[0])):
        return False
    return not any(look_parallel(cells[a], cells[b]) for a, b in itertools.pairwise(texts[1:]))


def _may_be_prose(path: Path, texts: list[int]) -> bool:
    """Tell whether a CSV's second column may be only what follows the commas of the first."""
    return ".csv" in path.name.lower() and texts[:2] == [0, 1]
