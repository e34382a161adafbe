"""Detects raw text in a prepared folder that no longer says what the folder's ids say."""

import html
import itertools
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.data.corpora.bitext import REJECTED_SUFFIX, find_text_files
from pipetrain.data.corpora.indexed import Sentences
from pipetrain.data.tables.table import READERS
from pipetrain.data.text import checksum, name_and_ending, read_lines
from pipetrain.data.tokenizers.dictionary import UNK
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.errors import UserError

_FIRST_LINES = 200
_SLOW_BYTES_A_SECOND = 1e6
_NO_LETTERS = re.compile(r"[\W_]+")
_BYTE = re.compile("<0x..>")


def check_not_edited(
    folder: Path,
    name: str,
    prefix: Path,
    tokenizer: SubwordTokenizer,
    manifest: dict[str, Any] | None,
    with_rejected: bool = False,
) -> None:
    """Refuse a split whose text was edited after it was prepared. `prefix` starts its ids' names.

    A checksum or a date only raises the suspicion, since copying may change both.
    """
    recorded = manifest["texts"].get(name, {}) if manifest else {}
    changed = [
        path
        for file, digest in recorded.items()
        if (path := folder / file).is_file() and checksum(path) != digest
    ]
    for path in changed:
        # The lines of a table or of cleaned text do not match the ids one to one.
        if (manifest and manifest["cleaning"]) or name_and_ending(path)[1].lower() in READERS:
            raise _edited_error(path, name)
    endings = [(0, tokenizer.source_lang), (1, tokenizer.target_lang)]
    if with_rejected:
        endings.append((1, f"{REJECTED_SUFFIX[1:]}.{tokenizer.target_lang}"))
    for side, ending in endings:
        ids = Path(f"{prefix}.{ending}")
        prepared_at = Path(f"{ids}.idx").stat().st_mtime
        for path in (
            *find_text_files(folder / name, ending),
            *find_text_files(prefix, ending),
            Path(f"{ids}.txt"),
        ):
            if path in changed:
                is_same = _Comparison(path, ids, tokenizer, side).agrees()
            elif path.name in recorded or not path.is_file() or path.stat().st_mtime <= prepared_at:
                is_same = True
            elif path.stat().st_mtime - prepared_at < _copying_seconds(folder):
                is_same = not _Comparison(path, ids, tokenizer, side).is_plainly_edited()
            else:
                is_same = _Comparison(path, ids, tokenizer, side).agrees()
            if not is_same:
                raise _edited_error(path, name)


def _copying_seconds(folder: Path) -> float:
    """Estimate how far the dates of a slow copy's files may lie apart."""
    size = sum(path.stat().st_size for path in folder.iterdir() if path.is_file())
    return 1 + size / _SLOW_BYTES_A_SECOND


def _edited_error(path: Path, name: str) -> UserError:
    return UserError(
        f"{path} changed after {name} was prepared, so the folder's token ids hold other text. To "
        "use the new text, prepare it into another --destdir, or copy the text into a folder of "
        f"its own and give that as DATA. To use the old ids, move {path.name} away."
    )


class _Comparison:
    """A comparison of a text file with one side's ids, whose files start with `prefix`."""

    def __init__(self, path: Path, prefix: Path, tokenizer: SubwordTokenizer, side: int) -> None:
        self._path = path
        self._encode = (tokenizer.encode_source, tokenizer.encode_target)[side]
        self._symbols = (tokenizer.source_dictionary, tokenizer.target_dictionary)[side].symbols
        vocabulary = (tokenizer.vocabulary.source, tokenizer.vocabulary.target)[side]
        self._sentences = Sentences(prefix, vocabulary)

    def agrees(self) -> bool:
        """Tell whether the text is still what the ids were made from."""
        if self._is_exact_input():
            lines, count = read_lines(self._path), len(self._sentences)
            return sum(self._matches(lines)) == count and next(lines, None) is None
        return self._has_same_letters()

    def is_plainly_edited(self) -> bool:
        """Tell an edit of the ids' own text from other text that was copied along with them."""
        with suppress(UserError):  # Text that cannot be read was not the ids' text.
            return self._is_exact_input() and not self._has_same_letters()
        return False

    def _matches(self, lines: Iterator[str]) -> Iterator[bool]:
        """Yield for each line whether it encodes to the stored ids."""
        for index, line in zip(range(len(self._sentences)), lines, strict=False):
            yield np.array_equal(self._encode(line), self._sentences[index])

    def _is_exact_input(self) -> bool:
        """Tell whether the ids were made from this very form of the text, by its first lines."""
        lines = list(itertools.islice(read_lines(self._path), _FIRST_LINES))
        stored = [self._sentences[row] for row in range(min(_FIRST_LINES, len(self._sentences)))]
        spellings = {self._encode(line).tobytes() for line in lines}
        letters = set(map(_letters, lines))
        exact = [ids.tobytes() in spellings for ids in stored]
        # Same letters under other ids mean that a tokeniser came between. An edit may do it once.
        respelled = sum(
            not is_exact and self._letters_of(ids) in letters
            for ids, is_exact in zip(stored, exact, strict=True)
        )
        return respelled <= 1 + len(stored) // 100 and 2 * sum(exact) >= len(stored)

    def _has_same_letters(self) -> bool:
        """Tell whether the ids spell the text's letters, which tokenising and cleaning keep."""
        lines, skipped = map(_letters, read_lines(self._path)), 0
        for index in range(len(self._sentences)):
            ids = self._sentences[index]
            wanted = self._letters_of(ids)
            for line in lines:
                if line == wanted or (wanted is None and self._may_spell(ids, line)):
                    break
                skipped += 1
            else:
                return False
        further = sum(1 for _ in lines)
        return bool(skipped) or not further  # Cleaning does not drop the last lines alone.

    def _letters_of(self, ids: np.ndarray) -> str | None:
        """Return the letters that the ids spell, or None if a token is unknown."""
        parts = self._known_parts(ids)
        return parts[0] if len(parts) == 1 else None

    def _may_spell(self, ids: np.ndarray, letters: str) -> bool:
        """Tell whether the ids could spell `letters`, whatever their unknown tokens stand for."""
        offset = 0
        for part in self._known_parts(ids):
            if (offset := letters.find(part, offset)) < 0:
                return False
            offset += len(part)
        return True

    def _known_parts(self, ids: np.ndarray) -> list[str]:
        """Return the letters of each run of ids between unknown tokens."""
        parts = [""]
        for token in ids[:-1].tolist():
            if token == UNK or _BYTE.fullmatch(self._symbols[token]):
                parts.append("")
            else:
                parts[-1] += self._symbols[token].removesuffix("@@")
        return list(map(_letters, parts))


def _letters(text: str) -> str:
    """Reduce text to what Moses, subwords and lower-casing leave as it is."""
    text = html.unescape(html.unescape(text.replace("@@ ", "")))
    return _NO_LETTERS.sub("", unicodedata.normalize("NFKC", text).casefold())
