"""Guesses which place in a translation matches a place in its source."""

import bisect
from collections import Counter, defaultdict

import regex

from pipetrain.data.markup import RESERVED
from pipetrain.data.scripts import HAN, KANA, SOUTHEAST_ASIAN

_UNSPACED = HAN + KANA + SOUTHEAST_ASIAN
_LETTER = rf"[\w--[{_UNSPACED}]]"
WORDS = regex.compile(
    rf"<unk>|[{_UNSPACED}]\p{{M}}*|[{RESERVED}]"
    rf"|{_LETTER}+(?:(?:['’-]|@@ |(?<=\d)[.,:](?=\d)){_LETTER}+)*",
    regex.VERSION1,
)
"""In a script without spaces, each character counts as a word."""
_PUNCTUATION = regex.compile(r"[,;:.!?()，、；：。！？]")
_MIN_SIMILARITY = 0.35

Span = tuple[int, int]
"""The start and the end of a piece of text, as `re.Match.span` gives them."""


class Alignment:
    """Pairs of matching places, in the same order on both sides, and straight lines between."""

    def __init__(self, source: str, target: str) -> None:
        self._source, self._target = source, target
        self._points = [(0, 0), (len(source), len(target))]

    def add(self, source: Span, target: Span) -> bool:
        """Record that two spans match, and return True, unless that crosses an earlier match."""
        first, last = (source[0], target[0]), (source[1], target[1])
        index = bisect.bisect(self._points, first, hi=len(self._points) - 1)
        before, after = self._points[index - 1], self._points[index]
        if before[1] > first[1] or after[0] < last[0] or after[1] < last[1]:
            return False
        self._points[index:index] = [first, last]
        return True

    def add_shared_text(self) -> None:
        """Match the punctuation, names and numbers that both sides have equally often."""
        sources, targets = _landmarks(self._source), _landmarks(self._target)
        for text, spans in sources.items():
            if len(targets.get(text, ())) == len(spans):
                for pair in zip(spans, targets[text], strict=True):
                    self.add(*pair)

    def guess(self, place: int) -> float:
        """Return the index in the target that matches one in the source, by interpolation."""
        index = bisect.bisect(self._points, (place, -1), lo=1, hi=len(self._points) - 1)
        (source_a, target_a), (source_b, target_b) = self._points[index - 1 : index + 1]
        return target_a + (target_b - target_a) * (place - source_a) / max(source_b - source_a, 1)

    def find_phrase(self, source: Span, translation: str) -> Span | None:
        """Return the words of the target that are most like a phrase or its own translation."""
        phrase = self._source[source[0] : source[1]]
        wanted = [_trigrams(phrase), _trigrams(translation)]
        size = len(WORDS.findall(phrase))
        longest = 1 + max(size, min(len(WORDS.findall(translation)), 3 * size))
        words = [word.span() for word in WORDS.finditer(self._target)]
        expected = self.guess(source[0])
        best, best_score = None, 0.0
        for first, (start, _) in enumerate(words):
            for count, (_, end) in enumerate(words[first : first + longest], 1):
                trigrams = _trigrams(self._target[start:end])
                similarity = max(_dice(trigrams, other) for other in wanted)
                distance = abs(start - expected) / len(self._target)
                score = similarity - 0.3 * distance - 0.05 * min(abs(count - size), 3)
                if similarity >= _MIN_SIMILARITY and score > best_score:
                    best, best_score = (start, end), score
        return best


def _landmarks(text: str) -> dict[str, list[Span]]:
    """Return the spans of the punctuation, numbers and longer words, by their folded text."""
    spans = defaultdict(list)
    for match in [*_PUNCTUATION.finditer(text), *WORDS.finditer(text)]:
        if len(match[0]) > 3 or not (match[0].isalpha() or match[0] in RESERVED):
            spans[match[0].casefold()].append(match.span())
    return spans


def _trigrams(text: str) -> Counter[str]:
    """Count the character trigrams of the text's words, ignoring case."""
    spaced = f" {' '.join(WORDS.findall(text.casefold()))} "
    return Counter(spaced[index : index + 3] for index in range(len(spaced) - 2))


def _dice(one: Counter[str], other: Counter[str]) -> float:
    """Return the Dice coefficient of two multisets: 0 if they are disjoint, and 1 if equal."""
    return 2 * (one & other).total() / max(one.total() + other.total(), 1)
