"""The settings that a resumed run takes from its checkpoint: all that the command leaves out."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from pipetrain.config.compose import Request
from pipetrain.schema import Config, as_flat
from pipetrain.schema.paths import is_hidden

PLACEMENT_KEYS = (
    *("pipeline.balance", "pipeline.devices", "pipeline.backend"),
    *("pipeline.share_devices", "pipeline.memory_cap", "pipeline.data_parallel"),
)
"""They say together where a run trains, so they are taken together or not at all."""

_RESTORING = (
    *("checkpoint.restore_file", "checkpoint.reset_optimizer", "checkpoint.reset_lr_scheduler"),
    *("checkpoint.reset_dataloader", "checkpoint.reset_meters"),
)
# These belong to one command or one machine. A checkpoint never names code to import.
_NEVER = ("checkpoint.save_dir", "common.cpu", "common.profile", "model.factory", *_RESTORING)
_DESTINATIONS = ("common.log_file", "common.tensorboard_logdir", "common.wandb_project")
_TOKENIZER_FILES = ("data.bpe_codes", "data.sentencepiece_model")

# Typing the first key makes the stored value of the others meaningless.
_DISPLACES = {
    "common.fp16": ("common.bf16", "common.frozen_bf16"),
    "common.bf16": ("common.fp16",),
    **dict.fromkeys(_RESTORING, ("checkpoint.finetune_from_model",)),
}


def stored_settings(
    request: Request, stored: Config, reached: Collection[str], is_own: bool
) -> dict[str, Any]:
    """Return the settings to lay beneath `request`, without the placement.

    `reached` names the limits that the run has come to. Without `is_own`, the checkpoint is that
    of another folder's run, whose logs are not this run's.
    """
    settings, asked = as_flat(stored), request.draft()
    typed = {key: value for key, value in as_flat(asked).items() if key in request.given}
    dropped = [*_NEVER, *PLACEMENT_KEYS, *_replaced_limits(settings, typed, reached)]
    dropped += [other for key, others in _DISPLACES.items() if typed.get(key) for other in others]
    dropped += [key for key, value in settings.items() if is_hidden(value)]
    # The checkpoint holds what was read from these files.
    dropped += [key for key in _TOKENIZER_FILES if not Path(settings[key] or "").is_file()]
    if not is_own:
        dropped += _DESTINATIONS
    if typed.get("common.bf16") is False:
        dropped.append("common.frozen_bf16")
    if typed.get("validation.eval_bleu") is False:
        dropped.append("checkpoint.best_checkpoint_metric")
    if typed.get("optimization.store_ema") is False:
        dropped.append("generation.use_ema")
    if "checkpoint.best_checkpoint_metric" in typed:
        dropped.append("checkpoint.maximize_best_checkpoint_metric")
    if typed.get("checkpoint.keep_last_epochs", 0) > 0 and stored.checkpoint.no_epoch_checkpoints:
        dropped += ["checkpoint.no_epoch_checkpoints", "checkpoint.save_interval"]
    never_warmed_up = not stored.optimization.warmup_updates
    if typed.get("optimization.lr_scheduler") == "inverse_sqrt" and never_warmed_up:
        dropped.append("optimization.warmup_updates")
    return {key: value for key, value in settings.items() if key not in dropped}


def same_batch(stored: Config, replicas: int) -> dict[str, Any]:
    """Return the --update-freq at which so many replicas take the batches that the run took."""
    batches = [count * stored.pipeline.data_parallel for count in stored.optimization.update_freq]
    if any(count % replicas for count in batches):
        return {}
    return {"optimization.update_freq": [count // replicas for count in batches]}


def _replaced_limits(
    stored: dict[str, Any], typed: dict[str, Any], reached: Collection[str]
) -> list[str]:
    """A new limit takes the place of those that were reached, and of the run's only length."""
    lengths = ["optimization.max_update", "optimization.max_epoch"]
    replaced: list[str] = []
    if typed.keys() & lengths:
        replaced += reached
        if not all(stored[key] for key in lengths):
            replaced += lengths
    return replaced
