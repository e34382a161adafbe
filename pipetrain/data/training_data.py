"""Opens all that a run trains and validates on: one folder, several in turn, or a mixture."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pipetrain.data.corpora.bitext import Bitext
from pipetrain.data.corpora.mixture import Mixture, ShardMixture, WeightedMixture
from pipetrain.data.corpora.split import Corpus, Split
from pipetrain.data.opening import (
    find_direction,
    find_split_text,
    has_split,
    is_raw,
    open_corpus,
    prepared_tokenizer,
    split_data_paths,
)
from pipetrain.data.preparing.holdout import MIN_PAIRS
from pipetrain.data.preparing.raw import learn_cached_tokenizer
from pipetrain.data.text import read_lines
from pipetrain.data.tokenizers.interface import Direction, Tokenizer
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ValidationSet:
    split: Split
    tokenizer: Tokenizer
    """The tokenizer for this set's two languages."""
    picks_best: bool
    """Whether the set's score is in the mean that picks the best model."""


@dataclass(frozen=True)
class TrainingData:
    """A run's opened corpora, the mixture of their training splits, and its validation sets."""

    corpora: list[Corpus]
    mixture: Mixture
    valid: list[ValidationSet]

    @property
    def tokenizer(self) -> Tokenizer:
        return self.corpora[0].tokenizer


@dataclass(frozen=True, eq=False)  # DATA may name one folder twice.
class TrainingFolder:
    """One of the folders that a run trains on, with its languages and its training shards."""

    settings: DataConfig
    direction: Direction
    shards: list[str]

    def has_split(self, name: str) -> bool:
        return has_split(self.settings, name, self.direction)

    def text(self, name: str) -> Bitext:
        """Find a split's text. The folder must be raw."""
        return find_split_text(self.settings, name, self.direction)


def folder_configs(data: DataConfig) -> list[DataConfig]:
    """Return a copy of the settings for each folder that `data` names."""
    if not data.corpora:
        paths = split_data_paths(data.path) if data.path and not data.corpus else [data.path]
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


def training_folders(data: DataConfig, model: Tokenizer | None) -> list[TrainingFolder]:
    """Find each folder's languages and shards. `model` supplies languages that are not given."""
    entries = []
    for settings in folder_configs(data):
        # A list of corpora means the same languages whichever model it is read for.
        direction = find_direction(settings, None if data.corpora else model)
        entries.append(TrainingFolder(settings, direction, shard_names(settings, direction)))
    return entries


def open_training_data(data: DataConfig, validates: bool, model: Tokenizer | None) -> TrainingData:
    """Open the training and validation splits, in the ids of `model` if there is one."""
    entries = training_folders(data, model)
    holding_out = _folders_to_hold_out_of(data, entries) if validates else []
    subsets = [["valid"] if entry in holding_out else [] for entry in entries]
    if validates and not holding_out:
        subsets = _validation_subsets(data, entries)
    if data.corpora or data.columns:
        _check_tables(entries, subsets)
    if len(entries) > 1:
        model = _shared_tokenizer(data, entries, model)
    corpora = []
    for entry, names in zip(entries, subsets, strict=True):
        source, target = entry.direction
        settings = replace(entry.settings, source_lang=source, target_lang=target)
        if len(entries) > 1:  # Or each folder would log that the size does not apply to it.
            settings.vocab_size = DataConfig.vocab_size
        hold_out_of = entry.shards if entry in holding_out else []
        corpora.append(open_corpus(settings, [*entry.shards, *names], model, hold_out_of))
    if len(entries) > 1:
        corpora = list(map(_prefix_split_names, corpora, _corpus_names(data, entries)))

    train, valid = [], []
    for entry, corpus, names in zip(entries, corpora, subsets, strict=True):
        train.append([corpus.splits[name] for name in entry.shards])
        for name in names:
            picks_best = name == data.valid_subsets[0]
            valid.append(ValidationSet(corpus.splits[name], corpus.tokenizer, picks_best))
    return TrainingData(corpora, _build_mixture(data, train), valid)


def _folders_to_hold_out_of(
    data: DataConfig, entries: Sequence[TrainingFolder]
) -> list[TrainingFolder]:
    """List the folders that give up training pairs, because no folder has a valid split."""
    validated = entries if data.corpora else entries[:1]
    if data.valid_subsets != ["valid"] or any(entry.has_split("valid") for entry in validated):
        return []
    return [entry for entry in validated if can_hold_out(entry.settings, entry.direction)]


def can_hold_out(data: DataConfig, direction: Direction) -> bool:
    """Tell whether a folder is raw text with enough training pairs to give some up as valid."""
    if not (is_raw(data) and has_split(data, data.train_subset, direction)):
        return False
    lines = read_lines(find_split_text(data, data.train_subset, direction).source)
    return len(list(itertools.islice(lines, MIN_PAIRS))) == MIN_PAIRS


def _check_tables(entries: Sequence[TrainingFolder], subsets: Sequence[list[str]]) -> None:
    """Refuse a table that gives the same pairs for two directions. Warn of an unused --columns."""
    seen: dict[tuple[str, str], Direction] = {}
    for entry, names in zip(entries, subsets, strict=True):
        direction, present = entry.direction, filter(entry.has_split, [*entry.shards, *names])
        texts = list(map(entry.text, present)) if is_raw(entry.settings) else []
        for table in (text for text in texts if text.origin):
            earlier = seen.setdefault(table.checksums, direction)
            if earlier != direction and len(set(table.checksums)) > 1:
                raise UserError(
                    f"data.corpora lists {table.origin} for {' to '.join(earlier)} and for "
                    f"{' to '.join(direction)}, but nothing in it says which column is which "
                    "language. Give each entry its source's and its target's column, as in "
                    "columns: [2, 1], or put a header with the languages above the table."
                )
    if not seen and any(entry.settings.columns for entry in entries):
        log.warning("--columns has no effect: it picks from a table, and DATA has none")


def shard_names(data: DataConfig, direction: Direction) -> list[str]:
    """List train, train1, train2 and so on up to the first that is missing, as fairseq does."""
    further = (f"{data.train_subset}{number}" for number in itertools.count(1))
    present = itertools.takewhile(lambda name: has_split(data, name, direction), further)
    return [data.train_subset, *(name for name in present if name not in data.valid_subsets)]


def _validation_subsets(data: DataConfig, entries: Sequence[TrainingFolder]) -> list[list[str]]:
    """Name each folder's validation sets. A listed corpus may lack one that another has."""
    if not data.corpora:
        return [data.valid_subsets, *([] for _ in entries[1:])]
    subsets = [list(filter(entry.has_split, data.valid_subsets)) for entry in entries]
    for name in data.valid_subsets:
        if not any(name in names for names in subsets):
            raise UserError(
                f"none of data.corpora has a {name} split. Add one, or --disable-validation."
            )
    return subsets


def _shared_tokenizer(
    data: DataConfig, entries: Sequence[TrainingFolder], model: Tokenizer | None
) -> Tokenizer:
    """Return one tokenizer for all folders: the model's, a prepared folder's, or a learned one."""
    directions = [entry.direction for entry in entries]
    if not data.corpora and len(set(directions)) > 1:
        raise UserError(f"the folders of {data.path} differ in their languages. Use data.corpora.")
    stored = [(entry.settings.path, prepared_tokenizer(entry.settings, model)) for entry in entries]
    prepared = [(path, tokenizer) for path, tokenizer in stored if tokenizer]
    for path, other in prepared[1:]:
        if not other.same_vocabulary(prepared[0][1]):
            raise UserError(
                f"{prepared[0][0]} and {path} were prepared with different vocabularies. Give "
                "their text, or prepare both with one."
            )
    if model is None and prepared:
        model = prepared[0][1]
    elif model is None:
        texts = [(entry.text(name), entry.direction) for entry in entries for name in entry.shards]
        model = learn_cached_tokenizer(data, texts, [text for text, _ in texts])
    if data.lang_codes:  # A pretrained model needs them to know the languages.
        model = model.with_languages(*directions[0]).with_flags(data)
    return model.with_directions(directions)


def _corpus_names(data: DataConfig, entries: Sequence[TrainingFolder]) -> list[str]:
    """Return each folder's given name, or else the shortest that tells the folders apart."""
    paths = [entry.settings.path or "" for entry in entries]
    short = [Path(path).absolute().name for path in paths]
    pairs = ["-".join(entry.direction) for entry in entries]
    choices = [
        short,
        [f"{name}.{pair}" for name, pair in zip(short, pairs, strict=True)],
        [f"{path}.{pair}" for path, pair in zip(paths, pairs, strict=True)],
    ]
    given = [corpus.get("name") for corpus in data.corpora or [{}] * len(entries)]
    for choice in choices:
        names = [name or default for name, default in zip(given, choice, strict=True)]
        name, count = Counter(names).most_common(1)[0]
        if count == 1:
            break
    if count > 1 and data.corpora:
        raise UserError(f"data.corpora has {name} twice. Give it a weight, or another name.")
    return names


def _prefix_split_names(corpus: Corpus, name: str) -> Corpus:
    """Put the corpus's name before each split's, as in news/valid."""
    splits = {key: replace(split, name=f"{name}/{key}") for key, split in corpus.splits.items()}
    return replace(corpus, splits=splits)


def _build_mixture(data: DataConfig, train: Sequence[list[Split]]) -> Mixture:
    """Mix the training shards of each folder: by weight for data.corpora, and else in turns."""
    repeats = [
        [max(1, data.upsample_primary) if len(shards) > 1 else 1, *[1] * (len(shards) - 1)]
        for shards in train
    ]
    if data.upsample_primary > 1 and max(map(len, train)) == 1:
        log.warning(f"--upsample-primary has no effect: there is no {data.train_subset}1")
    if data.corpora and len(train) > 1:
        weights = [entry.get("weight", 1.0) for entry in data.corpora]
        has_weights = any("weight" in entry for entry in data.corpora)
        corpora = [
            ShardMixture(shards, [counts]) for shards, counts in zip(train, repeats, strict=True)
        ]
        return WeightedMixture(corpora, weights if has_weights else None, data.sampling_temperature)
    if data.sampling_temperature != 1:
        log.warning("--sampling-temperature has no effect: it is for several data.corpora")
    turns = [
        [count if index == turn else 0 for index, counts in enumerate(repeats) for count in counts]
        for turn in range(len(train))
    ]
    return ShardMixture([split for shards in train for split in shards], turns)
