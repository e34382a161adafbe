"""What fine-tuning adds to a pretrained tokenizer: tokens, characters, subwords and prefixes."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pipetrain.data.tokenizers.added_tokens import sentencepiece_processors
from pipetrain.data.tokenizers.characters import distinct_characters, log_added_characters
from pipetrain.data.tokenizers.directions import is_other_direction
from pipetrain.data.tokenizers.hf_library import (
    LANGUAGE_CODE,
    SOURCE,
    TARGET,
    drops_bytes,
    missing_pieces,
    token_ids,
)
from pipetrain.data.tokenizers.interface import CorpusPrefix, TrainingText
from pipetrain.data.tokenizers.languages import is_language, matching_codes
from pipetrain.data.tokenizers.new_subwords import learn_subwords
from pipetrain.data.tokenizers.prefixes import ANY_SOURCE, make_task_prefix
from pipetrain.data.tokenizers.spelling import library_speller
from pipetrain.errors import UserError

if TYPE_CHECKING:
    from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer


def add_missing_tokens(
    tokenizer: "PretrainedTokenizer", tokens: Sequence[str]
) -> "PretrainedTokenizer":
    """Add the tokens that the model has no row for. A language code becomes a language or a tag."""
    library, known, named = tokenizer.library, tokenizer.languages, tokenizer.named_codes.values()
    if tokenizer.prefixes.tags:
        tokens = [tokenizer.prefixes.new_tag(t) if t in named else t for t in tokens]
    codes = [
        t for t in tokens if known and (t in named or t in known or LANGUAGE_CODE.fullmatch(t))
    ]

    def has_row(token: str) -> bool:
        """Return whether both embeddings have a row for the token already."""
        return all(
            (known if token in codes else token_ids(library, side)).get(token, size) < size
            for side, size in enumerate(tokenizer.sizes)
        )

    if not (new := [t for t in tokens if not (t in tokenizer.added_tokens or has_row(t))]):
        return tokenizer
    words = [token for token in new if token not in codes and token.split() == [token]]
    if words != new and getattr(library, "separate_vocabs", False):
        raise UserError("a Marian model of two vocabularies takes no --add-tokens with spaces.")
    pieces = words if sentencepiece_processors(library) else []
    return replace(
        tokenizer,
        added_tokens=(*tokenizer.added_tokens, *new),
        added_languages=(*tokenizer.added_languages, *(t for t in new if t in codes)),
        added_pieces=(*tokenizer.added_pieces, *pieces),
    )


def add_text_characters(
    tokenizer: "PretrainedTokenizer", texts: Sequence[TrainingText]
) -> "PretrainedTokenizer":
    """Add each character of the texts and their prefixes that would be unknown, and log them."""
    library, pieces, added = tokenizer.library, set[str](), set[str]()
    for direction, sources, targets in texts:
        prefix = tokenizer.with_languages(*direction).source_prefix
        untagged = map(tokenizer.prefixes.without_tag, itertools.chain([prefix], sources))
        for side, lines in (SOURCE, untagged), (TARGET, targets):
            for text in distinct_characters(lines):
                if needed := missing_pieces(library, side, text, tokenizer.alphabets[side].lacks):
                    pieces.update(needed)
                    added.update(text if drops_bytes(library, text) else needed)
    log_added_characters(added)
    new = sorted(pieces.difference(tokenizer.added_pieces))
    return replace(
        tokenizer,
        added_tokens=(*tokenizer.added_tokens, *new),
        added_pieces=(*tokenizer.added_pieces, *new),
    )


def add_new_subwords(
    tokenizer: "PretrainedTokenizer", texts: Sequence[TrainingText], count: int
) -> "PretrainedTokenizer":
    """Add up to `count` subwords of the texts. The prefixes keep their ids."""
    if not count:
        return tokenizer
    prefixes = {tokenizer.with_languages(*text.direction).source_prefix for text in texts}
    prefixes |= tokenizer.usable_prefixes(is_fine_tuned=False)
    speller = library_speller(tokenizer.library, tokenizer.added_tokens, tokenizer.new_subwords)
    subwords = learn_subwords(speller, texts, count, sorted(prefixes))
    return replace(
        tokenizer,
        added_tokens=(*tokenizer.added_tokens, *(subword.text for subword in subwords)),
        new_subwords=(*tokenizer.new_subwords, *subwords),
    )


def add_direction_prefix(
    tokenizer: "PretrainedTokenizer", has_other_targets: bool, may_add_tag: bool
) -> "PretrainedTokenizer":
    """Make the tag or prefix that the tokenizer's direction needs, if the model has none."""
    if tokenizer.prefix is not None or tokenizer.languages:
        return tokenizer
    prefixes, codes, direction = tokenizer.prefixes, tokenizer.named_codes, tokenizer.direction
    source, target = (codes.get(lang, lang) for lang in direction)
    prefix = tokenizer.needed_prefix
    if prefix is None and matching_codes(target, prefixes.tags):  # Several of them fit.
        raise UserError(prefixes.why_not_found(direction, codes))
    if prefix is None and prefixes.tags and may_add_tag:
        tag = prefixes.new_tag(target)
        return _record_prefix(add_missing_tokens(tokenizer, [tag]), f"{tag} ")
    # Sides called `src` and `tgt` may hold any task, such as summaries.
    is_translation = is_language(source) and is_language(target)
    if (not prefix and has_other_targets) or (prefix is None and is_translation):
        return _record_prefix(tokenizer, make_task_prefix(direction, codes))
    if prefix is None or is_other_direction(tokenizer):
        return _record_prefix(tokenizer, prefix or "")
    return tokenizer


def learn_corpus_prefixes(
    tokenizer: "PretrainedTokenizer", prefixes: Sequence[CorpusPrefix]
) -> "PretrainedTokenizer":
    """Make each direction's first prefix its task, unless one of its corpora has none.

    An earlier run's --source-prefix stays with that run's direction, and leaves the others.
    """
    if tokenizer.languages:  # It needs no prefix, so it has no tasks.
        return tokenizer
    learner = tokenizer
    if tokenizer.prefix is not None and all(tokenizer.direction):
        learner = replace(_record_prefix(tokenizer, tokenizer.prefix), prefix=None)
    without = {direction for direction, prefix in prefixes if prefix is None}
    for direction, prefix in reversed(prefixes):
        if prefix is not None and direction not in without:
            learner = _record_prefix(learner.with_languages(*direction), prefix)
    return learner.with_languages(*tokenizer.direction)


def _record_prefix(tokenizer: "PretrainedTokenizer", prefix: str) -> "PretrainedTokenizer":
    """Record `prefix` as the one that the model learns for the tokenizer's direction."""
    source, target = tokenizer.direction
    outdated = (source, target), (ANY_SOURCE, target)
    kept = [entry for entry in tokenizer.learned if entry[:2] not in outdated]
    return replace(tokenizer, learned=(*kept, (source, target, prefix)))
