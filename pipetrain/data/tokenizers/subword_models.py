"""Puts new subwords into a subword model, so that they only join pieces that it gave before.

In BPE, their merges come after all of the model's own. In a unigram model, a subword scores
slightly more than its two parts together: enough to replace them, and too little to move a border.
"""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from pipetrain.data.tokenizers.pieces import parse_model

_LETTER_SCORE = -10.0
"""The log-probability of an added letter. With 0, its subwords would outbid --add-tokens."""


class Subword(NamedTuple):
    """A token of --new-subwords."""

    text: str
    parts: tuple[str, ...]
    """The two tokens that it joins, or for a single letter the tokens of its bytes."""

    @property
    def is_letter(self) -> bool:
        return len(self.text) == 1


def read_subwords(manifest: Mapping[str, Any]) -> tuple[Subword, ...]:
    """Return the subwords that a tokenizer's manifest lists."""
    return tuple(Subword(text, tuple(parts)) for text, parts in manifest.get("new_subwords", ()))


def extend_json_model(
    model: dict[str, Any], subwords: Sequence[Subword], added_letters: Container[str]
) -> None:
    """Give the subwords their merges or scores in a tokenizer.json's model, which lists them."""
    if model["type"] == "BPE":
        model["merges"] += [list(subword.parts) for subword in subwords if not subword.is_letter]
        return
    scores = {part: _LETTER_SCORE for s in subwords for part in s.parts if part in added_letters}
    scores |= _unigram_scores(subwords, dict(model["vocab"]) | scores)
    model["vocab"] = [(piece, scores.get(piece, score)) for piece, score in model["vocab"]]


def extend_sentencepiece(model: bytes, subwords: Sequence[Subword]) -> bytes:
    """Return the model with those of the subwords whose parts it has. Every piece keeps its id."""
    parsed = parse_model(model)
    parts = {part for subword in subwords for part in subword.parts}
    for piece in parsed.pieces:
        # Added letters are user-defined symbols, which are never joined.
        if piece.type == piece.USER_DEFINED and len(piece.piece) == 1 and piece.piece in parts:
            piece.type, piece.score = piece.NORMAL, _LETTER_SCORE
    old = {piece.piece: piece.score for piece in parsed.pieces if piece.type == piece.NORMAL}
    scores = _unigram_scores(subwords, old)
    if parsed.trainer_spec.model_type == parsed.trainer_spec.BPE:  # A score is a merge's priority.
        lowest = min(piece.score for piece in parsed.pieces)
        scores = {text: lowest - rank for rank, text in enumerate(scores, 1)}
    for text, score in scores.items():
        parsed.pieces.add(piece=text, score=score)
    return parsed.SerializeToString()


def _unigram_scores(subwords: Sequence[Subword], old: Mapping[str, float]) -> dict[str, float]:
    """Return the score of each subword whose parts have scores, in the subwords' order."""
    scores, new = dict(old), {}
    for rank, subword in enumerate(subwords, 1):
        if subword.is_letter:
            score = _LETTER_SCORE
        elif all(part in scores for part in subword.parts):
            gain = 0.1 - 0.004 * math.log(rank)  # Where two overlap, the more frequent one wins.
            score = sum(scores[part] for part in subword.parts) + gain
        else:
            continue
        # Every JSON parser reads a short decimal as the same number.
        scores[subword.text] = new[subword.text] = round(score, 6)
    return new
