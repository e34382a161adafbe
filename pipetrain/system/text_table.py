"""Rows of text in aligned columns."""

from collections.abc import Sequence


def aligned(titles: Sequence[str], sides: str, rows: Sequence[Sequence[object]]) -> str:
    """`sides` has `<` or `>` for each column."""
    lines = [[str(cell) for cell in row] for row in [titles, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    return "\n".join(layout.format(*line).rstrip() for line in lines)
