"""A fairseq `.pt` file, plain or pipelined, in pipetrain's terms."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from pipetrain.errors import UserError
from pipetrain.fairseq.adam import read_moments
from pipetrain.fairseq.names import parameter_names
from pipetrain.fairseq.settings import flat_settings, refuse_unsupported, to_config
from pipetrain.fairseq.unpickle import unpickle
from pipetrain.fairseq.weights import rearrange
from pipetrain.schema import Config

log = logging.getLogger(__name__)


@dataclass
class FairseqCheckpoint:
    config: Config  # The model, languages, label smoothing and --eval-bleu's settings.
    source_vocab: int
    target_vocab: int
    tensors: dict[str, Tensor]  # model/NAME and, with Adam's state, exp_avg/NAME, exp_avg_sq/NAME
    num_updates: int
    adam_steps: int  # 0 without Adam's state.
    epoch: int  # The epoch to continue in, from 1.
    batches_done: int  # In that epoch, by all workers. Old releases count a finished epoch's too.
    best: float | None
    loss_scale: float | None


def read_checkpoint(path: str | Path) -> FairseqCheckpoint:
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


def _interpret(state: dict[str, Any], path: Path) -> FairseqCheckpoint:
    settings = flat_settings(state)
    refuse_unsupported(settings, path)
    config = to_config(settings)
    names = parameter_names(state["model"], config.model)
    parameters = {name: state["model"][key] for key, name in names.items()}
    groups = {"model": rearrange(parameters, config.model, path)}

    optimizer = state.get("last_optimizer_state") or {}
    adam = read_moments(optimizer, parameters) if settings.get("optimizer") == "adam" else None
    moments, adam_steps = adam or ({}, 0)
    groups |= {name: rearrange(values, config.model, path) for name, values in moments.items()}
    if optimizer.get("state") and not adam:
        log.warning("%s: its optimiser state is not whole Adam state, and is left out", path)

    extra = state.get("extra_state") or {}
    iterator = extra.get("train_iterator") or {}
    history = state.get("optimizer_history") or [{}]
    workers = int(settings.get("distributed_world_size", 1))
    source = groups["model"]["source_embedding.weight"]
    return FairseqCheckpoint(
        config=config,
        source_vocab=len(source),
        target_vocab=len(groups["model"].get("target_embedding.weight", source)),
        tensors={f"{g}/{name}": t for g, group in groups.items() for name, t in group.items()},
        num_updates=int(history[-1].get("num_updates", 0)),
        adam_steps=adam_steps,
        epoch=max(int(iterator.get("epoch", 1)), 1),
        batches_done=int(iterator.get("iterations_in_epoch", 0)) * workers,
        best=_number(extra.get("best")),
        loss_scale=_number(optimizer.get("loss_scale")),
    )


def _number(value: Any) -> float | None:
    return None if value is None else float(value)
