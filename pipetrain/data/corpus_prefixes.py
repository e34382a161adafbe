"""Source prefixes that belong to a corpus, and not to the model as a whole.

An entry of data.corpora may have one, and with --both-directions --source-prefix is only the
forward direction's. Such a run stores a tokenizer without them, and decoding looks them up in the
run's config.
"""

import itertools
import logging
from collections.abc import Sequence

import numpy as np

from pipetrain.data.tokenizers.interface import Direction, Tokenizer
from pipetrain.data.tokenizers.languages import same_language
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig

log = logging.getLogger(__name__)


def has_corpus_prefixes(data: DataConfig) -> bool:
    """Return whether a run has prefixes that only a part of its pairs get."""
    if data.both_directions and data.source_prefix is not None:
        return True
    return any("source_prefix" in entry for entry in data.corpora or ())


def check_prefixes(tokenizers: Sequence[Tokenizer]) -> None:
    """Refuse corpora, given by their tokenizers, whose prefixes cannot do their job."""
    for one, other in itertools.combinations(tokenizers, 2):
        if one.vocabulary != other.vocabulary:  # Language tokens tell them apart.
            continue
        if not np.array_equal(one.encode_source("a"), other.encode_source("a")):
            continue
        if one.source_prefix.split() != other.source_prefix.split():
            raise UserError(
                f"the prefixes {one.source_prefix!r} and {other.source_prefix!r} are the same "
                "tokens in this vocabulary, which lacks their words. Use words that it has, or "
                "add them with --add-tokens in a new run."
            )
        if one.target_lang != other.target_lang:
            raise UserError(
                f"the prefix {one.source_prefix!r} would ask for both {one.target_lang} and "
                f"{other.target_lang}. Give each target language its own, or leave it out."
            )


def corpus_prefixes(
    corpora: Sequence[DataConfig], direction: Direction, model: Tokenizer
) -> list[str | None]:
    """List the different prefixes of a run's `corpora` in this direction, with None for none."""
    fitting = (corpus for corpus in corpora if _has_direction(corpus, direction, model))
    return list(dict.fromkeys(corpus.source_prefix for corpus in fitting))


def default_prefix(
    corpora: Sequence[DataConfig], direction: Direction, model: Tokenizer
) -> str | None:
    """Return the prefix of the first of a run's `corpora` in this direction, and log the choice.

    None leaves the prefix to the `model`.
    """
    first, *others = corpus_prefixes(corpora, direction, model) or [None]
    if others:
        chosen = "no prefix of its own" if first is None else f"the prefix {first!r}"
        usual = model.with_languages(*direction).untagged_prefix
        choices = " or ".join(repr(usual if prefix is None else prefix) for prefix in others)
        log.info(
            f"sources are read as those of the run's first such corpus, which had {chosen}; "
            f"for another, give --source-prefix {choices}"
        )
    return first


def _has_direction(corpus: DataConfig, direction: Direction, model: Tokenizer) -> bool:
    """Tell whether a corpus has this direction. One that names no language has the model's."""
    named = corpus.source_lang, corpus.target_lang
    if not any(named):
        named = model.source_lang, model.target_lang
    sides = zip(named, direction, strict=True)
    return all(lang is None or same_language(lang, asked) for lang, asked in sides)
