"""Characters that a vocabulary lacks, and the letters that can stand in for them."""

import logging
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

log = logging.getLogger(__name__)

_ACCENT = re.compile("[\u0300-\u036f]")
_SPACES = re.compile(r"(\s+)")


class ReadableLine(NamedTuple):
    """A source line as a model can best read it."""

    text: str
    """The line, with the base letter in the place of each letter that the vocabulary lacks."""
    lost: str
    """The characters that the model still cannot read, once each and in order."""


class Alphabet:
    """The characters that one side of a vocabulary can spell. Each is looked up once."""

    def __init__(self, has_unknown: Callable[[str], bool]) -> None:
        """`has_unknown` tells whether a text encodes to any unknown token."""
        self._has_unknown = has_unknown
        self._lacking: dict[str, bool] = {}

    def readable(self, line: str) -> ReadableLine:
        """Replace each unknown letter by a plainer one, and list the characters still unknown."""
        if not self.may_lack(line):
            return ReadableLine(line, "")
        words, lost = _SPACES.split(line), dict[str, None]()
        for index, word in enumerate(words):
            # A longer token may hold a character that has no token of its own.
            if self.may_lack(word) and self._has_unknown(word):
                words[index] = "".join(map(self._stand_in, unicodedata.normalize("NFC", word)))
                lost |= dict.fromkeys(filter(self.lacks, words[index]))
        return ReadableLine("".join(words), "".join(lost))

    def may_lack(self, text: str) -> bool:
        """Return whether any character of the text, as given or composed, has no token."""
        if unicodedata.is_normalized("NFC", text):
            return any(map(self.lacks, set(text)))
        return any(map(self.lacks, {*text, *unicodedata.normalize("NFC", text)}))

    def lacks(self, character: str) -> bool:
        """Return whether the vocabulary cannot spell the character."""
        if character not in self._lacking:
            # Doubled, because a vocabulary has other tokens for a word's start or end.
            self._lacking[character] = not character.isspace() and self._has_unknown(character * 2)
        return self._lacking[character]

    def _stand_in(self, character: str) -> str:
        """Return the closest spelling that the vocabulary has, or else the character itself."""
        if not self.lacks(character):
            return character
        usable = (text for text in _plainer_spellings(character) if not any(map(self.lacks, text)))
        return next(usable, character)


def distinct_characters(lines: Iterable[str]) -> list[str]:
    """Return the distinct characters, sorted. A sequence that a tokenizer may compose is one."""
    import regex

    seen = set[str]()
    for line in lines:
        seen.update(line if unicodedata.is_normalized("NFKC", line) else regex.findall(r"\X", line))
    return sorted(seen)


def can_be_token(character: str) -> bool:
    """Return False for spaces and control characters."""
    return not character.isspace() and unicodedata.category(character) != "Cc"


def log_added_characters(characters: Collection[str]) -> None:
    """Log the characters that fine-tuning adds to the vocabulary."""
    if characters:
        count = f"{len(characters):,} characters" if len(characters) > 1 else "a character"
        names = " ".join(map(_display_name, sorted(characters)))
        log.info(f"adding {count} that the vocabulary lacks: {names}")


def _display_name(character: str) -> str:
    """Return the character, or its code point if it would not show by itself."""
    is_visible = character.isprintable() and not unicodedata.category(character).startswith("M")
    return character if is_visible else f"U+{ord(character):04X}"


def _plainer_spellings(character: str) -> Iterator[str]:
    """Yield ever plainer spellings: ệ gives ẹ and then e, ł gives l, and ﬁ gives fi."""
    parts = unicodedata.normalize("NFKD", character)
    yield unicodedata.normalize("NFC", parts)
    yield parts
    if _ACCENT.fullmatch(character):
        yield ""
    if not character.isalpha():  # Without its stroke, ≠ would say the opposite.
        return
    while len(parts) > 1 and unicodedata.combining(parts[-1]):
        parts = parts[:-1]
        yield unicodedata.normalize("NFC", parts)
    name, has_mark, _ = unicodedata.name(parts[0], "").partition(" WITH ")
    if has_mark:
        with suppress(KeyError):
            yield unicodedata.lookup(name)
