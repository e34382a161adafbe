"""The optimisers, one in each file, all with the interface of `runtime/optimizer.py`."""

from pipetrain.optimizers.adafactor import Adafactor
from pipetrain.optimizers.adam import Adam
from pipetrain.optimizers.averaging import Averaging
from pipetrain.optimizers.fast_rows import WithFastRows
from pipetrain.optimizers.muon import Muon
from pipetrain.optimizers.tied_rows import WithTiedRows
from pipetrain.runtime.optimizer import Optimizer
from pipetrain.schema import OptimizationConfig


def make_optimizer(
    config: OptimizationConfig, use_ema: bool = False, has_row_rules: bool = False
) -> Optimizer:
    """Build the optimiser. Without `use_ema` an average never warms up, as in fairseq."""
    optimizer = _base_optimizer(config)
    # With these two options, Adafactor sets each weight's rate itself.
    sets_rates = config.optimizer == "adafactor" and (
        config.scale_parameter or config.relative_step
    )
    if has_row_rules:
        if not sets_rates:
            optimizer = WithFastRows(optimizer, config.weight_decay)
        optimizer = WithTiedRows(optimizer)
    if not config.store_ema:
        return optimizer
    return Averaging(
        optimizer,
        config.ema_decay,
        config.ema_start_update,
        config.ema_update_freq,
        warms_up=use_ema and config.ema_warmup,
    )


def _base_optimizer(config: OptimizationConfig) -> Optimizer:
    """Build the optimiser that --optimizer names, without a moving average."""
    if config.optimizer == "adafactor":
        square_eps, least_scale = config.adafactor_eps
        return Adafactor(
            (square_eps, least_scale),
            config.clip_threshold,
            config.decay_rate,
            config.beta1,
            config.scale_parameter,
            config.weight_decay,
            config.relative_step,
            config.warmup_init,
        )
    beta1, beta2 = config.adam_betas
    adam = Adam((beta1, beta2), config.adam_eps, config.weight_decay)
    return Muon(adam, config.muon_momentum) if config.optimizer == "muon" else adam
