"""Taking a stored model's architecture and settings into a run that starts from it."""

import copy
from collections.abc import Collection
from dataclasses import asdict, replace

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


def inherit_from_base_model(config: Config, given: Collection[str], stored: Config) -> Config:
    """Return `config` with what it inherits from the model to fine-tune, for keys not `given`.

    If a given key contradicts that model, `check_same_model` says so later.
    """
    asked, base = config.model.origin, stored.model.origin
    # --arch gives all of an architecture, and so does a factory.
    inherits = config.checkpoint.finetune_from_model and "model.arch" not in given
    if asked.is_custom or not (inherits or base.is_huggingface):
        return copy.deepcopy(config)
    if _is_same_huggingface_model(asked, base):  # The config came from --print-config.
        given = set(given) - keys_with(Tag.FROM_WEIGHTS)
    if config.data.preference:  # Dropout is off by default, whatever the model's was.
        given = {*given, *keys_with(Tag.DROPOUT)}
    config = with_settings(config, inherited_settings(stored, given, Purpose.FINETUNE))
    config = config_from_dict(asdict(config))
    complete_config(config)
    return config


def _is_same_huggingface_model(asked: Origin, base: Origin) -> bool:
    """Return whether both describe one Hugging Face model, apart from the tying of its weights."""
    if not (asked.huggingface and base.huggingface):
        return False
    return replace(asked.huggingface, tied_inputs=base.huggingface.tied_inputs) == base.huggingface
