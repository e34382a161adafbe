"""The settings that a resumed run takes from its checkpoint: all that the command leaves out."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from pipetrain.config.compose import ConfigRequest
from pipetrain.schema import KEYS, Config, Tag, keys_with
from pipetrain.schema.inheritance import Purpose, inherited_settings
from pipetrain.schema.rules import AUGMENTING_KEYS, TEACHER_KEYS


def resumed_settings(
    request: ConfigRequest, stored: Config, reached: Collection[str], is_same_folder: bool
) -> dict[str, Any]:
    """Return the stored settings to lay beneath `request`, without the placement.

    `reached` names the limits that the run has come to. A run from another folder keeps its logs.
    """
    asked = request.draft()
    given = {name: KEYS[name].get(asked) for name in request.given}
    dropped = {*keys_with(Tag.PLACEMENT), *_displaced_keys(stored, given)}
    dropped.update(_displaced_limits(stored, given, reached))
    for name in keys_with(Tag.TOKENIZER_FILE):
        if not Path(KEYS[name].get(stored) or "").is_file():
            dropped.add(name)
    if not is_same_folder:
        dropped |= keys_with(Tag.LOG_DESTINATION)
    # The given keys stay in: `request` outranks them, and compares its DATA and --arch with them.
    return inherited_settings(stored, dropped, Purpose.RESUME)


def update_freq_for_replicas(stored: Config, replicas: int) -> dict[str, Any]:
    """Return the --update-freq at which so many replicas take the batches that the run took."""
    batches = [count * stored.pipeline.data_parallel for count in stored.optimization.update_freq]
    if any(count % replicas for count in batches):
        return {}
    return {"optimization.update_freq": [count // replicas for count in batches]}


def _displaced_keys(stored: Config, given: dict[str, Any]) -> Iterator[str]:
    """Yield the keys whose stored values would contradict the given value of another key."""
    if given.get("common.fp16"):
        yield "common.bf16"
    if given.get("common.bf16"):
        yield "common.fp16"
    if given.get("common.fp16") or given.get("common.bf16") is False:
        yield "common.frozen_bf16"
    if given.get("model.quantize", "none") != "none":
        yield "common.frozen_bf16"
    if "model.freeze" in given and not (given["model.freeze"] or stored.model.lora_rank):
        yield from ("common.frozen_bf16", "model.quantize")
    if given.get("common.frozen_bf16"):
        yield "model.quantize"
    if any(map(given.get, keys_with(Tag.RESTORING))):
        yield "checkpoint.finetune_from_model"
    if given.get("validation.eval_bleu") is False:
        yield from ("checkpoint.best_checkpoint_metric", "validation.metrics")
    if given.get("optimization.store_ema") is False:
        yield "generation.use_ema"
    if "checkpoint.best_checkpoint_metric" in given:
        yield "checkpoint.maximize_best_checkpoint_metric"
    if given.get("checkpoint.keep_last_epochs", 0) > 0 and stored.checkpoint.no_epoch_checkpoints:
        yield from ("checkpoint.no_epoch_checkpoints", "checkpoint.save_interval")
    if given.get("data.preference", stored.data.preference) != stored.data.preference:
        yield from keys_with(Tag.DROPOUT)
        yield from AUGMENTING_KEYS
        for name in ("label_smoothing", "rdrop_alpha", "preference_beta"):
            yield f"optimization.{name}"
    if not given.get("data.teacher", True):
        yield from TEACHER_KEYS
    never_warmed_up = not stored.optimization.warmup_updates
    if given.get("optimization.lr_scheduler") == "inverse_sqrt" and never_warmed_up:
        yield "optimization.warmup_updates"


def _displaced_limits(stored: Config, given: Collection[str], reached: Collection[str]) -> set[str]:
    """Return the limits that a given length replaces: those reached, and the run's only length."""
    lengths = {"optimization.max_update", "optimization.max_epoch"}
    if lengths.isdisjoint(given):
        return set()
    had_both = stored.optimization.max_update and stored.optimization.max_epoch
    return set(reached) if had_both else {*reached, *lengths}
