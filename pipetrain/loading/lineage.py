"""Finding a model's base and teachers, and recording them when a run starts."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipetrain.checkpoints.format import Checkpoint, read_checkpoint
from pipetrain.errors import UserError
from pipetrain.interop.huggingface.card import as_indirect, read_lineage
from pipetrain.interop.huggingface.repository import HUB, is_huggingface, open_repository
from pipetrain.loading.models import ensemble_member_names, resolve_checkpoint
from pipetrain.schema.lineage import Ancestor, Lineage


def find_lineage(name: str, checkpoint: Checkpoint) -> Lineage:
    """Return a model's lineage: its card's, or else what its run has recorded.

    `name` is what `resolve_checkpoint` gave.
    """
    if is_huggingface(name):
        return read_lineage(open_repository(name))
    if checkpoint.progress.lineage:
        return Lineage.from_dict(checkpoint.progress.lineage)
    # Without a record, only the hub's names in the run's settings are known.
    config = checkpoint.config
    base, teacher = config.checkpoint.finetune_from_model, config.data.teacher
    bases = (_by_name(base or ""),) if base or config.model.origin.is_huggingface else ()
    return Lineage(bases, tuple(dict.fromkeys(map(_by_name, _members(teacher)))))


def starting_lineage(name: str, start: Checkpoint, is_new_run: bool) -> dict[str, Any]:
    """Return the record of a run that fine-tunes the model `name`, or else restores it."""
    lineage = find_lineage(name, start)
    if is_new_run and not is_huggingface(name):
        lineage = replace(lineage, bases=as_indirect(lineage).bases or (Ancestor(),))
    return lineage.to_dict()


def with_teachers(recorded: dict[str, Any], teacher: str) -> dict[str, Any]:
    """Return a run's record with the models of --teacher added."""
    lineage = Lineage.from_dict(recorded)
    for name in _members(teacher):
        lineage |= Lineage(teachers=_describe_teacher(name))
    return lineage.to_dict()


def _describe_teacher(name: str) -> tuple[Ancestor, ...]:
    """Return what is known of a teacher. Distilling reports one that cannot be read."""
    with suppress(UserError, OSError):
        path = resolve_checkpoint(name)
        if is_huggingface(path):
            return read_lineage(open_repository(path)).bases
        if path.endswith(".safetensors"):
            lineage = find_lineage(path, read_checkpoint(Path(path)))
            return as_indirect(lineage).bases or (Ancestor(),)
    return (_by_name(name),)


def _members(teacher: str | None) -> list[str]:
    """Split an ensemble into its models. One with a missing member stays whole."""
    if not teacher:
        return []
    try:
        return ensemble_member_names(teacher)
    except UserError:
        return [teacher]


def _by_name(name: str) -> Ancestor:
    """Return what a model's name alone says, which is nothing for a path."""
    if not name.startswith(HUB):
        return Ancestor()
    return Ancestor.from_dict({"name": name.removeprefix(HUB).partition("@")[0]})
