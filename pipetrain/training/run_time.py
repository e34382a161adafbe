"""Predicts when a run validates, saves and ends, and how long it takes. It follows `Trainer`."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from pipetrain.checkpoints.progress import Progress
from pipetrain.data.corpora.mixture import ShardMixture, TwoWayMixture
from pipetrain.data.training_data import ValidationSet
from pipetrain.loading.batches import Loader
from pipetrain.profiling.forecast import Forecast
from pipetrain.schema import Config

_MOST_PAUSES = 100_000  # A limit that lies further off is as good as none.
_PAUSES_WITHOUT_LIMIT = 2000


class Epoch(NamedTuple):
    """The size and the speed of one epoch."""

    batches: int
    batch_seconds: float
    closing_seconds: float
    """What an update takes besides its batches."""


class Pause(NamedTuple):
    """A point between two updates at which a run may validate, save or end."""

    update: int
    train_seconds: float
    """The time in updates since the command began."""
    validates: bool
    ends_epoch: bool = False
    saves_epoch: bool = False
    saves_update: bool = False
    limit: str = ""
    """The flag that ends the run here, with its value."""


@dataclass(frozen=True)
class RunTime:
    """What is left of a run. Without a `limit`, the totals are for some of its epochs."""

    first_update: int
    """The updates that are done already."""
    pauses: Sequence[Pause]
    limit: str
    early_stops: Sequence[str] = ()
    """The flags that may end the run before its limit."""
    seconds_to_validate: float = 0.0
    """The time of one validation."""

    @property
    def updates(self) -> int:
        return self.pauses[-1].update - self.first_update if self.pauses else 0

    @property
    def epochs(self) -> int:
        return sum(pause.ends_epoch for pause in self.pauses)

    @property
    def validations(self) -> int:
        return sum(pause.validates for pause in self.pauses)

    @property
    def train_seconds(self) -> float:
        return self.pauses[-1].train_seconds if self.pauses else 0.0

    @property
    def validation_seconds(self) -> float:
        return self.validations * self.seconds_to_validate

    @property
    def seconds(self) -> float:
        return self.train_seconds + self.validation_seconds


def predict_time(
    config: Config, progress: Progress, epoch_of: Callable[[int], Epoch], validation: float | None
) -> RunTime:
    """Follow a run from `progress` to its end. `validation` is the time of one, if it has any."""
    limits, patience = config.optimization, config.validation.patience
    early_stops = [f"--patience {patience}"] if patience > 0 and validation is not None else []
    if limits.stop_min_lr >= 0:
        early_stops.append(f"--stop-min-lr {limits.stop_min_lr:g}")
    limit = _reached_limit(config, progress.num_updates, progress.epoch - 1, progress.train_seconds)
    if 0 < patience <= progress.validations_since_best:
        limit = limit or f"--patience {patience}"
    if limit:
        return RunTime(progress.num_updates, [], limit)
    far_limit = _reached_limit(config, sys.maxsize, sys.maxsize, math.inf)
    pauses, most = [], _MOST_PAUSES if far_limit else _PAUSES_WITHOUT_LIMIT
    for pause in _pauses(config, progress, epoch_of, validation is not None):
        pauses.append(pause)
        if pause.limit or (pause.ends_epoch and len(pauses) >= most):
            break
    if far_limit and not pauses[-1].limit:
        early_stops.append(far_limit)
    return RunTime(progress.num_updates, pauses, pauses[-1].limit, early_stops, validation or 0.0)


def epoch_costs(forecast: Forecast, loader: Loader) -> Callable[[int], Epoch]:
    """Return a function that gives an epoch's size and speed, and batches only a few epochs."""
    objective, mixture = loader.task.objective, loader.mixture
    forward = mixture.forward if isinstance(mixture, TwoWayMixture) else mixture
    period = len(forward.repeats) if isinstance(forward, ShardMixture) else 1
    switch = forecast.config.data.both_directions_epochs
    count_batches = cache(loader.count_batches)
    batch_seconds = float(loader.tokens_per_batch) * _token_seconds(forecast)

    def epoch_of(epoch: int) -> Epoch:
        first = switch + 1 if switch and epoch > switch else 1
        batches = count_batches(first + (epoch - first) % period)
        share = 1 if objective.expands_in(epoch) else 1 / objective.views
        return Epoch(batches, share * batch_seconds, forecast.prediction.closing_seconds)

    return epoch_of


def validation_seconds(forecast: Forecast, valid: Sequence[ValidationSet], views: int) -> float:
    """Estimate the time of one validation. Training reads `views` copies of each pair."""
    config = forecast.config
    # A backward pass is two forward passes' work, or one where the weights are frozen.
    passes = 2 if config.model.lora_rank else 3
    if config.pipeline.checkpoint != "never":
        passes += 1
    tokens = sum(int(valid_set.split.target.sizes.sum()) for valid_set in valid)
    forward = tokens * _token_seconds(forecast) / passes / views
    # Decoding is about one forward pass for each hypothesis of the beam.
    return forward * (1 + config.generation.beam) if config.validation.eval_bleu else forward


def _token_seconds(forecast: Forecast) -> float:
    """Return the time of the forward and backward passes, for each target token."""
    return (forecast.prediction.seconds - forecast.prediction.closing_seconds) / forecast.tokens


def _pauses(
    config: Config, progress: Progress, epoch_of: Callable[[int], Epoch], has_valid: bool
) -> Iterator[Pause]:
    """Yield a pause at each epoch's end, each interval of updates and the limit, without end."""
    limits, validation, saving = config.optimization, config.validation, config.checkpoint
    intervals = saving.save_interval_updates, validation.validate_interval_updates
    epoch, update, seconds = progress.epoch, progress.num_updates, 0.0
    # If the batches have changed, a run keeps the share of the epoch that is done.
    done = progress.batches_done * epoch_of(epoch).batches // max(1, progress.batches_per_epoch)
    if has_valid and validation.validate_first and not update and progress.best is None:
        yield Pause(0, 0.0, validates=True)
    while True:
        batches, batch_seconds, closing_seconds = epoch_of(epoch)
        size = limits.update_freq[min(epoch, len(limits.update_freq)) - 1]
        size *= config.pipeline.data_parallel
        distances = [math.ceil((batches - done) / size)]
        distances += [interval - update % interval for interval in intervals if interval]
        if limits.max_update:
            distances.append(limits.max_update - update)
        if limits.stop_time_hours:
            left = 3600 * limits.stop_time_hours - progress.train_seconds - seconds
            distances.append(math.ceil(left / (size * batch_seconds + closing_seconds)))
        updates = min(distances)
        taken = min(updates * size, batches - done)
        update, done = update + updates, done + taken
        seconds += taken * batch_seconds + updates * closing_seconds

        ends_epoch = done >= batches
        saves_update, validates_update = (bool(n and update % n == 0) for n in intervals)
        epochs_done = epoch if ends_epoch else epoch - 1
        limit = _reached_limit(config, update, epochs_done, progress.train_seconds + seconds)
        by_interval = epoch % validation.validate_interval == 0 if ends_epoch else saves_update
        is_due = by_interval or validates_update or bool(limit)
        validates = has_valid and is_due and update >= validation.validate_after_updates
        saves_epoch = ends_epoch and epoch % saving.save_interval == 0
        yield Pause(update, seconds, validates, ends_epoch, saves_epoch, saves_update, limit)
        if ends_epoch:
            epoch, done = epoch + 1, 0


def _reached_limit(config: Config, updates: int, epochs: int, seconds: float) -> str:
    """Return the flag whose limit a run has reached after so much training, or an empty string."""
    limits = config.optimization
    if 0 < limits.max_update <= updates:
        return f"--max-update {limits.max_update}"
    if 0 < limits.max_epoch <= epochs:
        return f"--max-epoch {limits.max_epoch}"
    if 0 < 3600 * limits.stop_time_hours <= seconds:
        return f"--stop-time-hours {limits.stop_time_hours:g}"
    return ""
