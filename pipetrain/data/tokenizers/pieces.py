"""Loads sentencepiece models, tells pipetrain's from foreign ones, and changes their pieces."""

import functools
import importlib
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from pipetrain.data.text import unreadable_error
from pipetrain.data.tokenizers.dictionary import BOS, EOS, PAD, SPECIALS, UNK, Dictionary
from pipetrain.errors import UserError

BYTE_IDS = range(len(SPECIALS), len(SPECIALS) + 256)
"""The ids of the byte pieces in a model that pipetrain learned."""
BYTES = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
MAX_MODEL_BYTES = 100_000_000  # A model of 256,000 pieces has 5 MB.


def read_sentencepiece(path: Path) -> bytes:
    """Return the bytes of a model file, and refuse a file that is no such model."""
    try:
        with path.open("rb") as file:
            model = file.read(MAX_MODEL_BYTES + 1)
    except OSError as error:
        raise unreadable_error(path, error) from None
    try:
        if 0 < len(model) <= MAX_MODEL_BYTES and len(sentencepiece_processor(model)):
            return model
    except UserError:
        pass
    raise UserError(
        f"{path} is not a sentencepiece model of up to {MAX_MODEL_BYTES:,} bytes. "
        "Expected the .model or .spm file that spm_train wrote, not its .vocab."
    )


@functools.lru_cache(maxsize=4)
def sentencepiece_processor(model: bytes) -> Any:
    """Return the processor for a serialised model."""
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor()
    try:
        processor.LoadFromSerializedProto(model)
    except RuntimeError:
        raise UserError(
            "the stored sentencepiece.model is damaged. Copy the data or the checkpoint again."
        ) from None
    return processor


@functools.lru_cache(maxsize=4)
def sentencepiece_dictionary(model: bytes) -> Dictionary:
    """Return a dictionary of our four specials, then the model's other pieces in their order.

    pipetrain learns its models in that order, so their pieces keep their ids.
    """
    pieces = sentencepiece_processor(model)
    special = {pieces.bos_id(), pieces.pad_id(), pieces.eos_id(), pieces.unk_id()}
    symbols = (pieces.id_to_piece(index) for index in range(len(pieces)) if index not in special)
    # No line of text holds a line end, and no line of a dictionary could.
    usable = (s for s in symbols if s not in SPECIALS and "\n" not in s and "\r" not in s)
    return Dictionary.padded([(symbol, 1) for symbol in usable])


@functools.lru_cache(maxsize=4)
def is_foreign(model: bytes) -> bool:
    """Return whether the model is set up otherwise than those that pipetrain learns."""
    pieces, parsed = sentencepiece_processor(model), parse_model(model)
    trainer, normalizer = parsed.trainer_spec, parsed.normalizer_spec
    special = pieces.bos_id(), pieces.pad_id(), pieces.eos_id(), pieces.unk_id()
    return not (
        special == (BOS, PAD, EOS, UNK)
        and trainer.model_type == trainer.BPE
        and not trainer.treat_whitespace_as_suffix
        and normalizer.name in ("identity", "user_defined")
        and normalizer.add_dummy_prefix
        and trainer.byte_fallback != normalizer.remove_extra_whitespaces
        and trainer.byte_fallback == (pieces.piece_to_id("<0x00>") == BYTE_IDS[0])
    )


def pieces_of_type(model: bytes, kind: str) -> list[str]:
    """Return the pieces of one kind: NORMAL, or USER_DEFINED for those that are never split."""
    return [p.piece for p in parse_model(model).pieces if p.type == getattr(p, kind)]


def with_pieces(model: bytes, symbols: Sequence[str], *, also_known: bool) -> bytes:
    """Return the model with symbols that it never splits. Every piece keeps its id.

    Without `also_known`, a symbol that is an ordinary piece already stays one.
    """
    parsed = parse_model(model)
    known = {piece.piece: piece for piece in parsed.pieces}
    for symbol in dict.fromkeys(symbols):
        piece = known.get(symbol) or parsed.pieces.add(piece=symbol, score=0)
        if symbol not in known or (symbol not in SPECIALS and piece.type == piece.CONTROL):
            piece.type = piece.USER_DEFINED
        if also_known and piece.type in (piece.NORMAL, piece.UNUSED):
            piece.type = piece.USER_DEFINED
    return model if parsed == parse_model(model) else parsed.SerializeToString()


def restrict_pieces(model: bytes, vocabulary: Container[str]) -> bytes:
    """Return a model that writes shorter pieces in the place of those that `vocabulary` lacks."""
    parsed = parse_model(model)
    for piece in parsed.pieces:
        if piece.type == piece.NORMAL and len(piece.piece) > 1 and piece.piece not in vocabulary:
            piece.type = piece.UNUSED
    return parsed.SerializeToString()


def move_user_symbols_last(model: bytes) -> bytes:
    """Move the user's symbols to the end. The trainer puts them before the bytes' fixed ids."""
    parsed = parse_model(model)
    parsed.pieces.sort(key=lambda piece: piece.type == piece.USER_DEFINED)
    return parsed.SerializeToString()


def is_extension_of(model: bytes, base: bytes) -> bool:
    """Return whether the model is `base`, with or without added symbols."""
    parsed, parsed_base = parse_model(model), parse_model(base)
    pieces, base_pieces = ([(p.piece, p.score) for p in m.pieces] for m in (parsed, parsed_base))
    has_base_pieces = pieces[: len(base_pieces)] == base_pieces
    return has_base_pieces and parsed.normalizer_spec == parsed_base.normalizer_spec


def parse_model(model: bytes) -> Any:
    """Return a serialised model as a protobuf message, which may be changed."""
    proto = importlib.import_module("sentencepiece.sentencepiece_model_pb2").ModelProto
    return proto.FromString(model)
