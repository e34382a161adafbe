"""Opens all that a run trains and validates on: one folder, several in turn, or a mixture."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pipetrain.data.corpora.batching import lacks_rejected_mask
from pipetrain.data.corpora.bitext import Bitext, rejected_path
from pipetrain.data.corpora.discovery import find_lone_sources, find_split, no_rejected_error
from pipetrain.data.corpora.mixture import Mixture, ShardMixture, TwoWayMixture, WeightedMixture
from pipetrain.data.corpora.prepared import find_prefix
from pipetrain.data.corpora.split import Corpus, MissingSplit, Split
from pipetrain.data.corpus_prefixes import check_prefixes, has_corpus_prefixes
from pipetrain.data.opening import (
    find_direction,
    is_raw,
    open_corpus,
    prepared_tokenizer,
    resolve_data_folder,
    split_data_paths,
)
from pipetrain.data.preparing.holdout import MIN_PAIRS, hold_out
from pipetrain.data.preparing.raw import learn_cached_tokenizer
from pipetrain.data.reversing import check_reversible, reverse_corpus
from pipetrain.data.text import read_lines
from pipetrain.data.tokenizers.interface import CorpusPrefix, Direction, Tokenizer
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
    untrimmed: Tokenizer | None = None
    """The tokenizer from which --trim-vocabulary has just made this data's."""
    shared: Tokenizer | None = None
    """The tokenizer without the corpora's own prefixes, if they have such."""

    @property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that the run stores."""
        return self.shared or self.corpora[0].tokenizer

    def tokenizer_of(self, split: Split) -> Tokenizer:
        """Return the tokenizer for the languages of one of the corpora's splits."""
        owners = {id(one): corpus for corpus in self.corpora for one in corpus.splits.values()}
        return owners[id(split)].tokenizer


@dataclass(frozen=True, eq=False)  # DATA may name one folder twice.
class DataFolder:
    """One folder of raw text or of prepared data, read in one direction."""

    settings: DataConfig
    direction: Direction
    both_ways: bool = False
    """Whether its pairs are also learned the other way round."""

    @property
    def directed_settings(self) -> DataConfig:
        """A copy of the settings that names both languages."""
        return replace(self.settings, source_lang=self.direction[0], target_lang=self.direction[1])

    @cached_property
    def shards(self) -> list[str]:
        """The splits train, train1, train2 and so on up to the first missing one, as in fairseq."""
        train, valid = self.settings.train_subset, self.settings.valid_subsets
        further = (f"{train}{number}" for number in itertools.count(1))
        present = itertools.takewhile(self.has_split, further)
        return [train, *(name for name in present if name not in valid)]

    def text(self, name: str) -> Bitext:
        """Find a split's text. The folder must be raw.

        A teacher needs no targets to train on. Where they are missing, both paths are the source's.
        """
        data, path = self.settings, resolve_data_folder(self.settings)
        may_lack_targets = data.teacher and name not in data.valid_subsets
        if may_lack_targets and (sources := find_lone_sources(path, name, self.direction)):
            return Bitext(sources, sources)
        return find_split(path, name, *self.direction, data.columns, bool(data.preference))

    def prefix(self, name: str) -> Path:
        """Find the prefix of a split's token files. The folder must be prepared."""
        return find_prefix(resolve_data_folder(self.settings), name, *self.direction)

    def has_split(self, name: str) -> bool:
        find = self.text if is_raw(self.settings) else self.prefix
        try:
            find(name)
        except MissingSplit:
            return False
        return True

    def has_rejected(self, name: str) -> bool:
        """Tell whether a split has rejected translations. The settings must ask for them."""
        if is_raw(self.settings):
            return self.text(name).rejected is not None
        target = Path(f"{self.prefix(name)}.{self.direction[1]}")
        return Path(f"{rejected_path(target)}.idx").exists()

    def can_hold_out(self) -> bool:
        """Tell whether this is raw text with enough training pairs to give some up as valid."""
        train = self.settings.train_subset
        if not (is_raw(self.settings) and self.has_split(train)):
            return False
        text = self.text(train)
        lines = itertools.islice(read_lines(text.source), MIN_PAIRS)
        return text.target != text.source and len(list(lines)) == MIN_PAIRS

    def is_reverse_of(self, other: "DataFolder") -> bool:
        """Tell whether the two have the same training pairs, in opposite directions."""
        # A teacher gives each of them other targets.
        if self.direction != other.direction[::-1] or self.settings.teacher:
            return False
        if is_raw(self.settings) and is_raw(other.settings):
            one, two = (folder.text(folder.shards[0]).checksums for folder in (self, other))
            return one == two[::-1]
        return resolve_data_folder(self.settings).samefile(resolve_data_folder(other.settings))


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
            source_prefix=entry.get("source_prefix", data.source_prefix),
            corpora=None,
        )
        for entry in data.corpora
    ]


def training_folders(data: DataConfig, model: Tokenizer | None) -> list[DataFolder]:
    """Find the folders that a run trains on. `model` supplies languages that are not given."""
    if data.corpora:  # A list of corpora means the same languages whichever model it is read for.
        model = None
    folders = [DataFolder(config, find_direction(config, model)) for config in folder_configs(data)]
    if not data.both_directions:
        return folders
    return [replace(one, both_ways=not any(map(one.is_reverse_of, folders))) for one in folders]


def folder_prefixes(folders: Sequence[DataFolder]) -> list[CorpusPrefix]:
    """List each folder's direction and prefix, and then each reverse, which has no prefix."""
    forward = [(folder.direction, folder.settings.source_prefix) for folder in folders]
    return forward + [(folder.direction[::-1], None) for folder in folders if folder.both_ways]


def open_training_data(data: DataConfig, validates: bool, model: Tokenizer | None) -> TrainingData:
    """Open the training and validation splits, in the ids of `model` if there is one."""
    folders = training_folders(data, model)
    if data.preference:
        _check_rejected(folders)
    holding_out, subsets = choose_validation(data, folders, validates)
    shares_tokenizer = len(folders) > 1 or data.both_directions or has_corpus_prefixes(data)
    if shares_tokenizer:
        model = _shared_tokenizer(data, folders, model, holding_out)
    corpora = []
    for folder, names in zip(folders, subsets, strict=True):
        settings = folder.directed_settings
        if shares_tokenizer:  # Keep each folder from logging that --vocab-size is unused.
            settings.vocab_size = DataConfig.vocab_size
        hold_out_of = folder.shards if folder in holding_out else []
        corpora.append(open_corpus(settings, [*folder.shards, *names], model, hold_out_of))
    if len(folders) > 1:
        corpora = list(map(_prefix_split_names, corpora, corpus_names(data, folders)))

    train, valid = [], []
    for folder, corpus, names in zip(folders, corpora, subsets, strict=True):
        train.append([corpus.splits[name] for name in folder.shards])
        for name in names:
            picks_best = name == data.valid_subsets[0]
            split = corpus.splits[name]
            if data.preference and (split.rejected is None or lacks_rejected_mask(split).all()):
                log.info(f"{split.name} has no rejected translations, so its loss is the targets'")
                split = corpus.splits[name] = replace(split, rejected=None)
            valid.append(ValidationSet(split, corpus.tokenizer, picks_best))
    opened = TrainingData(corpora, _build_mixture(data, train), valid)
    if model and data.both_directions:
        opened = _with_reverses(opened, data, folders, model)
    if has_corpus_prefixes(data):
        check_prefixes([corpus.tokenizer for corpus in opened.corpora])
        opened = replace(opened, shared=model)
    return opened


def _with_reverses(
    forward: TrainingData, data: DataConfig, folders: Sequence[DataFolder], model: Tokenizer
) -> TrainingData:
    """Add the reverse of each folder that is learned both ways. It never picks the best model."""
    assert not isinstance(forward.mixture, TwoWayMixture)
    corpora, valid, first_part = [*forward.corpora], [*forward.valid], 0
    parts: dict[int, Split] = {}
    for folder, corpus in zip(folders, forward.corpora, strict=True):
        if folder.both_ways:
            # A run that ends in one direction has no use for the other's scores.
            keys = folder.shards if data.both_directions_epochs else list(corpus.splits)
            flags = replace(folder.settings, source_prefix=None)
            tokenizer = model.with_languages(*folder.direction[::-1]).with_flags(flags)
            reverse = reverse_corpus(corpus, keys, tokenizer, is_raw(folder.settings))
            corpora.append(reverse)
            parts |= dict(enumerate((reverse.splits[key] for key in folder.shards), first_part))
            for key in keys[len(folder.shards) :]:
                valid.append(ValidationSet(reverse.splits[key], reverse.tokenizer, False))
        first_part += len(folder.shards)
    mixture = TwoWayMixture(forward.mixture, parts, data.both_directions_epochs)
    return TrainingData(corpora, mixture, valid)


def choose_validation(
    data: DataConfig, folders: Sequence[DataFolder], validates: bool
) -> tuple[list[DataFolder], list[list[str]]]:
    """Return the folders that hold pairs out of training, and each folder's validation sets."""
    holding_out = _folders_to_hold_out_of(data, folders) if validates else []
    subsets = [["valid"] if folder in holding_out else [] for folder in folders]
    if validates and not holding_out:
        subsets = _validation_subsets(data, folders)
    if data.corpora or data.columns:
        _check_tables(folders, subsets)
    return holding_out, subsets


def check_one_direction(data: DataConfig, folders: Sequence[DataFolder]) -> None:
    """Refuse folders that take turns and differ in their languages."""
    if not data.corpora and len({folder.direction for folder in folders}) > 1:
        raise UserError(f"the folders of {data.path} differ in their languages. Use data.corpora.")


def _check_rejected(folders: Sequence[DataFolder]) -> None:
    """Refuse training data of which a part has no rejected translations."""
    for folder in folders:
        for name in itertools.filterfalse(folder.has_rejected, folder.shards):
            if is_raw(folder.settings):
                raise no_rejected_error(folder.text(name))
            raise UserError(
                f"--preference needs rejected translations into {folder.direction[1]}, but {name} "
                f"of {folder.settings.path} was prepared without them. Give the text as DATA, or "
                "prepare it again with --preference."
            )


def _folders_to_hold_out_of(data: DataConfig, folders: Sequence[DataFolder]) -> list[DataFolder]:
    """List the folders that give up training pairs, because no folder has a valid split."""
    validated = folders if data.corpora else folders[:1]
    if data.valid_subsets != ["valid"] or any(folder.has_split("valid") for folder in validated):
        return []
    return [folder for folder in validated if folder.can_hold_out()]


def _check_tables(folders: Sequence[DataFolder], subsets: Sequence[list[str]]) -> None:
    """Refuse a table that gives the same pairs for two directions. Warn of an unused --columns."""
    seen: dict[tuple[str, ...], Direction] = {}
    for folder, names in zip(folders, subsets, strict=True):
        direction, present = folder.direction, filter(folder.has_split, [*folder.shards, *names])
        texts = list(map(folder.text, present)) if is_raw(folder.settings) else []
        for table in (text for text in texts if text.origin):
            earlier = seen.setdefault(table.checksums, direction)
            if earlier != direction and len(set(table.checksums)) > 1:
                raise UserError(
                    f"data.corpora lists {table.origin} for {' to '.join(earlier)} and for "
                    f"{' to '.join(direction)}, but nothing in it says which column is which "
                    "language. Give each entry its source's and its target's column, as in "
                    "columns: [2, 1], or put a header with the languages above the table."
                )
    has_columns = any(folder.settings.columns for folder in folders)
    if has_columns and not (seen or folders[0].settings.monolingual):
        log.warning("--columns has no effect: it picks from a table, and DATA has none")


def _validation_subsets(data: DataConfig, folders: Sequence[DataFolder]) -> list[list[str]]:
    """Name each folder's validation sets. A listed corpus may lack one that another has."""
    if not data.corpora:
        return [data.valid_subsets, *([] for _ in folders[1:])]
    subsets = [list(filter(folder.has_split, data.valid_subsets)) for folder in folders]
    for name in data.valid_subsets:
        if not any(name in names for names in subsets):
            raise UserError(
                f"none of data.corpora has a {name} split. Add one, or --disable-validation."
            )
    return subsets


def _shared_tokenizer(
    data: DataConfig,
    folders: Sequence[DataFolder],
    model: Tokenizer | None,
    holding_out: Sequence[DataFolder],
) -> Tokenizer:
    """Return one tokenizer for all folders: the model's, a prepared folder's, or a learned one."""
    check_one_direction(data, folders)
    directions = [folder.direction for folder in folders]
    stored = [
        (folder.settings.path, prepared_tokenizer(folder.settings, model)) for folder in folders
    ]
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
        texts = []
        for folder in folders:
            shards = list(map(folder.text, folder.shards))
            if folder in holding_out:
                shards[0], _ = hold_out(shards, folder.direction, data.both_directions)
            texts += [(text, folder.direction) for text in shards]
        model = learn_cached_tokenizer(data, texts, [text for text, _ in texts])
        if has_corpus_prefixes(data):
            model = model.adapt_to_prefixes(folder_prefixes(folders), may_add_tokens=True)
    if has_corpus_prefixes(data):
        data = replace(data, source_prefix=None)
    # A pretrained model needs its codes to know the languages, and tags depend on the segmenter.
    if data.lang_codes or (prepared and not model.is_multilingual):
        model = model.with_languages(*directions[0]).with_flags(data)
    if data.both_directions:
        check_reversible(model)
    return model.with_directions([direction for direction, _ in folder_prefixes(folders)])


def corpus_names(data: DataConfig, folders: Sequence[DataFolder]) -> list[str]:
    """Return each folder's given name, or else the shortest that tells the folders apart."""
    paths = [folder.settings.path or "" for folder in folders]
    short = [Path(path).absolute().name for path in paths]
    pairs = ["-".join(folder.direction) for folder in folders]
    choices = [
        short,
        [f"{name}.{pair}" for name, pair in zip(short, pairs, strict=True)],
        [f"{path}.{pair}" for path, pair in zip(paths, pairs, strict=True)],
    ]
    given = [corpus.get("name") for corpus in data.corpora or [{}] * len(folders)]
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
