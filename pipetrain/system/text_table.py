"""Rows of text in aligned columns."""

from collections.abc import Sequence


def format_table(titles: Sequence[str], alignments: str, rows: Sequence[Sequence[object]]) -> str:
    """Return the rows as a table under `titles`. `alignments` has `<` or `>` for each column."""
    lines = [[str(cell) for cell in row] for row in [titles, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    columns = zip(alignments, widths, strict=True)
    layout = "  ".join(f"{{:{alignment}{width}}}" for alignment, width in columns)
    return "\n".join(layout.format(*line).rstrip() for line in lines)
