"""The keys that belong to an optimiser or a schedule other than the chosen one."""

from pipetrain.schema.sections import OptimizationConfig

_OPTIMIZERS = {
    "adam": {"adam_betas", "adam_eps"},
    "muon": {"adam_betas", "adam_eps", "muon_momentum"},
    "adafactor": {
        *("adafactor_eps", "clip_threshold", "decay_rate", "beta1"),
        *("scale_parameter", "relative_step", "warmup_init"),
    },
}
_SCHEDULES = {
    "fixed": set(),
    "inverse_sqrt": {"warmup_init_lr"},
    "cosine": {"warmup_init_lr", "min_lr", "lr_period_updates", "t_mult", "lr_shrink"},
    "polynomial_decay": {"total_num_update", "end_learning_rate", "power"},
    "reduce_lr_on_plateau": {"warmup_init_lr", "lr_shrink", "lr_threshold", "lr_patience"},
}


def unused_keys(config: OptimizationConfig) -> dict[str, set[str]]:
    """The fields that have no effect, under the flag that is the reason."""
    optimizers, schedules = set().union(*_OPTIMIZERS.values()), set().union(*_SCHEDULES.values())
    unused = {f"--optimizer {config.optimizer}": optimizers - _OPTIMIZERS[config.optimizer]}
    if config.steps_relatively:
        unused["--relative-step"] = schedules | {"lr", "warmup_updates"}
    else:
        own = _SCHEDULES[config.lr_scheduler]
        unused[f"--lr-scheduler {config.lr_scheduler}"] = schedules - own
    if not config.store_ema:
        unused["no --store-ema"] = {"ema_decay", "ema_start_update", "ema_update_freq"}
    return unused
