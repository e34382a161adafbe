"""Classifies what a table's column holds: sentences, or numbers, addresses, codes and the like."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum

from pipetrain.data.tables.labels import ends_like_sentence, is_language_code

_BLOCK_CELLS, _MAX_CELLS = 100, 20_000
_MAJORITY = 0.8  # The share of a column's cells that decides what it holds.
_ADDRESS = re.compile(r"(\w+://|www\.)\S+|[\w.+-]+@[\w-]+\.[\w.-]+", re.IGNORECASE)
# One word of ASCII with a digit, an underscore, or a dot or slash inside: doc_7, menu.open, a3f9.
_IDENTIFIER = re.compile(r"(?=.*(\d|_|\w[./:]\w\w))[\w.:/#+=@|\\-]+", re.ASCII)
_LONGEST_IDENTIFIER = 300
_KEPT_END = 200


class Content(StrEnum):
    SENTENCES = "sentences"
    NUMBERS = "numbers"
    ADDRESSES = "addresses"
    IDENTIFIERS = "identifiers"
    CODES = "language codes"
    CATEGORIES = "a few repeated values"
    NOTHING = "nothing"


def classify_column(cells: Iterable[str]) -> Content:
    """Classify a column by its cells.

    Reading goes on past a start without sentences, as a sorted corpus may have.
    """
    filled = filter(None, map(_shorten, itertools.islice(cells, _MAX_CELLS)))
    first = block = list(itertools.islice(filled, _BLOCK_CELLS))
    while block:
        if _classify_block(block) == Content.SENTENCES:
            return Content.SENTENCES
        if block := list(itertools.islice(filled, _BLOCK_CELLS)):
            block += first[len(block) :]  # A short last block cannot be judged by itself.
    return _classify_block(first) if first else Content.NOTHING


def classify_cell(cell: str) -> Content:
    """Classify one cell as a number, an address, an identifier or a sentence."""
    if not any(map(str.isalpha, cell)):
        return Content.NUMBERS
    if _ADDRESS.fullmatch(cell):
        return Content.ADDRESSES
    if len(cell) <= _LONGEST_IDENTIFIER and _IDENTIFIER.fullmatch(cell):
        return Content.IDENTIFIERS
    return Content.SENTENCES


def look_parallel(one: Sequence[str], other: Sequence[str]) -> bool:
    """Tell whether two columns could be translations: row by row, of like length and ending."""

    def are_alike(cells: tuple[str, str]) -> bool:
        shorter, longer = sorted(len(cell.strip().encode()) for cell in cells)
        same_ending = ends_like_sentence(cells[0]) == ends_like_sentence(cells[1])
        return same_ending and shorter > 0 and longer <= 3 * shorter

    return sum(map(are_alike, zip(one, other, strict=True))) > len(one) / 2


def _shorten(cell: str) -> str:
    """Cut the middle out of a long cell, so that a block of them takes little memory."""
    cell = cell.strip()
    return cell if len(cell) <= 2 * _KEPT_END else cell[:_KEPT_END] + cell[-_KEPT_END:]


def _classify_block(cells: list[str]) -> Content:
    """Classify non-empty cells by what most of them hold, and by how often they repeat."""
    count, different = len(cells), set(cells)
    if count > 1 and sum(map(is_language_code, cells)) >= _MAJORITY * count:
        return Content.CODES
    kinds = Counter(map(classify_cell, cells))
    del kinds[Content.SENTENCES]
    if kinds.total() >= _MAJORITY * count:
        return kinds.most_common(1)[0][0]
    # A sentence with several translations is repeated too, but less often than a category.
    is_punctuated = any(map(ends_like_sentence, different))
    if len(different) <= count / (10 if is_punctuated else 2):
        return Content.CATEGORIES
    return Content.SENTENCES
