"""Opens all that a run trains and validates on: one folder, several in turn, or a mixture."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipetrain.data.corpora.batching import lacks_rejected_mask
from pipetrain.data.corpora.discovery import no_rejected_error
from pipetrain.data.corpora.mixture import Mixture, ShardMixture, TwoWayMixture, WeightedMixture
from pipetrain.data.corpora.split import Corpus, Split
from pipetrain.data.corpus_prefixes import check_prefixes, has_corpus_prefixes
from pipetrain.data.folders import (
    DataFolder,
    check_one_direction,
    choose_validation,
    corpus_names,
    folder_prefixes,
    training_folders,
)
from pipetrain.data.opening import (
    is_raw,
    open_corpus,
    prepared_tokenizer,
)
from pipetrain.data.preparing.holdout import hold_out
from pipetrain.data.preparing.raw import learn_cached_tokenizer
from pipetrain.data.reversing import check_reversible, reverse_corpus
from pipetrain.data.tokenizers.interface import Tokenizer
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
