"""Finding a model's base and teachers, and recording them when a run starts."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pipetrain.checkpoints.format import Checkpoint, read_checkpoint
from pipetrain.errors import UserError
from pipetrain.interop.huggingface.card import as_indirect, read_lineage
from pipetrain.interop.huggingface.repository import HUB, is_huggingface, open_repository
from pipetrain.loading.models import ensemble_member_names, resolve_checkpoint
from pipetrain.schema import Config
from pipetrain.schema.lineage import Ancestor, Lineage


def find_lineage(name: str, checkpoint: Checkpoint) -> Lineage:
    """Return a model's lineage: its card's, or else what its run has recorded.

    `name` is what `resolve_checkpoint` gave.
    """
    if is_huggingface(name):
        return read_lineage(open_repository(name))
    config = checkpoint.config
    details = config.model.origin.huggingface
    if details and details.lineage:
        return Lineage.from_dict(details.lineage)
    # Without a record, only the hub's names in the run's settings are known.
    base, teacher = config.checkpoint.finetune_from_model, config.data.teacher
    bases = (_by_name(base or ""),) if base or details else ()
    return Lineage(bases, tuple(dict.fromkeys(map(_by_name, _members(teacher)))))


def with_lineage(config: Config, name: str, start: Checkpoint) -> Config:
    """Return the config of a run that starts from the model `name`, with its lineage recorded."""
    if not (details := config.model.origin.huggingface):
        return config
    lineage = find_lineage(name, start)
    is_new_run = bool(config.checkpoint.finetune_from_model)
    if is_new_run and not is_huggingface(name):
        lineage = as_indirect(lineage)
    if is_new_run or config.data.teacher != start.config.data.teacher:
        for teacher in _members(config.data.teacher):
            lineage |= Lineage(teachers=_describe_teacher(teacher))
    pretrained = replace(details, lineage=lineage.to_dict()).to_json()
    return replace(config, model=replace(config.model, pretrained=pretrained))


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
