"""A fairseq `.pt` file, plain or pipelined, in pipetrain's terms."""

import logging
import math
from pathlib import Path
from typing import Any

from pipetrain.checkpoints.format import Checkpoint
from pipetrain.checkpoints.progress import Progress
from pipetrain.errors import UserError
from pipetrain.interop.fairseq.adam import read_moments
from pipetrain.interop.fairseq.names import parameter_names
from pipetrain.interop.fairseq.settings import (
    PRETRAINING_TASKS,
    Settings,
    fit_positions,
    flat_settings,
    refuse_unsupported,
    to_config,
)
from pipetrain.interop.fairseq.weights import first_steps, rearrange, without_mask
from pipetrain.interop.unpickle import unpickle

log = logging.getLogger(__name__)


def read_fairseq(path: str | Path) -> Checkpoint:
    """Needs no fairseq, and runs nothing that the file names."""
    path = Path(path)
    state = unpickle(path)
    try:
        return _interpret(state, path)
    except UserError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"{path} is a torch file, but not a fairseq checkpoint ({error!r}). Expected the "
            "weights under 'model' and the settings under 'cfg' or 'args', as fairseq-train "
            "saves them."
        ) from None


def _interpret(state: dict[str, Any], path: Path) -> Checkpoint:
    settings = flat_settings(state)
    refuse_unsupported(state, settings, path)
    config = to_config(settings, state["model"])
    names = parameter_names(state["model"], config.model)
    parameters = {name: state["model"][key] for key, name in names.items()}
    fit_positions(config.model, parameters)
    trim = without_mask if settings.get("task") in PRETRAINING_TASKS else dict
    tensors = rearrange("model", trim(parameters), config.model, path)

    optimizer = state.get("last_optimizer_state") or {}
    adam = read_moments(optimizer, parameters) if settings.get("optimizer") == "adam" else None
    moments, steps = adam or ({}, {})
    for moment, values in moments.items():
        tensors |= rearrange(moment, trim(values), config.model, path)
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
        # By all workers. Old releases count a finished epoch's too.
        batches_done=int(iterator.get("iterations_in_epoch", 0)) * workers,
        best=_number(extra.get("best")),
        loss_scale=_number(optimizer.get("loss_scale")),
    )
    if settings.get("lr_scheduler") == "reduce_lr_on_plateau":
        _take_plateau(progress, settings, history[-1], optimizer)
    return Checkpoint(config, None, progress, tensors)


def _take_plateau(
    progress: Progress, settings: Settings, history: dict[str, Any], optimizer: dict[str, Any]
) -> None:
    """The lowered rate is known only to the optimiser."""
    best = _number(history.get("lr_scheduler_state", {}).get("best"))
    if best is not None and math.isfinite(best):  # It is infinite until the warm-up is over.
        progress.plateau_best = best
        if optimizer.get("param_groups") and (first := settings["lr"][0]):
            progress.plateau_factor = optimizer["param_groups"][0]["lr"] / first


def _number(value: Any) -> float | None:
    return None if value is None else float(value)
