"""Optimisers, each a file that follows `runtime/optimizer.py`."""

from pipetrain.optimizers.adafactor import Adafactor
from pipetrain.optimizers.adam import Adam
from pipetrain.runtime.optimizer import Optimizer
from pipetrain.schema import OptimizationConfig


def make_optimizer(config: OptimizationConfig) -> Optimizer:
    if config.optimizer == "adafactor":
        squares, scale = config.adafactor_eps
        return Adafactor(
            (squares, scale),
            config.clip_threshold,
            config.decay_rate,
            config.beta1,
            config.scale_parameter,
            config.weight_decay,
        )
    first, second = config.adam_betas
    return Adam((first, second), config.adam_eps, config.weight_decay)
