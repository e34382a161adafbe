"""fairseq's learning-rate schedules."""

import math

from pipetrain.schema import OptimizationConfig


def learning_rate(config: OptimizationConfig, done: int) -> float:
    """The rate of the update that follows `done` updates."""
    warmup = config.warmup_updates or 0
    if config.lr_scheduler == "fixed":
        return config.lr * min(1.0, (done + 1) / max(warmup, 1))
    if config.lr_scheduler == "polynomial_decay":
        return _polynomial(config, done, warmup)
    cosine = config.lr_scheduler == "cosine"
    if done < warmup:
        first = config.warmup_init_lr
        if first < 0:
            first = config.min_lr if cosine else 0.0
        return first + (config.lr - first) * done / warmup
    return _cosine(config, done - warmup) if cosine else config.lr * math.sqrt(warmup / done)


def _polynomial(config: OptimizationConfig, done: int, warmup: int) -> float:
    if warmup and done <= warmup:
        return done / warmup * config.lr
    end, last = config.total_num_update or config.max_update, config.end_learning_rate
    if done >= end:
        return last
    return last + (config.lr - last) * (1 - (done - warmup) / (end - warmup)) ** config.power


def _cosine(config: OptimizationConfig, position: float) -> float:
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
