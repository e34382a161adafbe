"""Opening all that a run trains and validates on: one folder, several in turn, or a mixture."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pipetrain.data.corpora.mixture import Mixture, Shards, Weighted
from pipetrain.data.corpora.split import Corpus, Split
from pipetrain.data.opening import (
    direction_of,
    has_split,
    is_raw,
    open_corpus,
    paths_in,
    stored_vocabulary,
    text_of,
)
from pipetrain.data.preparing.cache import learned
from pipetrain.data.preparing.holding_out import FEWEST_PAIRS
from pipetrain.data.text import read_lines
from pipetrain.data.tokenizers.interface import Direction, Tokenizer
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ValidationSet:
    split: Split
    tokenizer: Tokenizer
    """For its two languages."""
    decides: bool
    """The mean score of those that decide picks the best model."""


@dataclass(frozen=True)
class TrainingData:
    corpora: list[Corpus]
    mixture: Mixture
    valid: list[ValidationSet]

    @property
    def tokenizer(self) -> Tokenizer:
        return self.corpora[0].tokenizer


def folders(data: DataConfig) -> list[DataConfig]:
    """The settings for each folder that `data` names."""
    if not data.corpora:
        paths = paths_in(data.path) if data.path and not data.corpus else [data.path]
        return [replace(data, path=path) for path in paths]
    return [
        replace(
            data,
            path=os.path.expanduser(entry["path"]),  # noqa: PTH111 (Path would rewrite the rest)
            source_lang=entry.get("source_lang", data.source_lang),
            target_lang=entry.get("target_lang", data.target_lang),
            columns=entry.get("columns", data.columns),
            corpora=None,
        )
        for entry in data.corpora
    ]


def open_training_data(data: DataConfig, validates: bool, model: Tokenizer | None) -> TrainingData:
    """In the ids of `model`, if there is one."""
    each = folders(data)
    # A list of corpora means the same languages whichever model it is read for.
    directions = [direction_of(own, None if data.corpora else model) for own in each]
    shards = list(map(shard_names, each, directions))
    holds_out = _holding_out(data, each, directions) if validates else [False] * len(each)
    subsets = [["valid"] if held else [] for held in holds_out]
    if validates and not any(holds_out):
        subsets = _subsets(data, each, directions)
    _check_tables(data, each, directions, shards, subsets)
    if len(each) > 1:
        model = _shared_tokenizer(data, each, directions, shards, model)
    corpora = []
    for number, (own, (source, target)) in enumerate(zip(each, directions, strict=True)):
        own = replace(own, source_lang=source, target_lang=target)
        if len(each) > 1:  # Or each would note that the size does not apply to it.
            own.vocab_size = DataConfig.vocab_size
        hold_out_of = shards[number] if holds_out[number] else []
        corpora.append(open_corpus(own, [*shards[number], *subsets[number]], model, hold_out_of))
    if len(each) > 1:
        corpora = list(map(_named, corpora, _names(data, each, directions)))

    valid = [
        ValidationSet(corpus.splits[name], corpus.tokenizer, name == data.valid_subsets[0])
        for corpus, names in zip(corpora, subsets, strict=True)
        for name in names
    ]
    train = [[c.splits[name] for name in names] for c, names in zip(corpora, shards, strict=True)]
    return TrainingData(corpora, _mixture(data, train), valid)


def _holding_out(
    data: DataConfig, each: Sequence[DataConfig], directions: Sequence[Direction]
) -> list[bool]:
    """Mark the folders that give up training pairs, because no folder has a valid split."""
    validated = list(zip(each, directions, strict=True))[: None if data.corpora else 1]
    marks = []
    if data.valid_subsets == ["valid"] and not any(
        has_split(own, "valid", direction) for own, direction in validated
    ):
        marks = [can_hold_out(own, direction) for own, direction in validated]
    return marks + [False] * (len(each) - len(marks))


def can_hold_out(data: DataConfig, direction: Direction) -> bool:
    if not (is_raw(data) and has_split(data, data.train_subset, direction)):
        return False
    lines = read_lines(text_of(data, data.train_subset, direction).source)
    return len(list(itertools.islice(lines, FEWEST_PAIRS))) == FEWEST_PAIRS


def _check_tables(
    data: DataConfig,
    each: Sequence[DataConfig],
    directions: Sequence[Direction],
    shards: Sequence[list[str]],
    subsets: Sequence[list[str]],
) -> None:
    """Refuse a table that gives the same pairs for two directions, and an unused --columns."""
    if not (data.corpora or data.columns):
        return
    seen: dict[tuple[str, str], Direction] = {}
    for own, direction, *names in zip(each, directions, shards, subsets, strict=True):
        present = [name for name in itertools.chain(*names) if has_split(own, name, direction)]
        texts = [text_of(own, name, direction) for name in present] if is_raw(own) else []
        for table in (text for text in texts if text.origin):
            earlier = seen.setdefault(table.checksums, direction)
            if earlier != direction and len(set(table.checksums)) > 1:
                raise UserError(
                    f"data.corpora lists {table.origin} for {' to '.join(earlier)} and for "
                    f"{' to '.join(direction)}, but nothing in it says which column is which "
                    "language. Give each entry its source's and its target's column, as in "
                    "columns: [2, 1], or put a header with the languages above the table."
                )
    if not seen and any(own.columns for own in each):
        log.warning("--columns has no effect: it picks from a table, and DATA has none")


def shard_names(data: DataConfig, direction: Direction) -> list[str]:
    """As in fairseq, train1 and train2 join train, up to the first number that is missing."""
    further = (f"{data.train_subset}{number}" for number in itertools.count(1))
    found = itertools.takewhile(lambda name: has_split(data, name, direction), further)
    return [data.train_subset, *(name for name in found if name not in data.valid_subsets)]


def _subsets(
    data: DataConfig, each: Sequence[DataConfig], directions: Sequence[Direction]
) -> list[list[str]]:
    """Each folder's validation sets. A listed corpus may lack one that another has."""
    if not data.corpora:
        return [data.valid_subsets, *([] for _ in each[1:])]
    found = [
        [name for name in data.valid_subsets if has_split(own, name, direction)]
        for own, direction in zip(each, directions, strict=True)
    ]
    for name in data.valid_subsets:
        if not any(name in names for names in found):
            raise UserError(
                f"none of data.corpora has a {name} split. Add one, or --disable-validation."
            )
    return found


def _shared_tokenizer(
    data: DataConfig,
    each: Sequence[DataConfig],
    directions: Sequence[Direction],
    shards: Sequence[list[str]],
    model: Tokenizer | None,
) -> Tokenizer:
    if not data.corpora and len(set(directions)) > 1:
        raise UserError(f"the folders of {data.path} differ in their languages. Use data.corpora.")
    prepared = [(own.path, found) for own in each if (found := stored_vocabulary(own, model))]
    for path, other in prepared[1:]:
        if not other.same_vocabulary(prepared[0][1]):
            raise UserError(
                f"{prepared[0][0]} and {path} were prepared with different vocabularies. Give "
                "their text, or prepare both with one."
            )
    if model is None and prepared:
        model = prepared[0][1]
    elif model is None:
        texts = [
            (text_of(own, name, direction), direction)
            for own, direction, names in zip(each, directions, shards, strict=True)
            for name in names
        ]
        model = learned(data, texts, [text for text, _ in texts])
    if data.lang_codes:  # A pretrained model needs them to know the languages.
        model = model.with_languages(*directions[0]).with_flags(data)
    return model.with_directions(directions)


def _names(
    data: DataConfig, each: Sequence[DataConfig], directions: Sequence[Direction]
) -> list[str]:
    """The shortest that tell the folders apart."""
    short = [Path(own.path or "").absolute().name for own in each]
    pairs = ["-".join(direction) for direction in directions]
    choices = [
        short,
        [f"{name}.{pair}" for name, pair in zip(short, pairs, strict=True)],
        [f"{own.path}.{pair}" for own, pair in zip(each, pairs, strict=True)],
    ]
    given = [entry.get("name") for entry in data.corpora or [{}] * len(each)]
    for choice in choices:
        names = [name or default for name, default in zip(given, choice, strict=True)]
        name, count = Counter(names).most_common(1)[0]
        if count == 1:
            break
    if count > 1 and data.corpora:
        raise UserError(f"data.corpora has {name} twice. Give it a weight, or another name.")
    return names


def _named(corpus: Corpus, name: str) -> Corpus:
    splits = {key: replace(split, name=f"{name}/{key}") for key, split in corpus.splits.items()}
    return replace(corpus, splits=splits)


def _mixture(data: DataConfig, train: Sequence[list[Split]]) -> Mixture:
    repeats = [
        [max(1, data.upsample_primary) if len(own) > 1 else 1, *[1] * (len(own) - 1)]
        for own in train
    ]
    if data.upsample_primary > 1 and max(map(len, train)) == 1:
        log.warning(f"--upsample-primary has no effect: there is no {data.train_subset}1")
    if data.corpora and len(train) > 1:
        weights = [entry.get("weight", 1.0) for entry in data.corpora]
        has_weights = any("weight" in entry for entry in data.corpora)
        corpora = [Shards(own, [counts]) for own, counts in zip(train, repeats, strict=True)]
        return Weighted(corpora, weights if has_weights else None, data.sampling_temperature)
    if data.sampling_temperature != 1:
        log.warning("--sampling-temperature has no effect: it is for several data.corpora")
    turns = [
        [count * (number == turn) for number, counts in enumerate(repeats) for count in counts]
        for turn in range(len(train))
    ]
    return Shards([split for own in train for split in own], turns)
