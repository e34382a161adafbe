"""Adds tokens and languages to a tokenizer of `transformers`, here called `library`."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from pipetrain.data.tokenizers.pieces import restrict_pieces, with_pieces
from pipetrain.data.tokenizers.subword_models import (
    Subword,
    extend_json_model,
    extend_sentencepiece,
)


@dataclass(frozen=True)
class Additions:
    """What fine-tuning has added to a published tokenizer."""

    tokens: tuple[str, ...] = ()
    """All added tokens, in the order of their ids."""
    languages: tuple[str, ...] = ()
    """The added tokens that are language codes."""
    pieces: tuple[str, ...] = ()
    """The added tokens that go into the subword model, whatever its kind."""
    subwords: tuple[Subword, ...] = ()
    """The added tokens of --new-subwords, with their parts."""

    def __hash__(self) -> int:
        """Hash only a little: the library is looked up by this for each line."""
        return hash((len(self.tokens), self.tokens[-1:]))


def language_token(library: Any, code: str) -> str:
    """Return the token for a language code: `__de__` in M2M-100, and elsewhere the code itself."""
    return f"__{code}__" if _is_m2m(library) else code


def sentencepiece_processors(library: Any) -> list[Any]:
    """Return the processors that Marian and M2M-100 call themselves, the source's first."""
    if hasattr(library, "spm_source"):
        return [library.spm_source, library.spm_target]
    return [library.sp_model] if _is_m2m(library) else []


def add_tokens(library: Any, additions: Additions) -> None:
    """Give the tokens the next ids, in their order.

    The library's own added tokens end a word, so that a new letter would get spaces or lose them.
    A token therefore becomes a piece of the subword model wherever that is possible.
    """
    if not additions.tokens:
        return
    if _is_m2m(library):
        # M2M-100 does not count its languages, and would give their ids to the new tokens.
        library.add_tokens(list(library.lang_token_to_id), special_tokens=True)
    model, pieces = _word_marking_model(library), set(additions.pieces)
    subwords = {subword.text: subword for subword in additions.subwords}

    def kind(token: str) -> str:
        """Return how the token is added: as a `language`, a `subword`, a `piece` or `whole`."""
        if token in subwords:
            return "subword"
        if token in additions.languages:
            return "language"
        # BPE reaches a longer token only through merges.
        fits = model == "Unigram" or (model == "BPE" and len(token) == 1)
        return "piece" if token in pieces or (fits and token.split() == [token]) else "whole"

    is_fast = hasattr(library, "backend_tokenizer")
    for name, group in groupby(additions.tokens, kind):
        tokens = list(group)
        if name == "language":
            library.add_tokens([language_token(library, t) for t in tokens], special_tokens=True)
        elif name == "subword":
            letters = {token for token in additions.tokens if len(token) == 1}
            _add_subwords(library, [subwords[token] for token in tokens], letters)
        elif name == "piece" and is_fast:
            _add_to_backend(library.backend_tokenizer, tokens)
        elif name == "piece":
            (_add_to_m2m if _is_m2m(library) else _add_to_marian)(library, tokens)
        elif sentencepiece_processors(library):
            # Marian and M2M-100 drop the space before an added token.
            library.add_tokens([form for token in tokens for form in (f" {token}", token)])
        else:
            library.add_tokens(tokens)


def _is_m2m(library: Any) -> bool:
    return hasattr(library, "get_lang_token")


def _word_marking_model(library: Any) -> str | None:
    """Return the kind of subword model, if it marks each word's start as sentencepiece does."""
    backend = getattr(library, "backend_tokenizer", None)
    if backend is None or "Metaspace" not in repr(backend.pre_tokenizer):
        return None
    return type(backend.model).__name__


def _add_subwords(library: Any, subwords: list[Subword], added_letters: set[str]) -> None:
    """Give the subwords their ids, and make the subword model join their parts."""
    texts = [subword.text for subword in subwords]
    if backend := getattr(library, "backend_tokenizer", None):
        state = _state_with_pieces(backend, texts)
        extend_json_model(state["model"], subwords, added_letters)
        backend.model = type(backend).from_str(json.dumps(state)).model
    elif _is_m2m(library):
        _add_to_m2m(library, [])
        library.add_tokens(texts)
    else:
        _number_for_marian(library, texts)
    for processor in sentencepiece_processors(library):
        model = extend_sentencepiece(processor.serialized_model_proto(), subwords)
        processor.LoadFromSerializedProto(model)


def _add_to_backend(backend: Any, pieces: list[str]) -> None:
    """Append pieces to a fast tokenizer's subword model."""
    backend.model = type(backend).from_str(json.dumps(_state_with_pieces(backend, pieces))).model


def _state_with_pieces(backend: Any, pieces: list[str]) -> dict[str, Any]:
    """Return tokenizer.json with the pieces in its model. Its added tokens keep their ids."""
    state = json.loads(backend.to_str())
    vocab = state["model"]["vocab"]
    added = {token["content"]: token["id"] for token in state["added_tokens"]}
    new = [piece for piece in pieces if backend.token_to_id(piece) is None]
    if isinstance(vocab, dict):  # Its ids may have gaps.
        vocab |= added
        vocab |= {piece: index for index, piece in enumerate(new, max(vocab.values()) + 1)}
    else:
        beyond = [token for token, index in added.items() if index >= len(vocab)]
        vocab += [[token, 0.0] for token in [*beyond, *new]]
    return state


def _add_to_marian(library: Any, pieces: list[str]) -> None:
    """Append pieces to Marian's vocabularies and to both of its sentencepiece models."""
    vocabs = _number_for_marian(library, pieces)
    for processor, vocab in zip(sentencepiece_processors(library), vocabs, strict=True):
        _add_to_processor(processor, pieces, vocab)


def _number_for_marian(library: Any, pieces: list[str]) -> list[dict[str, int]]:
    """Append pieces to the source's and the target's vocabulary, and return the two."""
    source = library.encoder
    target = getattr(library, "target_encoder", source)
    for vocab in source, target:
        taken = vocab | library.added_tokens_encoder if vocab is source else vocab
        new = [piece for piece in pieces if piece not in taken]
        vocab |= {piece: index for index, piece in enumerate(new, max(taken.values()) + 1)}
    library.decoder = {index: token for token, index in target.items()}
    return [source, target]


def _add_to_m2m(library: Any, pieces: list[str]) -> None:
    """Add pieces to M2M-100, whose vocab.json must not grow: languages are numbered from its end.

    Added tokens give the ids. The library no longer looks for them, and sentencepiece does.
    """
    library.add_tokens(pieces)
    added = library.added_tokens_decoder.values()
    texts = [token.content for token in added if not (token.special or " " in token.content)]
    if library.split_special_tokens:  # sentencepiece has the earlier ones, and some are subwords.
        model = library.sp_model
        texts = [t for t in texts if t in pieces or model.is_unknown(model.piece_to_id(t))]
    library.split_special_tokens = True
    _add_to_processor(library.sp_model, texts, library.get_vocab())


def _add_to_processor(processor: Any, pieces: Sequence[str], vocab: Collection[str]) -> None:
    """Reload a sentencepiece processor with the new pieces, and only those that `vocab` has."""
    model = restrict_pieces(processor.serialized_model_proto(), vocab)
    model = with_pieces(model, [piece for piece in pieces if len(piece) > 1], also_known=True)
    processor.LoadFromSerializedProto(with_pieces(model, pieces, also_known=False))
