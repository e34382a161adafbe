"""Puts text in upper or lower case, apart from its markup."""

import re
from collections.abc import Callable, Collection, Iterator
from functools import cache

import regex

from pipetrain.data.markup import find_markup
from pipetrain.data.tokenizers.languages import standard_code

UPPER_SHARE = 2 / 3
"""The share of --augment-case that goes to upper case, which is the harder to learn."""

_DOTTED_I_LANGUAGES = ("tr", "az")
_WITHOUT_TONOS = str.maketrans("ΆΈΉΊΌΎΏ", "ΑΕΗΙΟΥΩ")
_CASELESS_LETTER = regex.compile(r"[\p{Lo}\p{Georgian}]")
_GEORGIAN = regex.compile(r"(\p{Georgian}+)")
_JOINTS = {"@@ ": "@@ ", "sentencepiece": " "}


def to_upper(text: str, lang: str) -> str:
    """Return the text in capitals, as its language writes them."""
    if _has_dotted_i(lang):
        text = text.replace("i", "\u0130")
    if text.isascii():
        return text.upper()
    # Unicode has capitals for Georgian, which ordinary text does not use.
    parts = _GEORGIAN.split(text)
    parts[::2] = [part.upper().translate(_WITHOUT_TONOS) for part in parts[::2]]
    return "".join(parts)


def to_lower(text: str, lang: str) -> str:
    """Return the text in small letters, as its language writes them."""
    if _has_dotted_i(lang):
        text = text.replace("I", "\u0131")
    return text.replace("\u0130", "i").lower()


def without_case(text: str) -> str:
    """Return a key that is the same for a text in any case, whatever its language."""
    return to_upper(text, "en").replace("\u0130", "I")


def is_in_capitals(token: str) -> bool:
    """Return whether a token is in capitals. A single capital may just begin a word."""
    return token.isupper() and sum(map(str.isalpha, token)) > 1


def can_show_upper(source: str) -> bool:
    """Return whether capitals in this source would plainly ask for capitals in its target.

    A few Latin letters in a Chinese source would not.
    """
    return source != source.upper() and not _CASELESS_LETTER.search(source)


class Recaser:
    """Changes the case of one language's lines, and keeps that of markup and of given tokens."""

    def __init__(
        self,
        lang: str,
        fixed: Collection[str] = (),
        subword_mark: str | None = None,
        inside_words: bool = True,
    ) -> None:
        """`subword_mark` is the value of --remove-bpe for lines that are segmented already.

        `inside_words` says whether the tokenizer finds a `fixed` token within a longer word.
        """
        self._lang, self._joint = lang, _JOINTS.get(subword_mark or "")
        tokens = sorted(filter(None, (t.strip("\u2581 ") for t in fixed)), key=len, reverse=True)
        pattern = "|".join(map(re.escape, tokens))
        if not inside_words:
            pattern = rf"(?<!\S)(?:{pattern})(?!\S)"
        self._fixed = re.compile(pattern) if tokens else None

    def upper(self, line: str) -> str:
        return self._change(line, to_upper)

    def lower(self, line: str) -> str:
        return self._change(line, to_lower)

    def _change(self, line: str, change: Callable[[str, str], str]) -> str:
        parts, done = [], 0
        for start, stop in sorted(self._kept_spans(line)):
            if stop > done:
                start = max(start, done)
                parts += [change(line[done:start], self._lang), line[start:stop]]
                done = stop
        return "".join(parts) + change(line[done:], self._lang)

    def _kept_spans(self, line: str) -> Iterator[tuple[int, int]]:
        """Yield the start and the stop of all that keeps its case. They may overlap."""
        if self._fixed:
            yield from (match.span() for match in self._fixed.finditer(line))
        if not self._joint:
            yield from ((mark.start, mark.end) for mark in find_markup(line))
            return
        # Subwords may divide markup, as in `&ap@@ os;`.
        pieces = line.split(self._joint)
        if marks := list(find_markup("".join(pieces).replace("\u2581", " "))):
            shifts = [number for number, piece in enumerate(pieces) for _ in piece]
            places = [at + shift * len(self._joint) for at, shift in enumerate(shifts)]
            yield from ((places[mark.start], places[mark.end - 1] + 1) for mark in marks)


@cache
def _has_dotted_i(lang: str) -> bool:
    return (standard_code(lang) or "").partition("-")[0] in _DOTTED_I_LANGUAGES
