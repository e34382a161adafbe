"""A TSV or CSV file's layout: its header, if it has one, and the columns of the two sides."""

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pipetrain.data.tables.columns import (
    Contents,
    choose_columns,
    code_columns,
    given_columns,
    named_columns,
)
from pipetrain.data.tables.contents import Content, content_of, content_of_cell, look_parallel
from pipetrain.data.tables.delimited import Cells, Rows
from pipetrain.data.tables.labels import (
    by_language,
    by_mention,
    by_plain_role,
    is_language_code,
    is_usual_label,
    language_named,
    may_be_label,
)
from pipetrain.data.tables.remarks import log
from pipetrain.data.tables.request import Columns, Request, show_cells
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.errors import UserError

_HEADER_ROWS = 10  # A title or notes may stand above the header.


@dataclass(frozen=True)
class Layout:
    start: int
    """How many rows stand above the first pair."""
    header: list[str]
    columns: Columns
    codes: list[int] = field(default_factory=list)
    """The columns that give each row's two languages, if there are such."""


def is_reversed(path: Path, langs: Direction) -> bool:
    """news.de-en.tsv has German first, whichever way it is translated."""
    return f"{langs[1]}-{langs[0]}" in path.name.split(".")


def find_layout(path: Path, rows: Rows, first: list[Cells], request: Request) -> Layout:
    """`first` are the file's first rows, of which there is at least one."""
    top = _top_row(first)
    at = _header_row(path, first, top, request)
    start = top if at is None else at + 1
    header = [] if at is None else first[at].cells
    if above := top if at is None else at:
        title = first[0].cells[0][:40]
        level = logging.WARNING if at is None else logging.INFO
        log.log(
            level,
            f"{path} starts on line {first[above].line}. What stands above is taken for a title, "
            f"and left out: {title!r}",
        )

    @functools.cache
    def contents(column: int) -> Content:
        return content_of(_column(itertools.islice(rows(), start, None), column))

    where = f"{path}, line {first[above].line},"
    if header and (request.columns or not _is_numbering(header)):
        labels, columns = header, choose_columns(header, request, contents, where)
    elif request.columns:
        return Layout(start, [], choose_columns(first[top].cells, request, contents, where))
    elif not first[start:]:
        return Layout(start, header, [None, None])
    else:
        labels = [""] * max(len(row.cells) for row in first[start:])
        columns = _by_position(path, first[start:], request, contents)
    codes = [] if request.columns else code_columns(labels, columns, request.langs, contents)
    if not any(labels):
        if not codes and is_reversed(path, request.langs):
            columns.reverse()
        if not codes and (column := columns[side := request.sides[0]]) is not None:
            name = request.langs[side] or "the text"
            log.info(f"{path} has no header, so {name} is read from column {column + 1}")
        columns = columns if codes else request.only_wanted(columns)
    return Layout(start, header, columns, codes)


def _column(rows: Iterable[Cells], column: int) -> Iterator[str]:
    return (row.cells[column] if column < len(row.cells) else "" for row in rows)


def _filled(row: Cells) -> list[str]:
    return [cell.strip() for cell in row.cells if cell.strip()]


def _top_row(rows: list[Cells]) -> int:
    """Skip a title: rows with nothing but their first cell, above rows that have more."""
    has_more = (at for at, row in enumerate(rows) if any(map(str.strip, row.cells[1:])))
    return at if (at := next(has_more, 0)) <= _HEADER_ROWS else 0


def _header_row(path: Path, rows: list[Cells], top: int, request: Request) -> int | None:
    if request.is_pair and len(rows[top].cells) == 1:
        return None  # The separator is at fault, which reading the row reports.
    if any(not name.isdecimal() for name in request.columns):
        starts = range(min(_HEADER_ROWS, len(rows)))
        named = (at for at in starts if request.is_met(given_columns(rows[at].cells, request)))
        return next(named, top)
    for at, row in enumerate(rows[:_HEADER_ROWS]):
        if not _names_both_sides(row, rows[top:at] + rows[at + 1 :], request.langs):
            continue
        pairs = [above for above in rows[:at] if _filled(above)[1:] and above.text[0] != "#"]
        if not pairs:
            return at
        if not (request.columns or _is_header(rows[top], rows[top + 1 :], request.langs)):
            raise UserError(
                f"{path}, line {row.line}, looks like a header, but line {pairs[0].line} looks "
                f"like a pair. Make the header the first row. Or: {request.advice}"
            )
    return top if _is_header(rows[top], rows[top + 1 :], request.langs) else None


def _names_both_sides(row: Cells, others: list[Cells], langs: Direction) -> bool:
    """Tell a header from a row that gives its own languages, as its neighbours do."""
    try:
        columns = by_language(row.cells, langs, "")
    except UserError:  # Two cells name one language. If they are all, one translates the other.
        return len(_filled(row)) > 2 and all(map(may_be_label, _filled(row)))
    if None in columns:
        return None not in by_plain_role(row.cells)
    return not all(_repeats(row, others, at) for at in columns if at is not None)


def _repeats(row: Cells, others: list[Cells], column: int) -> bool:
    """Tell whether the column's other cells are language codes, or the same as this one."""
    cells = list(_column(others, column))
    alike = sum(cell == row.cells[column] or is_language_code(cell) for cell in cells)
    return alike > len(cells) / 2


def _is_header(row: Cells, below: list[Cells], langs: Direction) -> bool:
    """Recognise a header that does not simply name the two languages."""
    cells = _filled(row)
    if _is_numbering(row.cells):
        return True
    if not all(map(may_be_label, cells)) or len(set(cells)) < min(2, len(cells)):
        return False
    labels = [
        "" if not cell.strip() or (cells[2:] and _repeats(row, below, at)) else cell.strip()
        for at, cell in enumerate(row.cells)
    ]
    if None not in by_mention(labels, langs) or sum(map(is_usual_label, labels)) >= len(cells[:2]):
        return True
    if len(set(map(language_named, filter(None, labels))) - {None}) > 1:
        return True
    try:
        if named_columns(labels, Request(langs), "") != [None, None]:
            return True
    except UserError:  # Both cells name one language, so one translates the other.
        return False
    # A word above a column of numbers or addresses is that column's name.
    not_words = (Content.NUMBERS, Content.ADDRESSES, Content.CODES)
    return len(cells) > 2 and any(
        content_of_cell(label) == Content.SENTENCES and content_of(_column(below, at)) in not_words
        for at, label in enumerate(labels)
    )


def _is_numbering(cells: list[str]) -> bool:
    """pandas calls unnamed columns 0, 1 and so on."""
    numbers = cells[1:] if cells[:1] == [""] else cells
    return len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))


def _by_position(path: Path, rows: list[Cells], request: Request, contents: Contents) -> Columns:
    """Without a header, the sides are the first two columns of sentences, in their order."""
    if (most := max(len(row.cells) for row in rows)) == 1:
        # For a pair the separator is at fault, which reading the row reports.
        return [0, 1] if request.is_pair else [0, 0]
    # A column that few rows have is a note, or the result of a stray separator.
    cells = [list(_column(rows, at)) for at in range(most)]
    usual = [at for at in range(most) if 2 * sum(map(bool, cells[at])) > len(cells[at])]
    usual = usual if usual[1:] else list(range(min(most, 2)))
    texts = [at for at in usual if contents(at) == Content.SENTENCES]
    if len(texts) == 1 and not request.is_pair:
        return [texts[0], texts[0]]
    if len(texts) < 2:
        texts = [at for at in usual if contents(at) in (Content.SENTENCES, Content.CATEGORIES)]
    if len(texts) < 2:
        at = next(at for at in usual if at not in texts)
        fault = f"has {contents(at)} in column {at + 1}, where sentences are expected"
        if contents(at) == Content.NOTHING:
            fault = f"has an empty column {at + 1}, where sentences are expected"
    elif _is_plain(texts, cells, contents) and (request.is_pair or not _may_be_prose(path, texts)):
        return [texts[0], texts[1]]
    else:
        fault = "has no header, and several columns that could hold the sentences"
    raise UserError(
        f"{path} {fault}. Line {rows[0].line} has: {show_cells(rows[0].cells)}. {request.advice}"
    )


def _is_plain(texts: list[int], cells: list[list[str]], contents: Contents) -> bool:
    """Tell whether the first two of these columns are the pair, and any others are notes."""
    are_parallel = look_parallel(cells[texts[0]], cells[texts[1]])
    if not are_parallel and any(contents(at) == Content.CATEGORIES for at in range(texts[0])):
        return False
    rivals = [at for at in texts[2:] if look_parallel(cells[texts[1]], cells[at])]
    if not are_parallel:
        later = (look_parallel(cells[a], cells[b]) for a, b in itertools.pairwise(texts[1:]))
        return not any(later)
    return not rivals


def _may_be_prose(path: Path, texts: list[int]) -> bool:
    """In a CSV of sources alone, the second column may be what follows a sentence's comma."""
    return ".csv" in path.name.lower() and texts[:2] == [0, 1]
