"""Finds what a segmenter and a dictionary cannot spell of a text, and adds it."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from pipetrain.data.tokenizers.characters import Alphabet, can_be_token, log_added_characters
from pipetrain.data.tokenizers.dictionary import Dictionary
from pipetrain.data.tokenizers.interface import TrainingText
from pipetrain.data.tokenizers.pieces import (
    BYTES,
    sentencepiece_dictionary,
    sentencepiece_processor,
    with_pieces,
)
from pipetrain.data.tokenizers.segmenter import Segmenter


def make_alphabet(
    segmenter: Segmenter, dictionary: Dictionary, lang: str, spelled: str = ""
) -> Alphabet:
    """Return one side's alphabet. A character spelled in bytes is unknown, unless in `spelled`."""
    return Alphabet(partial(_has_unknown, segmenter, dictionary, lang, frozenset(spelled)))


def find_missing_characters(alphabet: Alphabet, lines: Iterable[str]) -> set[str]:
    """Return the characters of the lines that the alphabet cannot spell."""
    seen = set[str]()
    for line in lines:
        seen.update(unicodedata.normalize("NFC", line))
    return set(filter(alphabet.lacks, seen))


def add_missing_characters(
    segmenter: Segmenter, dictionaries: Sequence[Dictionary], texts: Iterable[TrainingText]
) -> tuple[Segmenter, Sequence[Dictionary]]:
    """Add the texts' unknown characters to the segmenter and its two dictionaries, and log them."""
    missing, added = [set[str](), set[str]()], set[str]()
    for direction, *sides in texts:
        for side, (lang, lines) in enumerate(zip(direction, sides, strict=True)):
            symbols, characters = _missing_symbols(segmenter, dictionaries[side], lang, lines)
            missing[side] |= symbols
            added |= characters
    if not (all_missing := missing[0] | missing[1]):
        return segmenter, dictionaries
    log_added_characters(added)
    if segmenter.bpe == "sentencepiece":
        lists_pieces = all(d == sentencepiece_dictionary(segmenter.model) for d in dictionaries)
        model = with_pieces(segmenter.model, sorted(all_missing), also_known=False)
        segmenter = replace(segmenter, model=model)
        if lists_pieces:
            return segmenter, [sentencepiece_dictionary(model)] * 2
    if dictionaries[0] == dictionaries[1]:
        missing = [all_missing, all_missing]
    return segmenter, [
        d.extended(sorted(new)) for d, new in zip(dictionaries, missing, strict=True)
    ]


def _missing_symbols(
    segmenter: Segmenter, dictionary: Dictionary, lang: str, lines: Iterable[str]
) -> tuple[set[str], set[str]]:
    """Return the symbols that the lines' unknown characters need, and those characters."""
    alphabet, unknown = make_alphabet(segmenter, dictionary, lang), set[str]()
    pieces = sentencepiece_processor(segmenter.model) if segmenter.bpe == "sentencepiece" else None
    for line in filter(alphabet.may_lack, lines):
        for symbol in set(segmenter.split(line, lang)).difference(dictionary.ids):
            # sentencepiece gives a run of unknown characters as one symbol.
            is_run = pieces and pieces.is_unknown(pieces.piece_to_id(symbol))
            unknown.update(symbol if is_run else [symbol])
    symbols = {symbol for symbol in unknown if all(map(can_be_token, symbol))}
    letters = "".join(symbol.removesuffix("@@") for symbol in symbols)
    return symbols, set(filter(alphabet.lacks, letters))


def _has_unknown(
    segmenter: Segmenter, dictionary: Dictionary, lang: str, spelled: frozenset[str], text: str
) -> bool:
    """Return whether the text, apart from `spelled`, needs bytes or a symbol that is missing."""
    symbols = segmenter.split("".join(c for c in text if c not in spelled), lang)
    if segmenter.bpe == "none":  # An unknown word may have none but known letters.
        return not dictionary.characters.issuperset("".join(symbols))
    return any(symbol in BYTES or symbol not in dictionary.ids for symbol in symbols)
