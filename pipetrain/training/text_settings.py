"""The settings of decoding that follow from the training text."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipetrain.data.corpora.batching import usable_mask
from pipetrain.data.corpora.mixture import TwoWayMixture
from pipetrain.data.corpora.split import Split
from pipetrain.data.markup import find_markup
from pipetrain.data.training_data import TrainingData
from pipetrain.inference.lines.sentences import sentence_starts
from pipetrain.inference.text import decode_source_without_prefix
from pipetrain.schema import Config, GenerationConfig, Tag, keys_with
from pipetrain.schema.training_text import TextFacts

_LENGTH_LIMIT = keys_with(Tag.OUTPUT_LENGTH)
_SAMPLE_SIZE = 1000  # So many pairs are read as text.
_MOST_LENGTHS = 200_000  # The lengths of so many pairs are read.
_FEWEST_PAIRS = 200  # Fewer say little about the lengths that a model can take.
_PARAGRAPH_SHARE = 0.3  # Corpora of talks and subtitles have up to half of this.
_COMMON_SHARE = 0.05  # From this share of the pairs on, a model learns a habit.
_SUMMARY_RATIO = 0.65
_MOST_SYMBOLS = 200


class _TextPair(NamedTuple):
    source: str
    target: str
    source_sentences: int


def with_text_settings(
    config: Config, fixed: Collection[str], data: TrainingData, as_fairseq: bool
) -> Config:
    """Return the config of a new run. The keys in `fixed` keep their values.

    With `as_fairseq`, only the facts are stored, and validation decodes as fairseq's does.
    """
    generation = config.generation
    if "generation.training_text" in fixed:  # A run's own config repeats that run.
        earlier = TextFacts.parse(generation.training_text)
        as_fairseq = as_fairseq or bool(earlier and earlier.validates_as_fairseq)
        limit = generation.max_len_a, generation.max_len_b
        if not earlier:  # The config is from --print-config, which shows defaults in their place.
            is_default = limit == (GenerationConfig.max_len_a, GenerationConfig.max_len_b)
            fixed = set(fixed) - {"generation.remove_bpe", *(_LENGTH_LIMIT if is_default else ())}
    mixture = data.mixture
    if isinstance(mixture, TwoWayMixture):  # The facts are those of the forward direction.
        mixture = mixture.forward
    pairs, source_sizes, target_sizes, longest = _sample_pairs(config, data, mixture.parts)
    if not pairs:
        return config
    limits = [_length_limit(source_sizes, target_sizes)]
    for parts in _separate_tasks(data):
        _, task_sources, task_targets, task_longest = _sample_pairs(config, data, parts)
        if len(task_sources):
            limits.append(_length_limit(task_sources, task_targets))
            longest = max(longest, task_longest)
    sets_limit = not (as_fairseq or _LENGTH_LIMIT & set(fixed))
    if sets_limit:
        slope, intercept = max(limit[0] for limit in limits), max(limit[1] for limit in limits)
        generation = replace(generation, max_len_a=slope, max_len_b=intercept + generation.min_len)
    if not (as_fairseq or generation.remove_bpe or "generation.remove_bpe" in fixed):
        generation = replace(generation, remove_bpe=data.tokenizer.subword_mark)

    counts = np.array([pair.source_sentences for pair in pairs])
    knows_longer = config.checkpoint.finetune_from_model or len(source_sizes) < _FEWEST_PAIRS
    facts = TextFacts(
        kind=_text_kind(pairs, source_sizes, target_sizes),
        sentences=int(np.quantile(counts, 1 - _PARAGRAPH_SHARE / 2, method="lower")),
        longest=0 if knows_longer else longest,
        rewrites_numbers=_rewrites_numbers(pairs),
        copies_markup=_copies_markup(pairs),
        control_symbols=_control_symbols(pairs),
        set_length_limit=sets_limit,
        validates_as_fairseq=as_fairseq,
    )
    return replace(config, generation=replace(generation, training_text=facts.to_json()))


def _separate_tasks(data: TrainingData) -> list[list[Split]]:
    """Return the groups of parts whose lengths may differ: each prefix's, and the reverse pairs."""
    mixture, reverse = data.mixture, []
    if isinstance(mixture, TwoWayMixture):
        if mixture.reverse and not mixture.epochs:
            reverse = [list(mixture.reverse.values())]
        mixture = mixture.forward
    by_prefix: dict[str, list[Split]] = {}
    for corpus in data.corpora if data.shared else ():
        for split in corpus.splits.values():
            if any(split is part for part in mixture.parts):
                by_prefix.setdefault(corpus.tokenizer.source_prefix, []).append(split)
    return [*by_prefix.values(), *reverse]


def _sample_pairs(
    config: Config, data: TrainingData, parts: Sequence[Split]
) -> tuple[list[_TextPair], np.ndarray, np.ndarray, int]:
    """Return some training pairs as text, the lengths of many more, and the longest source."""
    limits = config.model.max_source_positions, config.model.max_target_positions
    total, random = sum(map(len, parts)), np.random.default_rng(0)
    pairs, source_sizes, target_sizes, longest = [], [], [], 0
    for split in parts:
        tokenizer, share = data.tokenizer_of(split), len(split) / max(total, 1)
        lines = np.flatnonzero(usable_mask(split, *limits, config.data.truncate_source))
        longest = max(longest, int(split.source.sizes[lines].max(initial=0)))
        count = min(len(lines), math.ceil(share * _MOST_LENGTHS))
        lines = random.choice(lines, count, replace=False)
        sizes = split.source.sizes[lines].clip(max=limits[0]) - split.source.side.prompt_length
        source_sizes.append(sizes.clip(min=1))
        target_sizes.append(split.target.sizes[lines])
        for line in lines[: math.ceil(share * _SAMPLE_SIZE)]:
            source = decode_source_without_prefix(tokenizer, split.source[line])
            sentences = 1 + len(sentence_starts(source, tokenizer.source_lang))
            pairs.append(_TextPair(source, tokenizer.decode(split.target[line]), sentences))
    return pairs, np.concatenate(source_sizes), np.concatenate(target_sizes), longest


def _length_limit(source_sizes: np.ndarray, target_sizes: np.ndarray) -> tuple[float, int]:
    """Return a --max-len-a and --max-len-b that only misaligned targets come near."""
    slope = math.ceil(13 * target_sizes.sum() / source_sizes.sum()) / 10
    excess = np.quantile(target_sizes - slope * source_sizes, 0.998)
    return slope, 10 + max(0, math.ceil(excess))


def _text_kind(pairs: list[_TextPair], source_sizes: np.ndarray, target_sizes: np.ndarray) -> str:
    """Classify the corpus as "sentences", "paragraphs" or "summaries"."""
    has_paragraphs = np.mean([pair.source_sentences > 1 for pair in pairs]) >= _PARAGRAPH_SHARE
    sources = "".join(pair.source for pair in pairs)
    targets = "".join(pair.target for pair in pairs)
    # A script or a vocabulary can make a translation short by one measure, but not by all.
    ratio = max(
        target_sizes.sum() / source_sizes.sum(),
        len(targets) / max(len(sources), 1),
        len(targets.encode()) / max(len(sources.encode()), 1),
    )
    if ratio < _SUMMARY_RATIO and (has_paragraphs or source_sizes.mean() >= 25):
        return "summaries"
    return "paragraphs" if has_paragraphs else "sentences"


def _rewrites_numbers(pairs: list[_TextPair]) -> bool:
    """Return whether sources without a letter, such as numbers, often change in the target."""
    rewritten = sum(
        pair.source.split() != pair.target.split() and not any(map(str.isalpha, pair.source))
        for pair in pairs
    )
    return rewritten >= _COMMON_SHARE * len(pairs)


def _copies_markup(pairs: list[_TextPair]) -> bool:
    """Return whether targets often repeat their source's tags or placeholders."""
    kinds = ("tag", "placeholder")
    copied = sum(
        any(mark.kind in kinds and mark.text in pair.target for mark in find_markup(pair.source))
        for pair in pairs
    )
    return copied >= max(_COMMON_SHARE * len(pairs), 20)


def _control_symbols(pairs: list[_TextPair]) -> list[str]:
    """Return the markup that the model learns to read and not to copy, such as a domain's tag."""
    balance = Counter[str]()
    for pair in pairs:
        for text in {mark.text for mark in find_markup(pair.source) if mark.kind != "address"}:
            balance[text] += -1 if text in pair.target else 1
    least = max(3, len(pairs) // 200)
    return sorted(text for text, count in balance.most_common(_MOST_SYMBOLS) if count >= least)
