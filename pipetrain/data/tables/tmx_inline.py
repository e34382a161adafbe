"""Drops the inline codes from a TMX segment. Those codes hold the original document's markup."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from pipetrain.data.scripts import HAN, KANA, SOUTHEAST_ASIAN

INLINE_ELEMENTS = {"bpt", "ept", "it", "ph", "ut", "br"}
"""The elements that hold markup. <br> is not TMX, but some tools write it."""

_BREAK_TYPE = re.compile(r"(x-)?(lb|pb|cb|br|tab|nbsp|.*break|.*newline)", re.IGNORECASE)
# A break or a space in HTML, Word, OpenDocument, RTF or a program's string.
_BREAK = re.compile(
    r"^\s+$|</?(\w+:)?(br|cr|tab|s(?=\s*/)|line-break|p|div|li|td|th|tr|h[1-6r])\b"
    r"|\\([nrt~]|line|par|tab|cell)(?![a-z])|^(\\[nrt])+$|&(nbsp|#0*(9|10|13|160)|#x0*(9|a0?|d));",
    re.IGNORECASE,
)
# What may stand inside a word: a change of font, a bookmark or a soft hyphen.
_INSIDE_WORD = re.compile(
    r"</?(\w+:)?([abiusfgr]\d*|em|strong|span|font|su[bp]|cf|rpr|wbr|bookmark\w*)\b"
    r"|shy|soft.?hyphen|\xad|\\-|^[{}]$|\\(b|i|ul|cf?|f|cs)\d*\b|bold|italic|ulined|bookmark|index",
    re.IGNORECASE,
)
_WORD_ENDS = re.compile(rf"[\w.,:;!?](?<![{HAN}{KANA}{SOUTHEAST_ASIAN}])\w")
_SPACES = re.compile("  +")


@dataclass
class InlineCode:
    """An inline element of a segment, with the markup that it holds."""

    element: str
    type: str
    content: list[str] = field(default_factory=list)

    @property
    def is_break(self) -> bool:
        """Whether the code stands for a line break or a space."""
        markup = "".join(self.content)
        return self.element == "br" or bool(
            _BREAK_TYPE.fullmatch(self.type) or _BREAK.search(markup)
        )

    @property
    def stands_alone(self) -> bool:
        """Whether the code stands for something between words, such as an image or a variable."""
        markup = "".join(self.content)
        return self.element == "ph" and not any(map(_INSIDE_WORD.search, (markup, self.type)))


def join_segment(parts: Sequence[str | InlineCode]) -> str:
    """Join a segment's text, with a space wherever a code kept two words apart."""
    texts: list[str] = []
    has_codes = is_apart = False
    for part in parts:
        if isinstance(part, InlineCode):
            has_codes, is_apart = True, is_apart or part.stands_alone
            if part.is_break:
                texts.append(" ")
        elif part:
            if is_apart and texts and _WORD_ENDS.fullmatch(texts[-1][-1] + part[0]):
                texts.append(" ")
            texts.append(part)
            is_apart = False
    text = "".join(texts)
    return _SPACES.sub(" ", text) if has_codes else text
