"""Learns the subwords of --new-subwords, for the languages that a model spells badly.

A subword joins two neighbouring pieces, so a text in which none occurs keeps its ids. Each has a
letter of a new language's script, and none occurs in a word of the other languages.
"""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import groupby, islice

from pipetrain.data.tokenizers.interface import TrainingText
from pipetrain.data.tokenizers.new_languages import (
    LATIN,
    Language,
    find_new_languages,
    sample_languages,
    script_of,
)
from pipetrain.data.tokenizers.pair_merging import MIN_COUNT, Word, merge_pairs
from pipetrain.data.tokenizers.pieces import BYTES
from pipetrain.data.tokenizers.spelling import NO_PIECE, Speller
from pipetrain.data.tokenizers.subword_models import Subword

log = logging.getLogger(__name__)

_LONGEST = 16
"""The most characters in a subword, as in sentencepiece."""
_JOINERS = "\u200c\u200d"
"""No letters, but they stand inside the words of Persian and Sinhala."""


def learn_subwords(
    speller: Speller, texts: Sequence[TrainingText], count: int, prompts: Sequence[str]
) -> list[Subword]:
    """Return up to `count` subwords, and log them. `prompts` are texts that must keep their ids."""
    languages = sample_languages(speller, texts)
    names = find_new_languages(speller, languages)
    letters, words = set[str](), Counter[Word]()
    for language in map(languages.__getitem__, names):
        scripts = language.scripts()
        letters.update(c for c in language.characters if script_of(c) in scripts)
        words.update(_count_words(speller, language))
    others = {lang: language for lang, language in languages.items() if lang not in names}
    known = _known_text(speller, texts, others, letters, prompts)
    # Two bytes are enough to tell a character's block, so a letter can grow from its first bytes.
    starts = sorted({letter.encode()[:2] for letter in letters})
    own_letter = re.compile(b"|".join(map(re.escape, starts)) or b"(?!)")

    def may_add(token: str) -> bool:
        text = speller.to_bytes(token)
        if token in speller.tokens or len(text.decode(errors="ignore")) > _LONGEST:
            return False
        return bool(own_letter.search(text)) and text not in known

    spelled = _letters_in_bytes(speller, words)
    subwords = [Subword(c, _byte_tokens(c)) for c in spelled if may_add(c)][:count]
    words = _split_at(words, set(spelled).difference(subword.text for subword in subwords))
    pairs = islice(merge_pairs(words, may_add), count - len(subwords))
    subwords += [Subword("".join(pair), pair) for pair in pairs]
    _log_subwords(speller, subwords, names, count)
    return subwords


def _count_words(speller: Speller, language: Language) -> Counter[Word]:
    """Count the runs of pieces that may be joined: letters, after the mark of a word's start."""

    @cache
    def text_of(piece: str) -> str:
        return speller.to_bytes(piece).decode(errors="ignore")

    @cache
    def is_letters(piece: str) -> bool:
        characters = text_of(piece).removeprefix(" ")
        return piece != NO_PIECE and all(script_of(c) or c in _JOINERS for c in characters)

    words = Counter[Word]()
    for stretch, count in language.stretches.items():
        runs: list[list[str]] = [[]]
        for piece in _decode_byte_tokens(stretch):
            if not is_letters(piece) or text_of(piece).startswith(" "):
                runs.append([])
            if is_letters(piece):
                runs[-1].append(piece)
        for run in filter(None, runs):
            words[tuple(run)] += count
    return words


def _decode_byte_tokens(pieces: Word) -> Iterator[str]:
    """Yield the pieces, with a character in the place of each that falls back on bytes."""
    for are_bytes, group in groupby(pieces, BYTES.__contains__):
        if are_bytes:
            yield from b"".join(map(BYTES.__getitem__, group)).decode(errors="replace")
        else:
            yield from group


def _letters_in_bytes(speller: Speller, words: Counter[Word]) -> list[str]:
    """List the letters that have no token, the most frequent first."""
    counts = Counter[str]()
    for word, count in words.items():
        for piece in word:
            if piece not in speller.tokens:
                counts[piece] += count
    return sorted((c for c in counts if counts[c] >= MIN_COUNT), key=lambda c: (-counts[c], c))


def _byte_tokens(letter: str) -> Word:
    return tuple(f"<0x{byte:02X}>" for byte in letter.encode())


def _split_at(words: Counter[Word], letters: Collection[str]) -> Counter[Word]:
    """Cut the words at these letters, and leave the letters out."""
    parts = Counter[Word]()
    for word, count in words.items():
        for is_cut, group in groupby(word, letters.__contains__):
            if not is_cut:
                parts[tuple(group)] += count
    return parts


def _known_text(
    speller: Speller,
    texts: Sequence[TrainingText],
    others: dict[str, Language],
    letters: Collection[str],
    prompts: Sequence[str],
) -> bytes:
    """Return the prompts and every word of the other languages, as the model normalises them.

    A word in a script that its language does not use is a quotation, or stands on the wrong side.
    """
    new_scripts = set(map(script_of, letters))
    spelled = set[Word]()
    for side, lang in enumerate(texts[0].direction):
        spelled.update(map(tuple, speller.split(side, lang, prompts)))
    for text in texts:
        for side, lines in enumerate([text.sources, text.targets]):
            if (lang := text.direction[side]) not in others:
                continue
            scripts = {*others[lang].scripts(), LATIN}
            if new_scripts.isdisjoint(scripts):
                continue
            foreign = {letter for letter in letters if script_of(letter) not in scripts}
            words = {word for line in lines for word in line.split()}
            # After another word, each has the mark of a word's start.
            native = [f"a {word}" for word in words if foreign.isdisjoint(word)]
            spelled.update(map(tuple, speller.split(side, lang, native)))
    return b"\n".join(b"".join(map(speller.to_bytes, pieces)) for pieces in spelled)


def _log_subwords(
    speller: Speller, subwords: Sequence[Subword], langs: Sequence[str], count: int
) -> None:
    languages = " and ".join(langs)
    if not subwords:
        log.warning(
            f"--new-subwords adds nothing: whatever repeats in the text in {languages} is a token "
            "already, also occurs in another language's words, or has letters without a token"
        )
        return
    spread = subwords[:: max(1, len(subwords) // 5)][:5]
    shown = (speller.to_bytes(s.text).decode(errors="backslashreplace").strip() for s in spread)
    rest = "; the text has no more that repeat" if len(subwords) < count else ""
    log.info(f"adding {len(subwords):,} subwords for {languages}, such as {' '.join(shown)}{rest}")
