"""New tokens and languages in a tokenizer of `transformers`."""

import json
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any


def language_token(library: Any, code: str) -> str:
    return f"__{code}__" if hasattr(library, "get_lang_token") else code


def add_tokens(library: Any, tokens: Sequence[str], languages: Collection[str]) -> None:
    """They get the next ids, in this order."""
    if tokens and hasattr(library, "get_lang_token"):
        # M2M-100 does not count its languages, and would give their ids to the new tokens.
        library.add_tokens(list(library.lang_token_to_id), special_tokens=True)
    subwords = _word_marking_model(library) if tokens else None

    def kind(token: str) -> str:
        if token in languages:
            return "language"
        # BPE reaches a longer token only through merges.
        fits = subwords == "Unigram" or (subwords == "BPE" and len(token) == 1)
        return "piece" if fits and token.split() == [token] else "whole"

    for name, group in groupby(tokens, kind):
        if name == "piece":
            _add_pieces(library.backend_tokenizer, list(group))
        elif name == "language":
            library.add_tokens([language_token(library, t) for t in group], special_tokens=True)
        elif hasattr(library, "backend_tokenizer"):
            library.add_tokens(list(group))
        else:  # Those that call sentencepiece themselves drop the space before an added token.
            library.add_tokens([form for token in group for form in (f" {token}", token)])


def _word_marking_model(library: Any) -> str | None:
    """The kind of subword model, if it marks the start of each word as sentencepiece does."""
    backend = getattr(library, "backend_tokenizer", None)
    if backend is None or "Metaspace" not in repr(backend.pre_tokenizer):
        return None
    return type(backend.model).__name__


def _add_pieces(backend: Any, pieces: list[str]) -> None:
    """The library's own added tokens end a word: a new letter would get spaces, or lose them."""
    state = json.loads(backend.to_str())
    vocab = state["model"]["vocab"]
    beyond = [token["content"] for token in state["added_tokens"] if token["id"] >= len(vocab)]
    for token in [*beyond, *pieces]:
        if isinstance(vocab, dict):
            vocab[token] = len(vocab)
        else:
            vocab.append([token, 0.0])
    backend.model = type(backend).from_str(json.dumps(state)).model
