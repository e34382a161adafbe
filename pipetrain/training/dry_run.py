"""Setting a run up as far as its forecast, with nothing trained and no folder written."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from pipetrain.backends.selection import place_stages
from pipetrain.checkpoints.compatibility import check_same_model
from pipetrain.data.augmenting.support import with_possible_augmenting
from pipetrain.data.finetuning import adapt_tokenizer, refuse_new_subwords
from pipetrain.data.tokenizers.interface import Tokenizer, Vocabulary
from pipetrain.data.tokenizers.subwords import dictionary_vocabulary
from pipetrain.data.training_data import TrainingData, open_training_data
from pipetrain.data.trimmed_data import not_trimmable_error, open_trimmed_data
from pipetrain.distilling.sources import find_sources
from pipetrain.distilling.stand_in import stand_in_data
from pipetrain.errors import UserError
from pipetrain.loading.augmented import training_loader
from pipetrain.loading.models import open_base_model, open_outline
from pipetrain.models.families import family_of
from pipetrain.models.task import Task, check_balance
from pipetrain.models.tuning import frozen_tables
from pipetrain.objectives.comparison import Comparison
from pipetrain.planning.placement import Place
from pipetrain.profiling.alternatives import find_faster_alternatives
from pipetrain.profiling.forecast import Forecast, forecast
from pipetrain.schema import Config, DataConfig
from pipetrain.schema.rules import check_quantized_training
from pipetrain.training.base_settings import inherit_from_base_model
from pipetrain.training.initial_weights import trained_rows
from pipetrain.training.trimmed_model import KeptRows


def forecast_from_profile(config: Config, given: Collection[str]) -> Forecast:
    """Forecast a run from a profile of its model on real batches."""
    tokenizer = None
    if name := config.checkpoint.finetune_from_model:
        stored = open_base_model(name, config.data, with_weights=False)
        config, tokenizer = _with_base_model(config, given, stored.config), stored.tokenizer
    else:
        refuse_new_subwords(config.data)
    places = _planning_places(config)
    with _open_data(config.data, tokenizer) as training_data:
        config = with_possible_augmenting(config, given, training_data.tokenizer)
        if untrimmed := training_data.untrimmed:
            config = KeptRows(untrimmed, training_data.tokenizer).renumber_config(config)
        task = Task(config, training_data.tokenizer, untrimmed=untrimmed)
        if name:
            task = replace(task, trained_rows=trained_rows(stored, task, is_new_run=True))
        sample = training_loader(training_data, task).sample()
        chosen = forecast(config, task.blocks(), places, sample)
        return replace(chosen, rivals=find_faster_alternatives(chosen, sample))


def forecast_from_shapes(config: Config, given: Collection[str], length: int) -> Forecast:
    """Forecast a run from the model's shapes alone, for sentences of `length` tokens."""
    vocabulary: Vocabulary | None = None
    if name := config.checkpoint.finetune_from_model:
        stored, vocabulary = open_outline(name, config.data)
        config = _with_base_model(config, given, stored)
    else:
        refuse_new_subwords(config.data)
    data, model = config.data, config.model
    if not family_of(model).has_outline:
        raise UserError("a model from --model-factory is planned from a profile. Give DATA.")
    if length > (limit := min(model.max_source_positions, model.max_target_positions)):
        raise UserError(
            f"--sentence-length is {length}, but this model takes at most {limit} tokens."
        )
    vocabulary = vocabulary or dictionary_vocabulary(data.vocab_size, data.vocab_size)
    if data.trim_vocabulary:
        vocabulary = _assume_trimmed(vocabulary, config, given)
    task = _outline_task(config, vocabulary)
    per_pair = length * (2 if data.preference else 1)
    by_tokens = max(1, data.max_tokens // per_pair) if data.max_tokens else None
    count = min(filter(None, [data.batch_size, by_tokens]))
    # Equal sentences would be computed once for all, as the beginning of a prompt is.
    rows = [np.full(length, index % 2, dtype=np.int64) for index in range(count)]
    sample = [partial(task.make_chunks, rows, rows)]
    if data.preference:
        sample = [partial(task.family.make_compared_chunks, rows, rows, rows, Comparison())]
    return forecast(config, task.blocks(), _planning_places(config), sample, estimating=True)


@contextmanager
def _open_data(data: DataConfig, base: Tokenizer | None) -> Iterator[TrainingData]:
    """Open the training text, or with --teacher a stand-in for it that needs no translating."""
    open_data = open_trimmed_data if data.trim_vocabulary else open_training_data
    if not data.teacher:
        yield open_data(data, False, adapt_tokenizer(base, data))
        return
    corpora = find_sources(data, validates=False, model=base, earlier={})
    with stand_in_data(data, corpora) as (data, prepared):
        yield open_data(data, False, adapt_tokenizer(base, data) or prepared)


def _assume_trimmed(vocabulary: Vocabulary, config: Config, given: Collection[str]) -> Vocabulary:
    """Return the vocabulary with --vocab-size entries, since no text says how many it keeps."""
    if not config.model.origin.is_huggingface:
        raise not_trimmable_error()
    if "data.vocab_size" not in given:
        raise UserError(
            "what --trim-vocabulary keeps depends on the training text. Give DATA, or the number "
            "of entries to assume, as in --vocab-size 32000."
        )
    source, target = (
        replace(side, size=min(side.size, config.data.vocab_size))
        for side in (vocabulary.source, vocabulary.target)
    )
    return replace(vocabulary, source=source, target=target)


def _outline_task(config: Config, vocabulary: Vocabulary) -> Task:
    """Return a task without a tokenizer, whose vocabulary has all that --new-subwords may add."""
    count, sides = config.data.new_subwords, (vocabulary.source, vocabulary.target)
    source, target = (replace(side, size=side.size + count) for side in sides)
    # Blocks and chunks need no more.
    tokenizer: Any = SimpleNamespace(vocabulary=replace(vocabulary, source=source, target=target))
    task = Task(config, tokenizer)
    if not count:
        return task
    return replace(task, trained_rows=dict.fromkeys(frozen_tables(task.family), (*range(count),)))


def _with_base_model(config: Config, given: Collection[str], stored: Config) -> Config:
    """Return the config with the settings of --finetune-from-model, which no flag may change."""
    name = config.checkpoint.finetune_from_model
    config = inherit_from_base_model(config, given, stored)
    check_same_model(stored.model, config.model, name, "Leave those flags out.", tuning=False)
    return config


def _planning_places(config: Config) -> list[Place]:
    """Return the places that the flags name, whether or not this machine has their GPUs."""
    lenient = replace(config, pipeline=replace(config.pipeline, share_devices=True))
    places = place_stages(lenient).places
    check_quantized_training(config.model)
    check_balance(config, len(places))
    if config.pipeline.share_devices:
        return places
    return [replace(place, gpu=None) for place in places]  # As if every GPU were here.
