"""Finds the sentences of a line, and the best place to divide a long one."""

import re
from collections.abc import Iterator
from functools import cache, partial
from itertools import pairwise

import regex
import sentencex
from babel.core import get_global

_MAY_END = regex.compile(r"[\p{Sentence_Terminal};\u037e…།]\W{0,200}+\w")
_QUOTES_AND_BRACKETS = re.compile(r"""["“”„‟«»‹›‘‚()\[\]「」『』（）]|(?<!\w)['’]|['’](?!\w)""")
# Tokenised text and French have a space before a closing mark.
_CLOSERS = re.compile(r"""(?:[”’)\]」』）]|["'“‘«»‹›](?!\w))*(?:\s(?:[”)\]]|»(?!\w)))?""")
# sentencex passes over the end of a tokenised sentence, and one before a number.
_PLAIN_END = regex.compile(r"(?<=\p{L} )[.!?](?= \w)|(?<=\p{Ll}{5})\.(?= \d)")
# A headline or a caption often has no full stop. Among several sentences, a capital on one of these
# words shows where it ends.
_MISSING_STOP = {
    "en": regex.compile(r" (?=(?:An|The|Two|Three|Four) [a-z])(?<=\w \w+ \w+ [a-z]{2,} )"),
    "de": regex.compile(
        r" (?=(?:Eine?|Zwei|Drei|Vier) \w)(?<=\w \w+ \w+ \p{L}{2,} )"
        r"(?<!\b(?:d(?:ie|er|as|e[mn])|Film|Buch|Roman|Stück|Lied|Titel) )"
    ),
}
_LIST_NUMBER = re.compile(r"\W*\d{1,3}\.")
_GERMAN_ORDINAL = re.compile(
    r"(?i)\b(?:de[mnrs]|die|das|[aiv]o?m|zu[mr]|beim|ins|ab|bis|und|(?:[smd]?ein|ihr|jed)\w{0,2})"
    r" \d{1,3}\.$"
)
_TITLE = regex.compile(r"\S\s\p{Lu}\p{Ll}\.$")
_WINDOW = 20_000  # Characters. sentencex's time grows faster than a text with many quotes.

_BREAKS = [
    (regex.compile(pattern), regex.compile(pattern, regex.REVERSE))
    for pattern in (
        r"[\p{Sentence_Terminal};:؛]\s|[。！？；：]|\s[–—-]\s|\t",
        r"[,،]\s|[，、]",
        r"(?<!@@)\s|[\u200b་]",  # In segmented text, a word goes on after `@@ `.
        r"(?<![\u200d])(?![\p{M}\u200d])",
    )
]
_REACH = 2000  # Characters on each side of the middle.


def sentence_starts(text: str, language: str) -> list[int]:
    """Return the index at which each sentence but the first starts."""
    language = _two_letter_code(language)
    starts: list[int] = []
    offset = 0
    while True:
        window = text[offset : offset + _WINDOW]
        in_window = list(_starts_in(window, language))
        if len(in_window) > 1 and (pattern := _MISSING_STOP.get(language)):
            in_window = sorted({*in_window, *(space.end() for space in pattern.finditer(window))})
        if offset + _WINDOW >= len(text):
            return starts + [offset + start for start in in_window]
        # The next window starts with this one's last sentence, unless that is most of it.
        starts += [offset + start for start in in_window]
        offset += in_window[-1] if in_window and in_window[-1] > _WINDOW // 2 else _WINDOW


def best_break(text: str, start: int, end: int) -> int | None:
    """Return an index near the middle of text[start:end], between clauses or else words.

    Text without spaces is divided between two characters. None means that it is only one.
    """
    middle, reach = (start + end) // 2, min(_REACH, (end - start) * 2 // 5)
    is_plain = text[middle - reach : middle + reach + 1].replace(" ", "").isalnum()
    for forward, backward in _BREAKS[2:] if is_plain else _BREAKS:  # The first two need marks.
        matches = [
            forward.search(text, middle, min(end, middle + reach + 1)),
            backward.search(text, middle - reach, middle + 1),
        ]
        if places := [match.end() for match in matches if match and start < match.end() < end]:
            return min(places, key=lambda place: abs(place - middle))
    return None


def _starts_in(text: str, language: str) -> Iterator[int]:
    """Yield sentencex's boundaries, and those between whole sentences inside a quotation."""
    if not _MAY_END.search(text):
        return
    outer = {*_sentence_ends(text, text, language), *(m.end() for m in _PLAIN_END.finditer(text))}
    # sentencex never splits between quotes or brackets, and a model would drop half of those.
    unquoted = _QUOTES_AND_BRACKETS.sub(" ", text)
    inner = set(_sentence_ends(unquoted, text, language)) if unquoted != text else set()
    start = 0
    for end, next_end in pairwise(
        [*sorted(filter(partial(_has_gap, text), outer | inner)), len(text)]
    ):
        before, after = text[start:end], text[end:next_end]
        if _is_boundary(before, after, is_quoted=end not in outer):
            start = next_end - len(after.lstrip())
            yield start


def _has_gap(text: str, end: int) -> bool:
    """Return whether a space follows, or the script needs none. `file.Txt` is one word."""
    stop = _without_closers(text[max(0, end - 8) : end]).rstrip()[-1:]
    return text[end : end + 1].isspace() or not stop.isascii()


def _sentence_ends(shown: str, text: str, language: str) -> Iterator[int]:
    """Yield the ends of the sentences in `shown`, each with the closing quotes that `text` has."""
    for sentence in sentencex.get_sentence_boundaries(language, shown)[:-1]:
        end = sentence["start_index"] + len(sentence["text"].rstrip())
        closers = _CLOSERS.match(text, end)
        yield closers.end() if closers else end


def _is_boundary(before: str, after: str, is_quoted: bool) -> bool:
    """Return False for a false boundary after an ordinal, a title or an abbreviation."""
    next_word = regex.search(r"[\p{L}\p{N}]", after)
    if not (next_word and before.strip()) or _LIST_NUMBER.fullmatch(before):
        return False
    last_word = before.rsplit(None, 1)[-1]
    if not after[0].isspace():
        return not (last_word[-1] in "」』" and after.startswith(("と", "って")))
    if _GERMAN_ORDINAL.search(before[-20:]) or _TITLE.search(before[-5:]):
        return False
    if is_quoted and min(len(before.split()), len(after.split())) < 2:
        return False
    if next_word[0].islower():
        if last_word[-1] not in ".!?" and _without_closers(last_word) != last_word:
            return False
        if last_word.endswith(("..", "…")) or re.search(r"\d\.$", last_word):
            return False
        # In text with capitals, a short word before a small letter is an abbreviation.
        is_short = last_word.endswith(".") and 1 < len(last_word) <= 4
        return not (is_short and before != before.lower())
    return True


def _without_closers(word: str) -> str:
    """Strip closing quotes and brackets from the end of a word."""
    return word.rstrip("\"'“”‘’«»‹›)]」』）")


@cache
def _two_letter_code(language: str) -> str:
    """Turn `deu_Latn` or `de-CH` into `de`. sentencex reads a code that it lacks as English."""
    code = re.split("[-_.]", language.lower())[0]
    return get_global("language_aliases").get(code, code).partition("_")[0] or "en"
