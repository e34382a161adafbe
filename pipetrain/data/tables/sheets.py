"""The pairs in a TSV or CSV file's rows, with or without a header."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from pipetrain.data.tables.columns import is_other_way_round, other_languages
from pipetrain.data.tables.contents import Content, content_of_cell
from pipetrain.data.tables.delimited import FIRST_ROWS, Cells, Rows, csv_rows
from pipetrain.data.tables.layout import Layout, find_layout
from pipetrain.data.tables.quoting import tsv_rows
from pipetrain.data.tables.remarks import log
from pipetrain.data.tables.request import Request, Row
from pipetrain.errors import UserError


def read_tsv(path: Path, request: Request) -> Iterator[Row]:
    return _pairs(path, tsv_rows(path, request), request, is_csv=False)


def read_csv(path: Path, request: Request) -> Iterator[Row]:
    return _pairs(path, csv_rows(path, request), request, is_csv=True)


def _pairs(path: Path, rows: Rows, request: Request, is_csv: bool) -> Iterator[Row]:
    if not (first := list(itertools.islice(rows(), FIRST_ROWS))):
        return
    layout = find_layout(path, rows, first, request)
    if not first[layout.start :]:
        return
    source, target = layout.columns
    needed = 1 + max(at for at in (source, target, *layout.codes) if at is not None)
    width, is_split = _split_row_test(first[layout.start :], layout, needed, is_csv)
    left_out = first_left_out = 0
    for line, cells, _ in itertools.islice(rows(), layout.start, None):
        if len(cells) < needed:
            raise UserError(
                f"{path}, line {line}, has {len(cells)} of the {needed} cells that a pair needs: "
                f"{cells[0][:40]!r}. Expected {'commas or semicolons' if is_csv else 'tabs'} "
                "between the cells. Complete the row, or remove it."
            )
        if cells == layout.header:  # Joined files repeat it.
            continue
        if len(cells) > width and is_split(cells):
            # One side is read by itself for a result that must have a line for every row.
            if is_csv or not request.is_pair:
                remedy = "Put a sentence that holds the separator in quotes."
                raise UserError(
                    f"{path}, line {line}, has {len(cells)} cells, but the first rows have "
                    f"{width}. {remedy if is_csv else 'Replace the tab inside its sentence.'}"
                )
            left_out, first_left_out = left_out + 1, first_left_out or line
            continue
        pair = ["" if at is None else cells[at] for at in (source, target)]
        if layout.codes:
            codes = tuple(cells[at] for at in layout.codes)
            if (reverse := is_other_way_round(codes, request.langs)) is None:
                raise other_languages(f"{path}, line {line},", codes, request)
            pair = pair[::-1] if reverse else pair
        yield line, pair[0], pair[1]
    if left_out:
        log.warning(
            f"{path}: left out {left_out:,} of its rows for having more than {width} cells, the "
            f"first on line {first_left_out}. To keep one, replace the tab inside its sentence."
        )


def _split_row_test(
    rows: list[Cells], layout: Layout, needed: int, is_csv: bool
) -> tuple[int, Callable[[list[str]], bool]]:
    """Return the table's width, and a test of whether a wider row has a separator in a sentence."""
    widths = [len(row.cells) for row in rows]
    if layout.header and (is_csv or len(rows) < 3 or min(widths) <= len(layout.header)):
        width = len(layout.header)
    else:
        width = max(_commonest(widths), needed)
    filled = min(max(_commonest([_filled_width(row.cells) for row in rows]), needed), width)
    # Behind the pair, some rows may have a score, or a mark that recurs, such as "checked".
    marks = Counter(cell.strip() for row in rows for cell in row.cells[width:])

    def is_note(cell: str) -> bool:
        return marks[cell] > 2 or content_of_cell(cell) != Content.SENTENCES

    def is_split(cells: list[str]) -> bool:
        further = [cell.strip() for cell in cells[filled:] if cell.strip()]
        if filled == needed and not is_csv:
            return not all(map(is_note, further))
        return any(map(str.strip, cells[width:])) if is_csv else bool(further)

    return width, is_split


def _commonest(widths: list[int]) -> int:
    counts = Counter(widths)
    return min(counts, key=lambda width: (-counts[width], width))


def _filled_width(cells: list[str]) -> int:
    return max((at + 1 for at, cell in enumerate(cells) if cell.strip()), default=0)
