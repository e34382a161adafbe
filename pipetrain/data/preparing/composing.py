"""NFC as rules inside a sentencepiece model, for other tools that are given the file alone.

pipetrain applies the real NFC first, and the rules leave its result as it is. They know each
character's decomposed spelling, but not marks in an unusual order.
"""

import functools
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipetrain.data.tokenizers.pieces import parse_model

_LAST_DECOMPOSED = 0x2FA1D


@contextmanager
def nfc_table() -> Iterator[str]:
    """A file for the trainer's `normalization_rule_tsv`."""
    with tempfile.TemporaryDirectory(prefix="pipetrain-") as folder:
        (table := Path(folder, "nfc.tsv")).write_text(_rules(), encoding="ascii")
        yield str(table)


def without_table_path(model: bytes) -> bytes:
    """The trainer stores it, but equal text must give equal files."""
    parsed = parse_model(model)
    parsed.normalizer_spec.ClearField("normalization_rule_tsv")
    return parsed.SerializeToString()


@functools.cache
def _rules() -> str:
    rules: dict[str, str] = {}
    for character in map(chr, range(_LAST_DECOMPOSED + 1)):
        if (decomposed := unicodedata.normalize("NFD", character)) != character:
            rules |= dict.fromkeys((character, decomposed), unicodedata.normalize("NFC", character))
    return "".join(f"{_hex(old)}\t{_hex(new)}\n" for old, new in rules.items() if old != new)


def _hex(text: str) -> str:
    return " ".join(f"{ord(character):X}" for character in text)
