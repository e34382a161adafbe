"""Optimisers, each a file that follows `runtime/optimizer.py`."""

from pipetrain.optimizers.adafactor import Adafactor
from pipetrain.optimizers.adam import Adam
from pipetrain.optimizers.averaging import Averaging
from pipetrain.optimizers.muon import Muon
from pipetrain.runtime.optimizer import Optimizer
from pipetrain.schema import OptimizationConfig


def make_optimizer(config: OptimizationConfig, use_ema: bool = False) -> Optimizer:
    """Without `use_ema`, a moving average is fairseq's, whose decay never warms up."""
    chosen = _named(config)
    if not config.store_ema:
        return chosen
    return Averaging(
        chosen,
        config.ema_decay,
        config.ema_start_update,
        config.ema_update_freq,
        warms_up=use_ema and config.ema_warmup,
    )


def _named(config: OptimizationConfig) -> Optimizer:
    if config.optimizer == "adafactor":
        squares, scale = config.adafactor_eps
        return Adafactor(
            (squares, scale),
            config.clip_threshold,
            config.decay_rate,
            config.beta1,
            config.scale_parameter,
            config.weight_decay,
            config.relative_step,
            config.warmup_init,
        )
    first, second = config.adam_betas
    adam = Adam((first, second), config.adam_eps, config.weight_decay)
    return Muon(adam, config.muon_momentum) if config.optimizer == "muon" else adam
