"""Reads the pairs in a TSV or CSV file's rows, with or without a header."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from pipetrain.data.tables.columns import order_by_codes
from pipetrain.data.tables.contents import Content, classify_cell
from pipetrain.data.tables.delimited import FIRST_ROWS, Row, RowReader, csv_row_reader, split_rows
from pipetrain.data.tables.layout import Layout, find_layout
from pipetrain.data.tables.log import log
from pipetrain.data.tables.quoting import has_quoting
from pipetrain.data.tables.request import NumberedPair, TableRequest
from pipetrain.errors import UserError


def read_tsv(path: Path, request: TableRequest) -> Iterator[NumberedPair]:
    rows = partial(split_rows, path, "\t", quoted=has_quoting(path, request))
    return _read_pairs(path, rows, request, is_csv=False)


def read_csv(path: Path, request: TableRequest) -> Iterator[NumberedPair]:
    return _read_pairs(path, csv_row_reader(path, request), request, is_csv=True)


def _read_pairs(
    path: Path, rows: RowReader, request: TableRequest, is_csv: bool
) -> Iterator[NumberedPair]:
    """Yield each row's pair. A row with a separator inside a sentence is left out or refused."""
    if not (first := list(itertools.islice(rows(), FIRST_ROWS))):
        return
    layout = find_layout(path, rows, first, request)
    if not first[layout.start :]:
        return
    source, target = layout.columns
    needed = 1 + max(col for col in (source, target, *layout.codes) if col is not None)
    read = max(needed, 1 + (layout.rejected or 0))  # A row may end before its rejected translation.
    width, has_stray_separator = _stray_separator_test(first[layout.start :], layout, read, is_csv)
    left_out = first_left_out = 0
    for line, cells, _ in itertools.islice(rows(), layout.start, None):
        if len(cells) < needed:
            raise UserError(
                f"{path}, line {line}, has {len(cells)} of the {needed} cells that a pair needs: "
                f"{cells[0][:40]!r}. Expected {'commas or semicolons' if is_csv else 'tabs'} "
                "between the cells. Complete the row, or remove it."
            )
        if cells == layout.header:  # Joined files repeat the header.
            continue
        if len(cells) > width and has_stray_separator(cells):
            # A caller that reads only one side needs a line for every row, so none is left out.
            if is_csv or not request.is_pair:
                remedy = "Put a sentence that holds the separator in quotes."
                raise UserError(
                    f"{path}, line {line}, has {len(cells)} cells, but the first rows have "
                    f"{width}. {remedy if is_csv else 'Replace the tab inside its sentence.'}"
                )
            left_out, first_left_out = left_out + 1, first_left_out or line
            continue
        pair = ["" if col is None else cells[col] for col in (source, target)]
        if layout.rejected is not None:
            pair += cells[layout.rejected : layout.rejected + 1]
        if layout.codes:
            codes = tuple(cells[col] for col in layout.codes)
            pair = order_by_codes(pair, codes, request, f"{path}, line {line},")
        yield line, *pair
    if left_out:
        log.warning(
            f"{path}: left out {left_out:,} of its rows for having more than {width} cells, the "
            f"first on line {first_left_out}. To keep one, replace the tab inside its sentence."
        )


def _stray_separator_test(
    rows: list[Row], layout: Layout, needed: int, is_csv: bool
) -> tuple[int, Callable[[list[str]], bool]]:
    """Return the table's width, and a test of whether a wider row has a separator in a sentence."""
    widths = [len(row.cells) for row in rows]
    if layout.header and (is_csv or len(rows) < 3 or min(widths) <= len(layout.header)):
        width = len(layout.header)
    else:
        width = max(_most_common_width(widths), needed)
    filled = min(max(_most_common_width([_filled_width(row.cells) for row in rows]), needed), width)
    # Behind the pair, some rows may have a score, or a mark that recurs, such as "checked".
    marks = Counter(cell.strip() for row in rows for cell in row.cells[width:])

    def is_note(cell: str) -> bool:
        return marks[cell] > 2 or classify_cell(cell) != Content.SENTENCES

    def has_stray_separator(cells: list[str]) -> bool:
        further = [cell.strip() for cell in cells[filled:] if cell.strip()]
        if filled == needed and not is_csv:
            return not all(map(is_note, further))
        return any(map(str.strip, cells[width:])) if is_csv else bool(further)

    return width, has_stray_separator


def _most_common_width(widths: list[int]) -> int:
    """Return the most frequent width, and the smallest of them in a tie."""
    counts = Counter(widths)
    return min(counts, key=lambda width: (-counts[width], width))


def _filled_width(cells: list[str]) -> int:
    """Count a row's cells up to the last one that is not blank."""
    return max((col + 1 for col, cell in enumerate(cells) if cell.strip()), default=0)
