"""Reading a fairseq `.pt` file, plain or pipelined, as a pipetrain checkpoint."""

import logging
import math
from pathlib import Path
from typing import Any

from pipetrain.checkpoints.format import Checkpoint
from pipetrain.checkpoints.progress import Progress
from pipetrain.errors import UserError
from pipetrain.interop.fairseq.adam import read_moments
from pipetrain.interop.fairseq.parameter_names import parameter_names
from pipetrain.interop.fairseq.settings import (
    PRETRAINING_TASKS,
    Settings,
    flat_settings,
    refuse_unsupported,
    set_position_limits,
    to_config,
)
from pipetrain.interop.fairseq.weights import convert_parameters, drop_mask_token, first_steps
from pipetrain.interop.unpickle import unpickle

log = logging.getLogger(__name__)


def read_fairseq(path: str | Path) -> Checkpoint:
    """Read a fairseq checkpoint, without fairseq and without running anything that it names."""
    path = Path(path)
    state = unpickle(path)
    try:
        return _to_checkpoint(state, path)
    except UserError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"{path} is a torch file, but not a fairseq checkpoint ({error!r}). Expected the "
            "weights under 'model' and the settings under 'cfg' or 'args', as fairseq-train "
            "saves them."
        ) from None


def _to_checkpoint(state: dict[str, Any], path: Path) -> Checkpoint:
    """Convert the unpickled file's settings, weights, Adam state and progress."""
    settings = flat_settings(state)
    refuse_unsupported(state, settings, path)
    config = to_config(settings, state["model"])
    names = parameter_names(state["model"], config.model)
    parameters = {name: state["model"][key] for key, name in names.items()}
    set_position_limits(config.model, parameters)
    trim = drop_mask_token if settings.get("task") in PRETRAINING_TASKS else dict
    tensors = convert_parameters("model", trim(parameters), config.model, path)

    optimizer = state.get("last_optimizer_state") or {}
    adam = read_moments(optimizer, parameters) if settings.get("optimizer") == "adam" else None
    moments, steps = adam or ({}, {})
    for moment, values in moments.items():
        tensors |= convert_parameters(moment, trim(values), config.model, path)
    tensors |= first_steps(steps, trim(parameters), config.model)
    if optimizer.get("state") and not adam:
        log.warning("%s: its optimiser state is not whole Adam state, and is left out", path)

    extra = state.get("extra_state") or {}
    iterator = extra.get("train_iterator") or {}
    history = state.get("optimizer_history") or [{}]
    workers = int(settings.get("distributed_world_size", 1))
    progress = Progress(
        num_updates=int(history[-1].get("num_updates", 0)),
        optimizer_steps=max(steps.values(), default=0),
        epoch=max(int(iterator.get("epoch", 1)), 1),
        # fairseq counts one worker's batches. Old releases count a finished epoch's too.
        batches_done=int(iterator.get("iterations_in_epoch", 0)) * workers,
        best=_optional_float(extra.get("best")),
        loss_scale=_optional_float(optimizer.get("loss_scale")),
    )
    if settings.get("lr_scheduler") == "reduce_lr_on_plateau":
        _copy_plateau_state(progress, settings, history[-1], optimizer)
    return Checkpoint(config, None, progress, tensors)


def _copy_plateau_state(
    progress: Progress, settings: Settings, history: dict[str, Any], optimizer: dict[str, Any]
) -> None:
    """Copy the state of reduce_lr_on_plateau. Only the optimiser knows the lowered rate."""
    best = _optional_float(history.get("lr_scheduler_state", {}).get("best"))
    if best is not None and math.isfinite(best):  # The best is infinite during the warm-up.
        progress.plateau_best = best
        if optimizer.get("param_groups") and (first_lr := settings["lr"][0]):
            progress.plateau_factor = optimizer["param_groups"][0]["lr"] / first_lr


def _optional_float(value: Any) -> float | None:
    return None if value is None else float(value)
