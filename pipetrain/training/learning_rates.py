"""fairseq's learning-rate schedules."""

import math
from collections.abc import Callable
from dataclasses import replace

from pipetrain.checkpoints.progress import Progress
from pipetrain.optimizers.adafactor import relative_rate
from pipetrain.schema import Config, OptimizationConfig

_LEAST_REDUCTION = 1e-8


def plan_updates(config: Config, progress: Progress, count_batches: Callable[[int], int]) -> None:
    """Note in `progress` where --max-epoch ends the schedule, counted from the present batch.

    `count_batches` gives the number of batches in an epoch.
    """
    data, epochs = config.data, config.optimization.max_epoch
    sizes = [count * config.pipeline.data_parallel for count in config.optimization.update_freq]
    basis = repr((epochs, sizes, data.max_tokens, data.batch_size, progress.train_checksum))
    if switch := data.both_directions_epochs:
        basis += f", one way after {switch}"
    if data.augment_case or data.subword_dropout:  # They change the number of batches.
        basis += repr((data.augment_case, data.subword_dropout))
    if basis == progress.planned_for:  # The epochs of a mixture vary, and the end must not.
        return
    progress.planned_for, progress.planned_updates = basis, 0
    if epochs >= progress.epoch:
        last = switch if switch and progress.epoch <= switch < epochs else epochs
        left = _count_updates(range(progress.epoch, last + 1), progress.batches_per_epoch, sizes)
        if last < epochs:
            left += _count_updates(range(last + 1, epochs + 1), count_batches(last + 1), sizes)
        left -= progress.batches_done // sizes[min(progress.epoch, len(sizes)) - 1]
        progress.planned_updates = progress.num_updates - progress.schedule_start + left
    elif epochs:
        progress.planned_updates = progress.num_updates - progress.schedule_start


def expected_last_update(config: Config, progress: Progress) -> int | None:
    """Return the update at which the first of the run's limits is due, if it has any."""
    limits, ends = config.optimization, []
    if limits.max_update:
        ends.append(limits.max_update)
    if limits.max_epoch:
        ends.append(progress.schedule_start + progress.planned_updates)
    if limits.stop_time_hours and progress.train_seconds:
        share = progress.train_seconds / (3600 * limits.stop_time_hours)
        ends.append(math.ceil(progress.num_updates / share))
    return min(ends, default=None)


def _count_updates(epochs: range, batches: int, sizes: list[int]) -> int:
    """Count the updates in epochs of so many batches. `sizes` are the batches in an update."""
    sizes = sizes[epochs.start - 1 :] or sizes[-1:]  # The last holds for all later epochs.
    per_epoch = [math.ceil(batches / size) for size in sizes]
    return sum(per_epoch[: len(epochs)]) + max(0, len(epochs) - len(sizes)) * per_epoch[-1]


def next_rate(config: OptimizationConfig, progress: Progress) -> float:
    """Return the learning rate of the run's next update."""
    if config.uses_relative_step:
        return relative_rate(progress.optimizer_steps + 1, config.warmup_init)
    if not config.max_update and progress.planned_updates:
        config = replace(config, max_update=progress.planned_updates)
    rate = learning_rate(config, progress.num_updates - progress.schedule_start)
    return rate * progress.plateau_factor if config.lr_scheduler == "reduce_lr_on_plateau" else rate


def step_plateau_schedule(
    config: OptimizationConfig, progress: Progress, score: float, sign: int
) -> None:
    """Step reduce_lr_on_plateau with an epoch's score. `sign` is 1 if higher is better, else -1."""
    warming_up = progress.num_updates - progress.schedule_start <= (config.warmup_updates or 0)
    if config.lr_scheduler != "reduce_lr_on_plateau" or warming_up:
        return
    best = progress.plateau_best
    if math.isfinite(score) and (
        best is None or sign * score > sign * best * (1 + sign * config.lr_threshold)
    ):
        progress.plateau_best, progress.plateau_epochs = score, 0
        return
    progress.plateau_epochs += 1
    if progress.plateau_epochs > config.lr_patience:
        progress.plateau_epochs = 0
        if next_rate(config, progress) * (1 - config.lr_shrink) > _LEAST_REDUCTION:
            progress.plateau_factor *= config.lr_shrink


def learning_rate(config: OptimizationConfig, done: int) -> float:
    """Return the rate of the update that follows `done` updates, before any plateau."""
    warmup = config.warmup_updates or 0
    if config.lr_scheduler == "fixed":
        return config.lr * min(1.0, (done + 1) / max(warmup, 1))
    if config.lr_scheduler == "polynomial_decay":
        return _polynomial_rate(config, done, warmup)
    cosine = config.lr_scheduler == "cosine"
    if done < warmup:
        first = config.warmup_init_lr
        if first < 0:
            first = config.min_lr if cosine else 0.0
        return first + (config.lr - first) * done / warmup
    if config.lr_scheduler == "reduce_lr_on_plateau":
        return config.lr
    return _cosine_rate(config, done - warmup) if cosine else config.lr * math.sqrt(warmup / done)


def _polynomial_rate(config: OptimizationConfig, done: int, warmup: int) -> float:
    """Return the rate of polynomial_decay after `done` updates."""
    if warmup and done <= warmup:
        return done / warmup * config.lr
    end, last = config.total_num_update or config.max_update, config.end_learning_rate
    if done >= end:
        return last
    return last + (config.lr - last) * (1 - (done - warmup) / (end - warmup)) ** config.power


def _cosine_rate(config: OptimizationConfig, position: float) -> float:
    """Return the rate `position` updates after the warm-up, with warm restarts."""
    period = config.lr_period_updates
    if period <= 0:
        period = max(1, config.max_update - (config.warmup_updates or 0))
    restarts = 0.0
    if config.t_mult == 1:
        restarts, position = divmod(position, period)
    while position >= period:
        restarts, position, period = restarts + 1, position - period, period * config.t_mult
    height = (1 + math.cos(math.pi * position / period)) / 2
    return config.lr_shrink**restarts * (config.min_lr + (config.lr - config.min_lr) * height)
