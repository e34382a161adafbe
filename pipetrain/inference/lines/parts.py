"""Divides a line into the parts that a model translates, and the gaps that are copied."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from pipetrain.data.markup import RESERVED, Mark, find_markup
from pipetrain.inference.lines.alignment import Span
from pipetrain.inference.lines.rules import LineRules, Treatment
from pipetrain.inference.lines.sentences import best_break, sentence_starts

# While a line is divided, each mark is masked by one character. HIDDEN markup is left out of what
# the model reads, a WORD gets a stand-in, a BLOCK tag ends a part, and LEARNED markup is shown.
HIDDEN, WORD, BLOCK, LEARNED = tuple(RESERVED)

_STAND_IN_LETTERS = "XQJFGH"  # Letters that are words in hardly any language.
_STAND_IN_NUMBERS = ("14", "16", "17", "18", "19", "23", "26", "27", "28", "29")
_MASK = re.compile(f"[{RESERVED}]")
_CONTENT = re.compile(rf"[^\s{HIDDEN}{LEARNED}](?:.*[^\s{HIDDEN}{LEARNED}])?", re.DOTALL)
_PLAIN = re.compile(rf"[^\s{RESERVED}]")
_BULLET = re.compile(r"(?:[-*•·>]|#{1,6})\s")
_AS_PROSE = str.maketrans({HIDDEN: " ", LEARNED: " ", WORD: "7"})


@dataclass(frozen=True)
class MarkupRun:
    """One or more marks inside a part, which move together."""

    text: str
    marks: tuple[Mark, ...]
    readings: tuple[str, ...]
    """The texts that the model may read in the run's place, tried until it copies one."""
    is_word: bool
    """Whether the run has a place in the grammar of the sentence, as a placeholder has."""
    is_spelling: bool = False
    """Whether the run is an entity for a letter of a word, which a translation may leave out."""

    @property
    def keeps_order(self) -> bool:
        """Whether it must stay in order with other such runs, as tags must."""
        return any(mark.keeps_order for mark in self.marks)

    @property
    def is_gap(self) -> bool:
        """Whether it is a line break, or an entity for a space."""
        return all(mark.is_line_break or mark.character.isspace() for mark in self.marks)

    @property
    def separates(self) -> bool:
        """Whether the letters on its two sides are of two words."""
        return any(m.kind != "tag" or m.is_line_break or m.is_block for m in self.marks)


@dataclass(frozen=True)
class Part:
    """A sentence, or whatever else the model reads at once."""

    prefix: str
    texts: tuple[str, ...]
    """The text before, between and after the runs."""
    runs: tuple[MarkupRun, ...] = ()

    def source(self, readings: list[str]) -> str:
        """Return the text for the model, with one reading for each run."""
        source = self.texts[0]
        for run, reading, text in zip(self.runs, readings, self.texts[1:], strict=True):
            if reading:
                source += reading + text
            elif text[:1].isspace() or text.startswith(tuple(",.;:!?")):
                source = source.rstrip() + text
            elif run.separates and source[-1:].isalnum() and text[:1].isalnum():
                source += f" {text}"
            else:
                source += text
        return self.prefix + (source.strip() if self.runs else source)

    def first_readings(self) -> list[str]:
        """Return the reading that is tried first for each run."""
        return [run.readings[0] for run in self.runs]


@dataclass(frozen=True)
class LineLayout:
    """A line as parts to translate and gaps to copy, with the text of all its markup."""

    parts: list[Part]
    gaps: list[str]
    """The text before, between and after the parts."""
    markup: frozenset[str]
    treatment: Treatment


def divide_line(line: str, rules: LineRules, language: str) -> LineLayout:
    """Divide a line into parts and gaps, as the rules for the model ask."""
    prefix, text = rules.split_prefix(line)
    treatment = rules.treatment(prefix)
    divider = _LineDivider(prefix, text, rules, treatment, language)
    spans = divider.spans()
    markup = frozenset(mark.text for mark in divider.marks.values())
    edges = [0, *(edge for span in spans for edge in span), len(divider.masked)]
    gaps = [divider.unmask(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True)]
    if len(spans) == 1 and not (markup or "".join(gaps).strip()):
        return LineLayout([Part("", (line,))], ["", ""], markup, treatment)
    return LineLayout([divider.part(*span) for span in spans], gaps, markup, treatment)


class _LineDivider:
    """Finds a line's parts. Indices are those of `masked`, which has one character for a mark."""

    def __init__(
        self, prefix: str, text: str, rules: LineRules, treatment: Treatment, language: str
    ) -> None:
        self._prefix, self._rules = prefix, rules
        self._treatment, self._language = treatment, language
        self.marks: dict[int, Mark] = {}
        self._spellings = set[int]()
        pieces, position, length = [], 0, 0
        marks = find_markup(text) if treatment.translates else ()
        for mark in marks:
            if rules.is_text(mark) or _is_subword(mark, text):
                continue
            length += mark.start - position
            self.marks[length] = mark
            if _is_spelling(mark, text):
                self._spellings.add(length)
            pieces += [text[position : mark.start], self._mask(mark, length)]
            position, length = mark.end, length + 1
        self.masked = "".join([*pieces, text[position:]])

    def spans(self) -> list[Span]:
        """Return the span of each part."""
        if not self.marks and not self._treatment.splits and not self._treatment.divides:
            return [(0, len(self.masked))] if self._needs_model(self.masked) else []
        spans = [
            span
            for block in re.finditer(f"[^{BLOCK}]+", self.masked)
            for span in self._spans_in(*block.span())
        ]
        return self._widen_over_learned(spans) if LEARNED in self.masked else spans

    def unmask(self, start: int, end: int) -> str:
        """Return the line's own text for a span, with its markup."""
        if not self.marks:
            return self.masked[start:end]
        return _MASK.sub(lambda mask: self.marks[start + mask.start()].text, self.masked[start:end])

    def part(self, start: int, end: int) -> Part:
        """Return the part for a span, with stand-ins that do not occur in its text."""
        if not self.marks:
            return Part(self._prefix, (self.masked[start:end],))
        groups = self._group_marks(start, end)
        edges = [start, *(edge for group in groups for edge in (group[0], group[-1] + 1)), end]
        texts = tuple(self.masked[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))
        taken = set(re.findall(r"[A-Z]+|\d+", self.masked[start:end].upper()))
        pools = [
            (text for text in pool if text not in taken and self._rules.can_spell(text))
            for pool in (_STAND_IN_LETTERS, _STAND_IN_NUMBERS)
        ]
        return Part(self._prefix, texts, tuple(self._make_run(group, *pools) for group in groups))

    def _mask(self, mark: Mark, index: int) -> str:
        """Return the character that stands for a mark in `masked`."""
        if mark.is_block and self._treatment.splits:
            return BLOCK
        if mark.kind == "entity":
            is_quiet = mark.character.isspace() or mark.character in "\"'“”„‘’«»\xad\u200b"
            return HIDDEN if is_quiet and index not in self._spellings else WORD
        if mark.kind in ("tag", "emoji"):
            return LEARNED if self._rules.has_learned(mark) else HIDDEN
        return WORD

    def _spans_in(self, start: int, end: int) -> Iterator[Span]:
        """Yield the spans of the parts of a text that has no block tag."""
        treatment, starts = self._treatment, []
        if treatment.splits or treatment.divides:
            prose = self.masked[start:end].translate(_AS_PROSE)
            starts = [start + index for index in sentence_starts(prose, self._language)]
        if treatment.splits and len(starts) >= self._rules.sentences_at_once:
            for sentence in pairwise([start, *starts, end]):
                yield from self._split_until_fits(*sentence, [], is_part=False)
        else:
            yield from self._split_until_fits(start, end, starts, is_part=False)

    def _split_until_fits(
        self, start: int, end: int, starts: list[int], is_part: bool
    ) -> Iterator[Span]:
        """Halve a text until it fits: at the `starts` of sentences, or else at the best break."""
        if not (span := self._trim(start, end)):
            return
        start, end = span
        starts = [index for index in starts if start < index < end]
        middle = None
        if self._treatment.divides and not self._fits(start, end, is_part):
            nearest = min(starts, key=lambda index: abs(2 * index - start - end), default=None)
            middle = nearest or best_break(self.masked, start, end)
        if middle is None:
            yield span
            return
        is_part = is_part or not (starts and self._treatment.splits)
        yield from self._split_until_fits(start, middle, starts, is_part)
        yield from self._split_until_fits(middle, end, starts, is_part)

    def _fits(self, start: int, end: int, is_part: bool) -> bool:
        """Return whether the model can be given the span whole."""
        if end - start > 200_000:
            return False
        part = self.part(start, end)
        return self._rules.fits(part.source(part.first_readings()), is_part, self._treatment.splits)

    def _trim(self, start: int, end: int, may_have_bullet: bool = True) -> Span | None:
        """Leave out the spaces and markup at the edges. Return None if all of it is copied."""
        content = _CONTENT.search(self.masked, start, end)
        if not content or not self._needs_model(content[0]):
            return None
        bullet = _BULLET.match(content[0])
        copies_bullets = self._treatment.splits and not self._rules.facts.rewrites_numbers
        if bullet and may_have_bullet and copies_bullets:
            return self._trim(content.start() + bullet.end(), end, may_have_bullet=False)
        first = self.marks.get(content.start())
        if first and first.kind == "address" and content[0][1:].lstrip()[:1].isupper():
            return self._trim(content.start() + 1, end)  # The sentence starts after it.
        return content.span()

    def _needs_model(self, text: str) -> bool:
        """Return whether the text has anything to translate, and is not simply copied."""
        if not self._treatment.translates:
            return bool(text.strip())
        if self._rules.facts.rewrites_numbers:
            return bool(_PLAIN.search(text))
        return any(map(str.isalpha, text))

    def _widen_over_learned(self, spans: list[Span]) -> list[Span]:
        """Widen the parts over the markup beside them that the model has learned to read."""
        widened, masked, floor = [], self.masked, 0
        for number, (start, end) in enumerate(spans, 1):
            before = masked[floor:start]
            start -= len(before[len(before.rstrip(f" {LEARNED}")) :].lstrip())
            spaces = r"\s*" if number == len(spans) else ""
            after = re.compile(f"(?:{spaces}{LEARNED})*").match(masked, end)
            floor = after.end() if after else end
            widened.append((start, floor))
        return widened

    def _group_marks(self, start: int, end: int) -> list[list[int]]:
        """Return the indices of each run's marks."""
        groups: list[list[int]] = []
        for mask in _MASK.finditer(self.masked, start, end):
            index = mask.start()
            if groups and self._belong_together(groups[-1][-1], index):
                groups[-1].append(index)
            else:
                groups.append([index])
        return groups

    def _belong_together(self, one: int, other: int) -> bool:
        """Return whether two marks touch, or are words with only spaces between them."""
        between = self.masked[one + 1 : other]
        if between.strip() or self._is_shown_to_model(one) or self._is_shown_to_model(other):
            return False
        return not between or self.masked[one] == self.masked[other] == WORD

    def _is_shown_to_model(self, index: int) -> bool:
        """Return whether the model gets this mark itself or its character, and no stand-in."""
        mark = self.marks[index]
        if mark.kind == "entity":
            return self.masked[index] == WORD
        return self._rules.has_learned(mark)

    def _make_run(
        self, group: list[int], letters: Iterator[str], numbers: Iterator[str]
    ) -> MarkupRun:
        """Return the run of the marks at these indices. It draws its stand-ins from the pools."""
        marks = tuple(self.marks[index] for index in group)
        text, first = self.unmask(group[0], group[-1] + 1), marks[0]
        is_word = any(self.masked[index] == WORD for index in group)
        if group[0] in self._spellings:
            return MarkupRun(text, marks, (first.character,), is_word, is_spelling=True)
        if self._rules.has_token(text):
            return MarkupRun(text, marks, (text,), is_word)
        readings = []
        if self._is_shown_to_model(group[0]):
            is_entity = first.kind == "entity"
            readings = [first.character if is_entity else text]
            if is_entity and not self._rules.can_spell(first.character):
                readings = []
        elif is_word:
            pools = (numbers, letters) if any(m.is_number for m in marks) else (letters, numbers)
            readings = [stand_in for pool in pools if (stand_in := next(pool, ""))]
        return MarkupRun(text, marks, (*readings, ""), is_word)


def _is_spelling(mark: Mark, text: str) -> bool:
    """Return whether it is an entity inside a word, as in `caf&eacute;` and `it&#39;s`."""
    if mark.kind != "entity" or len(mark.character) > 1:
        return False
    before, after = text[mark.start - 1 : mark.start], text[mark.end : mark.end + 1]
    if mark.character.isalpha():
        return before.isalpha() or after.isalpha()
    return mark.character in "'’" and before.isalpha() and after.isalpha()


def _is_subword(mark: Mark, text: str) -> bool:
    """Return whether it is a piece of a word in text that is segmented with `@@ `."""
    return (
        mark.text.endswith("@@")
        or text.startswith("@@", mark.end)
        or text.endswith("@@ ", 0, mark.start)
    )
