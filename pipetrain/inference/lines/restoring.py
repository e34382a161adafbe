"""Puts a line's markup into its translation, each piece exactly once."""

import bisect
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate

import regex

from pipetrain.data.markup import RESERVED, Mark, find_markup
from pipetrain.data.scripts import HAN, KANA
from pipetrain.data.tokenizers.segmenter import LINE_BREAK
from pipetrain.inference.lines.alignment import WORDS, Alignment, Span
from pipetrain.inference.lines.parts import WORD, MarkupRun, Part

_MOST_PHRASES = 8  # In one part
_LONGEST_PHRASE = 100  # In characters
_MOST_LITERALS = 500
_UNSPACED = re.compile(f"[{HAN}{KANA}\u3000-\u303f\uff01-\uff65]")
_AFTER_ADDRESS = re.compile(r"""[.,;:!?)\]"”“»]*(?:\s|$)|<|[，。、；：！？）]""")
_JOINS_LEFT = regex.compile(r"[\p{M}\u200d\p{Emoji_Modifier}]")
_CLOSING = tuple(",.;:!?)，。、；：！？）")


def find_readings(part: Part, readings: Sequence[str], translation: str) -> dict[int, Span]:
    """Return where the model has copied each run's reading.

    A copy does not count if it is out of order, or if a stand-in occurs twice: one may be a word.
    """
    has_capitals = translation != translation.lower()
    runs, matches = defaultdict(list), defaultdict(list)
    for index, reading in enumerate(readings):
        if reading:
            runs[reading.lower()].append(index)
    if not runs:
        return {}
    for match in re.finditer(_readings_pattern(readings, has_capitals), translation):
        matches[match[0].lower()].append(match.span())
    copies: dict[int, Span] = {}
    for reading, indices in runs.items():
        if not (_is_stand_in(part.runs[indices[0]], reading) and matches[reading][1:]):
            copies.update(zip(indices, matches[reading], strict=False))
    floor = 0
    for index, (start, end) in sorted(copies.items()):
        if part.runs[index].keeps_order and start < floor:
            del copies[index]
        elif part.runs[index].keeps_order:
            floor = end
    return copies


def tagged_phrases(part: Part, readings: Sequence[str]) -> dict[int, str]:
    """Return the texts that stand between a pair of hidden tags, by their index in `part.texts`.

    The translation of each by itself shows which words the tags belong around.
    """
    if not part.runs:
        return {}
    phrases = {}
    for index, text in enumerate(part.texts):
        sides = [run for run in (index - 1, index) if 0 <= run < len(part.runs)]
        opened = index == 0 or part.runs[index - 1].marks[-1].opens
        closed = index == len(part.runs) or part.runs[index].marks[0].closes
        is_hidden = not any(readings[run] for run in sides)
        if opened and closed and is_hidden and any(map(str.isalpha, text)):
            phrases[index] = text.strip()
    short = [item for item in phrases.items() if len(item[1]) <= _LONGEST_PHRASE]
    return dict(short[:_MOST_PHRASES])


def restore(
    part: Part,
    readings: Sequence[str],
    translation: str,
    phrases: Mapping[int, str],
    markup: Collection[str],
    is_text: Callable[[Mark], bool],
) -> str:
    """Return the translation with the part's runs, and without any markup of the model's own.

    `phrases` has the translations of `tagged_phrases`, and `markup` all that the line has.
    """
    translation = re.sub(f"[{RESERVED}]", "", translation)
    copies = sorted(find_readings(part, readings, translation).items(), key=lambda item: item[1])
    edges = [0, *(edge for _, span in copies for edge in span), len(translation)]
    if len(markup) > _MOST_LITERALS:
        markup = {mark.text for run in part.runs for mark in run.marks}
    plain = "".join(part.texts)
    unwanted = [*markup, *(sign for sign in "{}" if sign not in plain)]
    texts = [
        _remove_stray_markup(translation[start:end], unwanted, is_text)
        for start, end in zip(edges[::2], edges[1::2], strict=True)
    ]
    target = re.sub("  +", " ", WORD.join(texts).strip())
    masks = [match.start() for match in re.finditer(WORD, target)]
    copied = {index: position for (index, _), position in zip(copies, masks, strict=True)}
    return _insert_runs(part, target, copied, _find_insertion_points(part, target, copied, phrases))


def join(gaps: Sequence[str], translations: Sequence[str]) -> str:
    """Return one line: the translations, with the line's own gaps before, between and after."""
    gaps = [LINE_BREAK.sub(" ", gap) for gap in gaps]
    if not translations:
        return gaps[0] if gaps[0].strip() else ""
    pieces, left = [], ""
    for number, (gap, right) in enumerate(zip(gaps, [*translations, ""], strict=True)):
        is_between = 0 < number < len(translations)
        needs_space = is_between and not _UNSPACED.match(left[-1:])
        if not gap.strip():
            if not ("\t" in gap and is_between):
                gap = " " if needs_space and left and right else ""
        elif needs_space and gap.split() == [gap] and not _is_layout(gap):
            gap = f" {gap}" if gap.startswith("<") and not gap.startswith("</") else f"{gap} "
        if left and gap[:1].isalnum() and not _UNSPACED.match(left[-1]):
            gap = f" {gap}"
        if right and gap.strip() and not gap[-1].isspace() and _ends_in_word(gap):
            gap = f"{gap} "
        pieces += [gap, right]
        left = right or left
    return "".join(pieces).strip(" ")


def _is_layout(gap: str) -> bool:
    """Return whether the gap has a block tag or a line break."""
    return any(mark.is_block or mark.is_line_break for mark in find_markup(gap))


def _ends_in_word(gap: str) -> bool:
    """Return whether the gap ends in a letter, a digit, an address or a placeholder."""
    last = [*find_markup(gap)][-1:]
    if last and last[0].end == len(gap):
        return last[0].kind in ("address", "placeholder")
    return gap[-1].isalnum()


def _is_stand_in(run: MarkupRun, reading: str) -> bool:
    """Return whether the reading is a made-up letter or number, and not the run's own text."""
    return reading.isalnum() and run.marks[0].kind != "entity"


def _readings_pattern(readings: Sequence[str], has_capitals: bool) -> str:
    """Return a regular expression for any of the readings. A stand-in must be a whole word."""

    def pattern_for(reading: str) -> str:
        if reading.isdecimal():
            return rf"(?<!\d){reading}(?!\d)"
        if reading.isascii() and reading.isalpha():
            letter = reading if has_capitals else reading.lower()
            return rf"(?<![^\W{HAN}{KANA}]){letter}(?![^\W{HAN}{KANA}])"
        return re.escape(reading)

    return "|".join(map(pattern_for, sorted(set(filter(None, readings)), key=len, reverse=True)))


def _remove_stray_markup(
    text: str, unwanted: Sequence[str], is_text: Callable[[Mark], bool]
) -> str:
    """Take out what would be a second copy of the line's markup, or would break its nesting."""
    cleaned = text
    while True:
        made_up = [
            mark.text
            for mark in find_markup(cleaned)
            if mark.kind not in ("emoji", "entity") and not is_text(mark)
        ]
        if not (present := [other for other in [*made_up, *unwanted] if other in cleaned]):
            return cleaned if cleaned == text else re.sub(" +(?=[ ,.])", "", cleaned)
        for other in sorted(present, key=len, reverse=True):
            cleaned = cleaned.replace(other, " ")
        cleaned = re.sub(" +(?=[ ,.])", "", cleaned)


def _find_insertion_points(
    part: Part, target: str, copied: Mapping[int, int], phrases: Mapping[int, str]
) -> dict[int, int]:
    """Return the index in `target` at which to insert each run that the model has not copied."""
    missing = [i for i, run in enumerate(part.runs) if i not in copied and not run.is_spelling]
    if not missing:
        return {}
    source = WORD.join(part.texts)
    offsets = [end - 1 for end in accumulate(len(text) + 1 for text in part.texts)]
    alignment, exact = Alignment(source, target), dict[int, int]()
    for index, position in copied.items():
        alignment.add((offsets[index], offsets[index] + 1), (position, position + 1))
    for index, translation in phrases.items():
        span = offsets[index] - len(part.texts[index]), offsets[index]
        if (match := alignment.find_phrase(span, translation)) and alignment.add(span, match):
            exact |= {index - 1: match[0], index: match[1]}
    alignment.add_shared_text()

    words = [word.span() for word in WORDS.finditer(target)]
    starts, ends = [start for start, _ in words], [end for _, end in words]
    chunk_ends = [chunk.end() for chunk in re.finditer(r"\S+(?<!@@)(?!\S)", target)]
    fixed = [index for index in sorted(copied) if part.runs[index].keeps_order]
    places, floor = {}, 0
    for index in missing:
        run, before, after = part.runs[index], part.texts[index], part.texts[index + 1]
        if _leads_a_word(run, before, after):
            choices, guess = starts, alignment.guess(offsets[index] + 1)
        else:
            choices = ends if before.rstrip()[-1:].isalnum() else chunk_ends
            guess = alignment.guess(offsets[index] - len(before) + len(before.rstrip()))
        low, high = 0, len(target)
        if run.keeps_order:
            later = bisect.bisect(fixed, index)
            low = max(floor, copied[fixed[later - 1]] + 1 if later else 0)
            high = copied[fixed[later]] if later < len(fixed) else high
        if index in exact and (before[-1:].isalnum() or after[:1].isalnum()):
            choices = [exact[index]]
        # A closing tag that has words before it in the source gets at least one.
        least = low + 1 if run.marks[0].closes and before.strip() else low
        places[index] = _nearest(choices, guess, least, high, default=low if guess < low else high)
        floor = places[index] if run.keeps_order else floor
    return places


def _leads_a_word(run: MarkupRun, before: str, after: str) -> bool:
    """Return whether the run goes with the word after it, and not with the one before."""
    if not after.strip() or after.lstrip().startswith(_CLOSING):
        return False
    if run.marks[0].closes and not (run.marks[-1].opens and before[-1:].isspace()):
        return False
    return before[-1:].isspace() or not before or run.marks[-1].opens or not before[-1].isalnum()


def _nearest(choices: Sequence[int], guess: float, low: int, high: int, default: int) -> int:
    """Return the choice from `low` to `high` that is nearest to the guess, or else `default`."""
    first, last = bisect.bisect_left(choices, low), bisect.bisect(choices, high)
    index = bisect.bisect(choices, guess, first, max(first, last))
    near = choices[max(first, index - 1) : min(last, index + 1)]
    return min(near, key=lambda choice: abs(choice - guess), default=default)


def _insert_runs(
    part: Part, target: str, copied: Mapping[int, int], places: Mapping[int, int]
) -> str:
    """Return `target` with each run in it: over the mask of its copy, or inserted at its place."""
    items = sorted(
        [
            *((place, False, index) for index, place in places.items()),
            *((position, True, index) for index, position in copied.items()),
        ]
    )
    ends = [*(place for place, _, _ in items), len(target)]
    result = target[: ends[0]]
    for number, (place, is_copy, index) in enumerate(items):
        run, text = part.runs[index], target[place + is_copy : ends[number + 1]]
        following = part.runs[items[number + 1][2]].text if number + 1 < len(items) else ""
        before, after = part.texts[index][-1:], part.texts[index + 1][:1]
        if run.is_gap:  # A gap takes the place of the space between two words.
            result, text = result.rstrip(), text.lstrip()
        if _needs_space_before(run, before, result[-1:], is_copy):
            result += " "
        if _needs_space_after(run, after, text + following, is_copy):
            text = f" {text}"
        result += run.text + text
    return result


def _needs_space_before(run: MarkupRun, in_source: str, left: str, is_copy: bool) -> bool:
    """Return whether a space goes between the translation's character `left` and the run.

    `in_source` is the character before the run in the source.
    """
    if not left.strip() or left == in_source or run.is_spelling:
        return False
    if left in "%$#@&\\{<" or (run.text[0].isalnum() and left not in '(["“„«>'):
        return True
    return not is_copy and left not in "([" and _is_set_off(run, in_source, left)


def _needs_space_after(run: MarkupRun, in_source: str, right: str, is_copy: bool) -> bool:
    """Return whether a space goes between the run and the translation's text `right`.

    `in_source` is the character after the run in the source.
    """
    if not right[:1].strip() or run.is_spelling:
        return False
    if run.marks[-1].kind == "address":
        return not _AFTER_ADDRESS.match(right)
    runs_on = run.text[-1].isalnum() and right[0].isalnum() and not in_source.isalnum()
    if (runs_on and not _UNSPACED.match(right)) or _JOINS_LEFT.match(right):
        return True
    return not (is_copy or right.startswith(_CLOSING)) and _is_set_off(run, in_source, right[0])


def _is_set_off(run: MarkupRun, in_source: str, neighbour: str) -> bool:
    """Return whether an inserted run is set off from its neighbour, going by the source."""
    if _UNSPACED.match(neighbour):
        return False
    return in_source.isspace() or (run.is_word and neighbour.isalnum())
