"""Finds what a translation must keep as it is: tags, placeholders, addresses and emoji."""

import html
from collections.abc import Iterator
from typing import NamedTuple

import regex

from pipetrain.data.scripts import HAN, KANA, SOUTHEAST_ASIAN

RESERVED = "\ufdd0\ufdd1\ufdd2\ufdd3"
"""Characters that Unicode leaves to programs. Each masks a kind of markup in a line."""

_UNSPACED = HAN + KANA + SOUTHEAST_ASIAN
_WORD = rf"[\w--[{_UNSPACED}]]"
_NAME = r"[\p{L}_][\w:.-]{0,60}+"
_ATTRIBUTE = (
    r"""\s++[\w:@.#-]{1,60}+(?:\s*+=\s*+(?:"[^"]{0,4000}+"|'[^']{0,4000}+'|[^\s"'<>]++))?"""
)
# Attributes without any value are prose, as in `a<b and c>d`, but for a few elements.
_HAS_ATTRIBUTES = r"(?=[^<>]{0,200}=|(?:input|option|button|video|audio|details|select|v|lang)\s)"
_URL_CHARACTER = rf"[[\w~:/?#@!$&'*+,;=%.|-]--[{_UNSPACED}]]"
_URL_REST = (
    rf"(?:{_URL_CHARACTER}|(?<=[/=#])[{_UNSPACED}]++|\([^\s()]{{0,200}}+\)"
    rf"|\[[^\s\[\]/]{{0,60}}+\]|\{{[\w.]{{1,60}}+\}})++"
)
_HOST = rf"(?:{_WORD}[{_WORD}-]{{0,62}}+\.){{1,8}}"
_DOMAINS = (
    "com|org|net|edu|gov|info|io|ai|app|dev|eu|at|au|br|ca|ch|cn|cz|de|es|fr|it|jp|nl|pl|ru|uk"
)
_ADDRESS = rf"""
    (?<![A-Za-z0-9])(?:[a-zA-Z][a-zA-Z0-9+]{{1,15}}+://|www\.(?=\w)|mailto:(?=\w)){_URL_REST}
  | (?<![{_WORD}.+%-])(?:[{_WORD}.]{{1,30}}+')?[{_WORD}.+%-]{{1,64}}+
    @{_HOST}[\p{{L}}&&{_WORD}]{{2,}}+
  | (?<![{_WORD}.@-]){_HOST}
    (?:(?<=\w\w\.)(?:{_DOMAINS})(?!{_WORD})|[a-z]{{2,3}}(?=/\w))(?::\d+)?(?:/{_URL_REST})?
  | (?<![\w.])(?:\d{{1,3}}\.){{3}}(?:\d{{1,2}}|[12]\d\d(?=[:/])|(?<=\.\d\d?\.)\d{{3}})(?!\.?\d)
    (?::\d+)?(?:/{_URL_REST})?
  | (?<![\w\\])(?:\\\\\w|[A-Z]:\\)[^\s<>"|()\[\]]++
"""
_BRACES = r"\{(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\}"  # Up to three deep.
_PICTURE = r"[\p{Extended_Pictographic}\u2190-\u21ff\u2600-\u27bf\p{Emoji_Modifier}]"
_MODIFIERS = r"[\ufe0e\ufe0f\p{Emoji_Modifier}\U000e0020-\U000e007f]*+"

_PATTERNS = {
    "code": r"""
        <(?P<element>(?i:code|script|style|kbd))(?:\s[^<>]{0,500}+)?>
        (?:(?!<(?P=element)).){0,20000}?</(?P=element)>
      | (?<![`\w])`[^`\s](?:[^`']{0,200}+)(?<!\s)`(?![`\w])
      | \\[a-z]{3,30}+(?=\{) | (?<![\w.,;:!?])\\[a-z]{3,30}+
    """,
    "address": rf"<(?:{_ADDRESS})> | {_ADDRESS}",
    "tag": rf"""
        </?{_NAME}\s*+/?> | <{_HAS_ATTRIBUTES}{_NAME}(?:{_ATTRIBUTE}){{1,60}}+\s*+/?>
      | </?\d{{1,2}}/?> | <\d[\d:.]{{4,12}}> | <(?:color|size|font|link)=[^<>]{{1,200}}+>
      | <!--(?:(?!<!--).){{0,4000}}?--> | <!\[CDATA\[ | \]\]> | <[!?][A-Za-z][^<>]{{0,500}}+>
      | \{{\\[^{{}}]{{1,300}}+\}} | \{{%[^{{}}]{{1,300}}+\}}
      | \\[Nnt]
      | \[/?(?:[biu]|url|img|color|size|quote|code)(?:=[^\[\]\s]{{1,300}}+)?\]
      | !?\[(?=[^\[\]]{{1,300}}+\]\([^\s()]{{1,2000}}+\))
      | (?<=\[[^\[\]]{{1,300}})\]\([^\s()]{{1,2000}}+\)
      | (?<![\w*])\*\*(?=\w[^*]{{0,300}}+\*\*) | (?<=\*\*\w[^*]{{0,300}})\*\*(?![\w*])
    """,
    "entity": r"&(?:[A-Za-z][A-Za-z0-9]{1,30}+|\#\d{1,7}+|\#[xX][0-9A-Fa-f]{1,6}+);",
    "placeholder": rf"""
        [$\#%]?(?!\{{\s){_BRACES}
      | \{{\ [$\w.-]{{1,60}}+\ \}}(?<![{{]\ \p{{L}}\ \}})
      | (?<![\d%])%[A-Z_][A-Z0-9_]{{1,40}}+%
      | (?<!\d)%(?:\d{{1,2}}\$|\(\w{{1,60}}+\))?[-+\#0]?(?:\d{{1,3}}|\*)?(?:\.(?:\d{{1,2}}|\*))?
        (?:ll?|hh?|z)?(?:[sd@]|[ifuxXeEgGcrvqpS](?![A-Za-z]))
      | (?<![\d%])%[1-9](?![\d\w]|[.,'’]\w) | %%
      | <%[^<>]{{1,300}}?%> | (?<!\w)__[A-Za-z]\w{{0,60}}?__(?!\w)
      | (?<![\w$])\$[1-3](?!\w|[.,]\d|\s(?i:[mb]il|tril|mi[or]))
      | (?<![\w$])\$(?:[a-z_]|[A-Z][A-Za-z_]{{2}})[A-Za-z0-9_]{{0,60}}+\$?
      | (?<![\w@\#&])[@\#][A-Za-z_]{_WORD}{{1,60}}+(?!@)
    """,
    "emoji": rf"""
        \p{{Regional_Indicator}}{{1,2}} | [0-9\#*]\ufe0f?\u20e3
      | {_PICTURE}{_MODIFIERS}(?:\u200d{_PICTURE}{_MODIFIERS})*+
      | (?<!\S)(?:[:;]-?[()DP]|<3|:[a-z][a-z0-9_+]{{1,30}}+:)(?![^\s.,!?])
      | [{RESERVED}]
    """,
}
_ALTERNATIVES = "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _PATTERNS.items())
_FIRST_IN_WORD = regex.compile(
    rf"\S*?(?:{_ALTERNATIVES})", regex.VERBOSE | regex.VERSION1 | regex.DOTALL
)
# The first word of any markup has one of these, which are many times quicker to find.
_SIGN = regex.compile(
    rf"[<&{{%$@\#`*\[\]\\\u20e3\p{{Regional_Indicator}}{_PICTURE}{RESERVED}]|[.:;]\S|__",
    regex.VERSION1,
)
_WORD_START = regex.compile(r"\S*", regex.REVERSE)
_WORD_END = regex.compile(r"\S*")
_ELEMENT = regex.compile(r"</?(\w+)")
_BLOCKS = regex.compile(
    r"(?i)p|div|li|[oud]l|d[dt]|h[1-6r]|t[dhr]|table|t(?:head|body|foot)|title|option|blockquote"
    r"|section|article|header|footer|nav|(?:fig)?caption|body|head|html|pre"
)
_UNNUMBERED = regex.compile(r"%(?!\d+\$|\(|\{|\d$|\w+%)|\{[:!}]")
_NUMERIC = regex.compile(r"(?i)^%.*[dfiu]$|count|num|total|amount|\{n\}|:[\d.,]*[df]\}")


class Mark(NamedTuple):
    """One piece of markup, and where it is in its line."""

    start: int
    text: str
    kind: str
    """One of code, address, tag, entity, placeholder or emoji."""
    closes: bool = False
    """Whether it is the second tag of a pair."""

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def character(self) -> str:
        """The character that an entity stands for."""
        return html.unescape(self.text)

    @property
    def is_block(self) -> bool:
        """Whether it is a tag that no sentence runs across, such as <p>."""
        element = _ELEMENT.match(self.text) if self.kind == "tag" else None
        return bool(element and _BLOCKS.fullmatch(element[1]))

    @property
    def is_line_break(self) -> bool:
        """Whether it is <br>, or starts with a backslash as a subtitle's line break does."""
        return self.text.lower().startswith(("<br", "\\"))

    @property
    def opens(self) -> bool:
        """Whether it can be the first tag of a pair."""
        is_single = self.is_line_break or self.text.endswith("/>")
        return self.kind == "tag" and not (is_single or self.closes)

    @property
    def keeps_order(self) -> bool:
        """Whether it must stay in order with its like. `%s` and `{}` are filled in by position."""
        return self.kind == "tag" or (
            self.kind == "placeholder" and bool(_UNNUMBERED.match(self.text))
        )

    @property
    def is_number(self) -> bool:
        """Whether it is a placeholder that a number will fill, such as `%d` or `{count}`."""
        return self.kind == "placeholder" and bool(_NUMERIC.search(self.text))


def find_markup(line: str) -> Iterator[Mark]:
    """Yield the markup of a line, in order."""
    position = 0
    while sign := _SIGN.search(line, position):
        start = _WORD_START.match(line, position, sign.start()).start()
        if not (match := _FIRST_IN_WORD.match(line, start)):
            position = _WORD_END.match(line, sign.start()).end()
            continue
        kind, text = next((kind, match[kind]) for kind in _PATTERNS if match[kind])
        if kind == "address":  # The punctuation after it belongs to the sentence.
            text = text.rstrip(".,;:!?'*")
        position = match.start(kind) + len(text)
        ends_bold = text == "**" and not line[position : position + 1].isalnum()
        closes = kind == "tag" and (ends_bold or text.startswith(("</", "[/", "]")))
        yield Mark(match.start(kind), text, kind, closes)
