"""Shows how a subword model spells text, in one form for every kind of model."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from pipetrain.data.tokenizers.added_tokens import sentencepiece_processors
from pipetrain.data.tokenizers.hf_library import SOURCE, TARGET, token_ids
from pipetrain.data.tokenizers.pieces import BYTES, pieces_of_type
from pipetrain.data.tokenizers.subword_models import Subword
from pipetrain.errors import UserError

NO_PIECE = ""
"""Stands for a token that is never joined to another, such as <unk> or one of --add-tokens."""

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_SYMBOL = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(symbol): byte for symbol, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 256)
}
"""GPT-2's table: a printable byte stands for itself, and the others are numbered from 256."""


@dataclass(frozen=True)
class Speller:
    """What learning subwords needs to know of a tokenizer."""

    split: Callable[[int, str, Sequence[str]], Iterable[list[str]]]
    """Given a side, its language and lines, yields the pieces of each stretch that is split alone.

    No token can reach across two stretches.
    """
    tokens: Container[str]
    """The tokens that exist already."""
    added: Container[str] = ()
    """Those of them that fine-tuning has added."""
    is_byte_level: bool = False

    def to_bytes(self, piece: str) -> bytes:
        """Return a piece's text in UTF-8, with a space for the mark of a word's start."""
        if self.is_byte_level:
            return bytes(_BYTE_OF_SYMBOL[symbol] for symbol in piece)
        return BYTES.get(piece) or piece.replace("\u2581", " ").encode()


def library_speller(
    library: Any, added_tokens: Sequence[str], subwords: Sequence[Subword]
) -> Speller:
    """Return the speller for a tokenizer of `transformers`, and refuse one without subwords."""
    tokens = {*token_ids(library, SOURCE), *token_ids(library, TARGET)}
    added = {token for token in added_tokens if len(token) == 1} | {s.text for s in subwords}
    if processors := sentencepiece_processors(library):
        sides = [(processors[0], SOURCE), (processors[-1], TARGET)]
        usable = [joinable_pieces(p) & token_ids(library, side).keys() for p, side in sides]

        def split(side: int, _: str, lines: Sequence[str]) -> Iterator[list[str]]:
            for line in lines:
                pieces = sides[side][0].encode(line, out_type=str)
                yield [piece if piece in usable[side] else NO_PIECE for piece in pieces]

        tokens.update(p.id_to_piece(index) for p in processors for index in range(len(p)))
        return Speller(split, tokens, added)
    backend = getattr(library, "backend_tokenizer", None)
    if backend is None or type(backend.model).__name__ not in ("BPE", "Unigram"):
        raise UserError(
            f"--new-subwords adds to a vocabulary of subwords, but this model's tokeniser "
            f"({type(library).__name__}) has only bytes or whole words. Leave the flag out."
        )
    is_byte_level = "ByteLevel" in repr(backend.pre_tokenizer)
    whole = {*library.get_added_vocab(), *added_tokens} - added
    if is_byte_level:
        whole.update(token for token in tokens if not _BYTE_OF_SYMBOL.keys() >= set(token))
    pieces = {i: token for token, i in token_ids(library, SOURCE).items() if token not in whole}
    return Speller(partial(_split_by_backend, library, pieces), tokens, added, is_byte_level)


def joinable_pieces(processor: Any) -> set[str]:
    """Return a sentencepiece model's ordinary pieces, its bytes and its added letters."""
    model = processor.serialized_model_proto()
    letters = (piece for piece in pieces_of_type(model, "USER_DEFINED") if len(piece) == 1)
    return {*pieces_of_type(model, "NORMAL"), *pieces_of_type(model, "BYTE"), *letters}


def _split_by_backend(
    library: Any, pieces: dict[int, str], side: int, lang: str, lines: Sequence[str]
) -> Iterator[list[str]]:
    """Yield the pieces of each stretch that the pre-tokenizer makes of the lines."""
    for line in lines:
        (encoding,) = library(line, add_special_tokens=False, verbose=False).encodings
        numbered = zip(encoding.word_ids, encoding.ids, strict=True)
        for _, stretch in groupby(numbered, lambda entry: entry[0]):
            yield [pieces.get(index, NO_PIECE) for _, index in stretch]
