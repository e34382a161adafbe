"""A fairseq `.pt` file, plain or pipelined, in pipetrain's terms."""

import logging
from pathlib import Path
from typing import Any

from pipetrain.checkpoints.format import Checkpoint
from pipetrain.checkpoints.progress import Progress
from pipetrain.errors import UserError
from pipetrain.interop.fairseq.adam import read_moments
from pipetrain.interop.fairseq.names import parameter_names
from pipetrain.interop.fairseq.settings import flat_settings, refuse_unsupported, to_config
from pipetrain.interop.fairseq.weights import rearrange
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
    refuse_unsupported(settings, path)
    config = to_config(settings)
    names = parameter_names(state["model"], config.model)
    parameters = {name: state["model"][key] for key, name in names.items()}
    tensors = rearrange("model", parameters, config.model, path)

    optimizer = state.get("last_optimizer_state") or {}
    adam = read_moments(optimizer, parameters) if settings.get("optimizer") == "adam" else None
    moments, optimizer_steps = adam or ({}, 0)
    for moment, values in moments.items():
        tensors |= rearrange(moment, values, config.model, path)
    if optimizer.get("state") and not adam:
        log.warning("%s: its optimiser state is not whole Adam state, and is left out", path)

    extra = state.get("extra_state") or {}
    iterator = extra.get("train_iterator") or {}
    history = state.get("optimizer_history") or [{}]
    workers = int(settings.get("distributed_world_size", 1))
    progress = Progress(
        num_updates=int(history[-1].get("num_updates", 0)),
        optimizer_steps=optimizer_steps,
        epoch=max(int(iterator.get("epoch", 1)), 1),
        # By all workers. Old releases count a finished epoch's too.
        batches_done=int(iterator.get("iterations_in_epoch", 0)) * workers,
        best=_number(extra.get("best")),
        loss_scale=_number(optimizer.get("loss_scale")),
    )
    return Checkpoint(config, None, progress, tensors)


def _number(value: Any) -> float | None:
    return None if value is None else float(value)
