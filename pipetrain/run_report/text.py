"""The report's tables as text for a terminal of 80 columns."""

import math
import textwrap
from collections.abc import Sequence
from itertools import zip_longest

import wcwidth

from pipetrain.run_report.tables import Table

_WIDTH = 80
_GAP = "  "
_NARROWEST = 16  # More runs share a line only while each can have this width.
_ALWAYS_TOGETHER = 3


def format_report(labels: Sequence[str], tables: Sequence[Table]) -> str:
    """Return the tables one below another."""
    return "\n\n".join(_format_table(labels, table) for table in tables)


def _format_table(labels: Sequence[str], table: Table) -> str:
    """Return one table. The runs that do not fit beside the first ones follow below them."""
    rows = [[table.title, *labels], *([_GAP + name, *cells] for name, *cells in table.rows)]
    names, *columns = (list(map(_printable, column)) for column in zip(*rows, strict=True))
    if len(labels) == 1:  # A single column needs no heading.
        title = names[0] if table.is_detail else columns[0][0]
        lines = [title, *_format_columns(names[1:], [columns[0][1:]])]
    elif table.rows:
        lines = []
        for group in _groups_that_fit(names, columns):
            lines += [*_format_columns(names, group), ""]
        lines.pop()
    else:
        lines = [names[0]]
    for note in table.notes:
        lines += textwrap.wrap(
            _printable(note),
            _WIDTH,
            initial_indent=_GAP,
            subsequent_indent=2 * _GAP,
            break_long_words=False,  # A signature is copied whole.
            break_on_hyphens=False,
        )
    return "\n".join(lines)


def _groups_that_fit(names: list[str], columns: list[list[str]]) -> list[list[list[str]]]:
    """Split the runs' columns into as few groups of about one size as the width allows."""
    needed = len(_GAP) + min(_NARROWEST, max(map(_width, columns)))
    most = max(_ALWAYS_TOGETHER, (_WIDTH - _width(names)) // needed)
    size = math.ceil(len(columns) / math.ceil(len(columns) / most))
    return [columns[start : start + size] for start in range(0, len(columns), size)]


def _format_columns(names: list[str], columns: list[list[str]]) -> list[str]:
    """Return the rows' lines. The widest columns are narrowed to fit, and their cells wrap."""
    widths = list(map(_width, columns))
    room = max(_WIDTH - _width(names) - len(_GAP) * len(columns), _NARROWEST)
    while sum(widths) > room:
        widths[widths.index(max(widths))] -= 1
    lines = []
    for name, *cells in zip(names, *columns, strict=True):
        wrapped = [[name], *map(wcwidth.wrap, cells, widths)]
        for parts in zip_longest(*wrapped, fillvalue=""):
            lines.append(_GAP.join(map(wcwidth.ljust, parts, [_width(names), *widths])).rstrip())
    return lines


def _width(column: Sequence[str]) -> int:
    return max(map(wcwidth.width, column), default=0)


def _printable(text: str) -> str:
    """Spell out the control characters in a user's text, which a terminal would obey."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
