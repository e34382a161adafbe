"""Optimisers, each a file that follows `runtime/optimizer.py`."""

from pipetrain.optimizers.adam import Adam
from pipetrain.runtime.optimizer import Optimizer
from pipetrain.schema import OptimizationConfig


def make_optimizer(config: OptimizationConfig) -> Optimizer:
    first, second = config.adam_betas
    return Adam((first, second), config.adam_eps, config.weight_decay)
