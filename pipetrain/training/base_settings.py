"""Taking a stored model's architecture and settings into a run that starts from it."""

import copy
from collections.abc import Collection
from dataclasses import asdict, replace

from pipetrain.checkpoints.compatibility import check_same_model
from pipetrain.errors import UserError
from pipetrain.schema import (
    Config,
    Origin,
    Tag,
    complete_config,
    config_from_dict,
    keys_with,
    with_settings,
)
from pipetrain.schema.inheritance import Purpose, inherited_settings

_SAME_SHAPE_ADVICE = (
    "Fine-tuning keeps a model's shape, so leave those settings out of the flags and the config. "
    "For a model of another shape, train a new one with this one as its --teacher."
)


def inherit_from_base_model(config: Config, given: Collection[str], stored: Config) -> Config:
    """Return `config` with what it inherits from the model to fine-tune, for keys not `given`.

    If a given key contradicts that model, `check_same_model` says so later.
    """
    asked, base = config.model.origin, stored.model.origin
    # --arch gives all of an architecture, and so does a factory.
    inherits = config.checkpoint.finetune_from_model and "model.arch" not in given
    if asked.is_custom or not (inherits or base.is_huggingface):
        return copy.deepcopy(config)
    # The config came from --print-config, or from a run's folder.
    if _is_same_huggingface_model(asked, base, config.data.trim_vocabulary):
        given = set(given) - keys_with(Tag.FROM_WEIGHTS)
    if config.data.preference:  # Dropout is off by default, whatever the model's was.
        given = {*given, *keys_with(Tag.DROPOUT)}
    config = with_settings(config, inherited_settings(stored, given, Purpose.FINETUNE))
    try:
        completed = config_from_dict(asdict(config))
        complete_config(completed)
    except UserError:
        # Given sizes beside inherited ones may break a rule that neither model breaks by itself.
        name = config.checkpoint.finetune_from_model or "the checkpoint"
        check_same_model(stored.model, config.model, name, _SAME_SHAPE_ADVICE, tuning=False)
        raise
    return completed


def _is_same_huggingface_model(asked: Origin, base: Origin, is_trimmed: bool) -> bool:
    """Return whether both describe one Hugging Face model, apart from the tying of its weights.

    A trimmed vocabulary also gives other ids to the tokens that the model's settings name.
    """
    if not (asked.huggingface and base.huggingface):
        return False
    ours, theirs = asked.huggingface, base.huggingface
    if is_trimmed:
        ours = replace(ours, banned=theirs.banned, fixed_row=theirs.fixed_row)
    return replace(ours, tied_inputs=theirs.tied_inputs) == theirs
