"""Spells Unicode's NFC as rules inside a sentencepiece model, for tools that get only that file.

pipetrain applies the real NFC first, and the rules leave its result as it is. The rules know each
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
    """Write the rules to a temporary file, for the trainer's `normalization_rule_tsv`."""
    with tempfile.TemporaryDirectory(prefix="pipetrain-") as folder:
        (table := Path(folder, "nfc.tsv")).write_text(_rules(), encoding="ascii")
        yield str(table)


def without_table_path(model: bytes) -> bytes:
    """Remove the rule file's temporary path from a model, so that equal text gives equal files."""
    parsed = parse_model(model)
    parsed.normalizer_spec.ClearField("normalization_rule_tsv")
    return parsed.SerializeToString()


@functools.cache
def _rules() -> str:
    """Return a TSV line, from spelling to composed form, for each character that decomposes."""
    rules: dict[str, str] = {}
    for character in map(chr, range(_LAST_DECOMPOSED + 1)):
        if (decomposed := unicodedata.normalize("NFD", character)) != character:
            rules |= dict.fromkeys((character, decomposed), unicodedata.normalize("NFC", character))
    return "".join(f"{_hex(old)}\t{_hex(new)}\n" for old, new in rules.items() if old != new)


def _hex(text: str) -> str:
    """Spell text as its code points in hexadecimal."""
    return " ".join(f"{ord(character):X}" for character in text)
