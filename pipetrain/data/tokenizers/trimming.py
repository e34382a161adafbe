"""Chooses the tokens that stay when a pretrained vocabulary is trimmed, and drops the others."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeVar

from pipetrain.data.tokenizers.added_tokens import Additions, sentencepiece_processors
from pipetrain.data.tokenizers.hf_library import (
    SOURCE,
    TARGET,
    language_ids,
    load_library,
    token_ids,
)
from pipetrain.data.tokenizers.interface import UsedIds
from pipetrain.data.tokenizers.pieces import pieces_of_type
from pipetrain.data.tokenizers.renumbering import Renumbering, ids_in_configs
from pipetrain.errors import UserError

if TYPE_CHECKING:
    from pipetrain.data.tokenizers.decoder_only import DecoderOnlyTokenizer
    from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer

Published = TypeVar("Published", "PretrainedTokenizer", "DecoderOnlyTokenizer")

# Bytes, sentinels and language tags, which a subword model may hold as ordinary pieces.
_MARKUP = re.compile(r"\u2581?(<[^<>]+>|>>.+<<)")
_FIXED_IDS = range(4)  # Classes of transformers expect <unk> or <pad> at one of these.


def trim(tokenizer: Published, used: UsedIds, prefix_ids: Iterable[int]) -> Published:
    """Return a copy without the subwords that neither the `used` ids nor the prefixes need.

    Only the published files change. The tokens that fine-tuning has added all stay, and follow.
    """
    published: Any = load_library(tokenizer.files, Additions())
    known = [set(token_ids(published, side).values()) for side in (SOURCE, TARGET)]
    named = {*_FIXED_IDS, *ids_in_configs(tokenizer.files), *published.get_added_vocab().values()}
    named.update(language_ids(published, ()).values())
    source: set[int] = {*used[SOURCE], *prefix_ids}
    target: set[int] = set(used[TARGET])
    if getattr(published, "separate_vocabs", False):
        source = _kept_ids(tokenizer, SOURCE, source) | named & known[SOURCE]
        target = _kept_ids(tokenizer, TARGET, target) | named & known[TARGET]
        _align(source, target, named & source & target)
    else:
        source = target = _kept_ids(tokenizer, SOURCE, source | target) | named & known[SOURCE]
    if source >= known[SOURCE] and target >= known[TARGET]:
        return tokenizer
    if not (hasattr(published, "backend_tokenizer") or sentencepiece_processors(published)):
        raise _other_kind_error(type(published).__name__)
    renumbering = Renumbering({*source, *_FIXED_IDS}, {*target, *_FIXED_IDS}, tokenizer.model)
    files = renumbering.rewrite_files(tokenizer.files, published)
    trimmed = replace(tokenizer, files=files, model=renumbering.rewrite_model(tokenizer.model))
    return trimmed.from_files(trimmed.to_files())  # In the order that a resumed run will have them.


def _kept_ids(tokenizer: Published, side: int, used: Collection[int]) -> set[int]:
    """Return the published ids that one side needs for the `used` ids, and to spell any text."""
    library, published = tokenizer.library, load_library(tokenizer.files, Additions())
    ids = token_ids(published, side)
    needed = {t for t, index in token_ids(library, side).items() if index in used or t not in ids}
    needed.update(tokenizer.added_tokens)
    needed.update(part for subword in tokenizer.new_subwords for part in subword.parts)
    needed |= _tokens_for_spelling(ids) | _special_tokens(published, ids)
    needed |= _merge_steps(library, needed)
    return {ids[token] for token in needed if token in ids}


def _align(source: set[int], target: set[int], shared: Iterable[int]) -> None:
    """Keep more ids on one side, until each `shared` id will have the same new id on both.

    Marian may have two vocabularies, but its config has one id for the padding of both.
    """
    start = 0
    for end in sorted(shared):
        between = set(range(start, end))
        most = max(len(between & source), len(between & target))
        for kept in source, target:
            kept.update(sorted(between - kept)[: most - len(between & kept)])
        start = end


def _tokens_for_spelling(tokens: Collection[str]) -> set[str]:
    """Return the single characters, and each subword with a character that is no token alone."""
    letters = {token for token in tokens if len(token) == 1}
    return letters | {token for token in tokens if not letters.issuperset(token)}


def _special_tokens(library: Any, tokens: Iterable[str]) -> set[str]:
    """Return the tokens that are no subwords: bytes, tags, and those that are never split."""
    special = set(filter(_MARKUP.fullmatch, tokens))
    for processor in sentencepiece_processors(library):
        special.update(pieces_of_type(processor.serialized_model_proto(), "USER_DEFINED"))
    return special


def _merge_steps(library: Any, tokens: Iterable[str]) -> set[str]:
    """Return the subwords through which BPE reaches these tokens.

    A unigram model has none. sentencepiece can merge through pieces that it never writes.
    """
    if not hasattr(library, "backend_tokenizer"):
        return set()
    model = json.loads(library.backend_tokenizer.to_str())["model"]
    if model["type"] == "Unigram":
        return set()
    if model["type"] != "BPE":
        raise _other_kind_error(f"{model['type']} model")
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise _other_kind_error("BPE that marks where words go on or end")
    ranks = {(left, right): rank for rank, (left, right) in enumerate(model["merges"])}
    return {step for token in tokens for step in _merged_subwords(token, ranks)}


def _merged_subwords(token: str, ranks: Mapping[tuple[str, str], int]) -> Iterator[str]:
    """Yield the result of each merge within a token. They are the same in any text that has it."""
    parts = list(token)
    while merges := [(ranks[pair], at) for at, pair in enumerate(pairwise(parts)) if pair in ranks]:
        _, at = min(merges)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
        yield parts[at]


def _other_kind_error(kind: str) -> UserError:
    return UserError(
        "--trim-vocabulary is for unigram models and plain BPE, but this model's tokeniser is a "
        f"{kind}. Leave the flag out."
    )
