"""Setting a run up as far as its forecast, with nothing trained and no folder written."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil

from pipetrain.backends.selection import place_stages
from pipetrain.checkpoints.compatibility import check_same_model
from pipetrain.checkpoints.folder import latest_checkpoint
from pipetrain.checkpoints.progress import Progress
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
from pipetrain.runtime.memory import return_freed_memory
from pipetrain.schema import Config, DataConfig
from pipetrain.schema.rules import check_quantized_training
from pipetrain.system.quiet import without_logging
from pipetrain.training.base_settings import inherit_from_base_model
from pipetrain.training.checkpoint_size import predict_checkpoint_size
from pipetrain.training.initial_weights import trained_rows
from pipetrain.training.resume import StartingPoint, find_starting_point
from pipetrain.training.run_disk import RunDisk, predict_disk
from pipetrain.training.run_time import (
    Epoch,
    RunTime,
    epoch_costs,
    predict_time,
    validation_seconds,
)
from pipetrain.training.trimmed_model import KeptRows

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RunForecast(Forecast):
    """The forecast of one update, with the time and the disk of the whole run."""

    time: RunTime
    """Without DATA, an epoch's length is unknown, and this is of a made-up run without a limit."""
    disk: RunDisk
    process_bytes: int
    """The memory that Python, torch and any data take in a process that holds no model."""


def forecast_from_profile(
    config: Config, given: Collection[str], as_fairseq: bool = False
) -> RunForecast:
    """Forecast a run from a profile of its model on real batches."""
    start, name = _run_to_resume(config, given, as_fairseq), config.checkpoint.finetune_from_model
    stored = None
    if start:
        config, stored, name = start.config, start.checkpoint, start.path
    elif name:
        stored = open_base_model(name, config.data, with_weights=False)
        config = _with_base_model(config, given, stored.config)
    else:
        refuse_new_subwords(config.data)
    places = _planning_places(config)
    with _open_data(config, stored.tokenizer if stored else None, not start) as training_data:
        config = with_possible_augmenting(config, given, training_data.tokenizer)
        if untrimmed := training_data.untrimmed:
            config = KeptRows(untrimmed, training_data.tokenizer).renumber_config(config)
        task = Task(config, training_data.tokenizer, untrimmed=untrimmed)
        if stored:
            task = replace(task, trained_rows=trained_rows(stored, task, is_new_run=not start))
        loader = training_loader(training_data, task)
        sample = loader.sample()
        chosen = forecast(config, task.blocks(), places, sample)
        chosen = replace(chosen, rivals=find_faster_alternatives(chosen, sample))

        valid, progress = training_data.valid, start.checkpoint.progress if start else Progress()
        validation = validation_seconds(chosen, valid, task.objective.views) if valid else None
        time = predict_time(config, progress, epoch_costs(chosen, loader), validation)
        other_bytes = sum(map(len, task.tokenizer.to_files().values()))
        if loader.reference is not None:
            other_bytes += loader.reference.nbytes
        process_bytes = _process_bytes()
        size = predict_checkpoint_size(task, places[0], name, other_bytes)
    disk = predict_disk(config, time, size, resumes=bool(start and start.existing))
    return RunForecast(**vars(chosen), time=time, disk=disk, process_bytes=process_bytes)


def forecast_from_shapes(config: Config, given: Collection[str], length: int) -> RunForecast:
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
    places = _planning_places(config)
    chosen = forecast(config, task.blocks(), places, sample, estimating=True)

    limits = replace(config.optimization, max_update=0, max_epoch=0, stop_time_hours=0.0)
    endless = replace(config, optimization=limits)
    validation = None if config.validation.disable_validation else 0.0
    time = predict_time(endless, Progress(), lambda _: Epoch(1000, 0.0, 0.0), validation)
    size = predict_checkpoint_size(task, places[0], name)
    disk = predict_disk(endless, time, size, resumes=False)
    return RunForecast(**vars(chosen), time=time, disk=disk, process_bytes=_process_bytes())


def _process_bytes() -> int:
    """Return the memory that this process holds, now that the profile's tensors are gone."""

    return_freed_memory("cpu")
    return psutil.Process().memory_info().rss


def _run_to_resume(
    config: Config, given: Collection[str], as_fairseq: bool
) -> StartingPoint | None:
    """Return the checkpoint that `train` would go on from, if the command names its place."""
    flags = config.checkpoint
    has_run = "checkpoint.save_dir" in given and latest_checkpoint(Path(flags.save_dir))
    if not (has_run or flags.restore_file):
        return None
    try:
        with without_logging():
            return find_starting_point(config, given, as_fairseq)
    except UserError as error:
        log.warning(f"this plan is for a new run, since train would refuse to resume: {error}")
        return None


@contextmanager
def _open_data(config: Config, base: Tokenizer | None, is_new_run: bool) -> Iterator[TrainingData]:
    """Open the training text, or with --teacher a stand-in for it that needs no translating."""
    data, validates = config.data, not config.validation.disable_validation

    def open_data(data: DataConfig, prepared: Tokenizer | None) -> TrainingData:
        tokenizer = adapt_tokenizer(base, data) if is_new_run else base
        opener = open_trimmed_data if data.trim_vocabulary and is_new_run else open_training_data
        try:
            return opener(data, validates, tokenizer or prepared)
        except UserError as error:
            if not validates:
                raise
            opened = opener(data, False, tokenizer or prepared)
            log.warning(f"this plan is without validation, which train would refuse: {error}")
            return opened

    if not data.teacher:
        yield open_data(data, None)
        return
    corpora = find_sources(data, validates=validates, model=base, earlier={})
    with stand_in_data(data, corpora) as stand_in:
        yield open_data(*stand_in)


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
