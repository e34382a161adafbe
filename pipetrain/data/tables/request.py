"""What a caller wants from a table, and the pairs that a reader gives back."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipetrain.data.tokenizers.interface import Direction
from pipetrain.errors import UserError

SOURCE, TARGET, REJECTED = 0, 1, 2

NumberedPair = tuple[int, *tuple[str, ...]]
"""A pair's line or row number, its source and its target. A side not asked for is empty.

The rejected translation follows, if it is asked for and the row has a place for it.
"""
Columns = list[int | None]
"""The source's column and the target's, counted from 0. None stands for a missing one."""


@dataclass(frozen=True)
class TableRequest:
    """The languages to read from a table, their columns if given, and which sides are wanted."""

    langs: Direction
    columns: tuple[str, ...] = ()
    """The value of --columns: names, or numbers from 1."""
    sides: tuple[int, ...] = (SOURCE, TARGET)
    with_rejected: bool = False
    """Whether to read rejected translations too. A third of `columns` names their column."""

    def __post_init__(self) -> None:
        given, count = ",".join(self.columns), len(self.columns)
        most = 3 if self.with_rejected else 2
        if count and not len(self.sides) <= len(set(self.columns)) == count <= most:
            raise UserError(
                f"found --columns {given}, but expected two different columns, the source's and "
                "the target's, as in --columns 3,4 or --columns question,answer. With "
                "--preference, a third names the rejected translation's."
            )
        if any(name.isdecimal() and not name.strip("0") for name in self.columns):
            raise UserError(f"found --columns {given}, but columns are counted from 1.")

    @property
    def is_pair(self) -> bool:
        """Whether both sides are wanted."""
        return len(self.sides) == 2

    def column(self, side: int) -> str:
        """Return what --columns calls a side. A single name serves whichever side is read."""
        return self.columns[min(side, len(self.columns) - 1)]

    def has_columns(self, columns: Columns) -> bool:
        """Tell whether every wanted side has a column."""
        return all(columns[side] is not None for side in self.sides)

    def keep_wanted(self, columns: Sequence[int | None]) -> Columns:
        """Return the columns with None for a side that is not wanted."""
        return [columns[side] if side in self.sides else None for side in (SOURCE, TARGET)]

    @property
    def advice(self) -> str:
        """The last sentence of an error about a table's columns."""
        if self.with_rejected:
            return (
                "Name the source, the target and the rejected translation with --columns A,B,C, "
                "by name or by number from 1."
            )
        if self.is_pair:
            return "Name the source and the target with --columns A,B, by name or by number from 1."
        return "Name the one to read with --columns, by name or by number from 1."


def quote_cells(cells: Sequence[str]) -> str:
    """Quote the start of the first cells, for a message."""
    return ", ".join(repr(cell[:40]) for cell in cells[:12]) or "none"
