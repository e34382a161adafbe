"""Converting the settings in a fairseq checkpoint to a Config."""

import argparse
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from pipetrain.errors import UserError
from pipetrain.interop.fairseq.hydra_settings import flatten_model_settings, unknown_settings
from pipetrain.schema import KEYS, Config, GenerationConfig, ModelConfig, Tag, fields_with

Settings = dict[str, Any]

_PIPETRAIN_ONLY = {"arch", "factory", "pretrained", *fields_with(Tag.TUNING)}
PRETRAINING_TASKS = ("denoising", "multilingual_denoising")
"""The tasks of BART and mBART, whose dictionaries end with a <mask> that translation lacks."""

_BARTS = ("bart_", "mbart_")
_ROWS_BEFORE_POSITIONS = 2

# Each of these, when set, makes fairseq's transformer compute something else.
_UNSUPPORTED = (
    "no_token_positional_embeddings",
    "adaptive_softmax_cutoff",
    "adaptive_input",
    "no_cross_attention",
    "cross_self_attention",
    "scale_attn",
    "scale_fc",
    "scale_heads",
    "scale_resids",
    "base_layers",
)


def flat_settings(state: dict[str, Any]) -> Settings:
    """Return the stored flags as one dict, from fairseq 0.10's `args` or the later `cfg`."""
    if state.get("args") is not None:
        return _model_settings(state["args"])
    groups = state["cfg"]
    settings = _model_settings(groups["model"])
    # The model's group is a copy of the command line; these hold the values that the run used.
    for name in ("task", "criterion", "optimizer", "lr_scheduler", "distributed_training"):
        group = _without_none(groups.get(name) or {})
        settings |= group
        if "_name" in group:
            settings[name] = group["_name"]
    return settings


def _model_settings(group: argparse.Namespace | Settings) -> Settings:
    """Return the model's settings under flat names, with its architecture's defaults."""
    values = flatten_model_settings(_as_dict(group))
    values["arch"] = values.get("arch") or values["_name"]
    # To fairseq, a stored None means the transformer's default, and not the architecture's.
    return _without_none(_bart_defaults(values["arch"]) | values)


def _as_dict(group: argparse.Namespace | Settings) -> Settings:
    return vars(group) if isinstance(group, argparse.Namespace) else group


def _without_none(group: argparse.Namespace | Settings) -> Settings:
    """Return the group's settings that are not None."""
    return {name: value for name, value in _as_dict(group).items() if value is not None}


def refuse_unsupported(state: dict[str, Any], settings: Settings, path: Path) -> None:
    """Raise if the model was trained with a setting that pipetrain does not implement."""
    unsupported = [f"--{name.replace('_', '-')}" for name in _UNSUPPORTED if settings.get(name)]
    unsupported = unsupported or unknown_settings((state.get("cfg") or {}).get("model"))
    unsupported += [
        f"{name}={settings[name]!r}"
        for name, default in vars(ModelConfig()).items()
        if name in settings.keys() - _PIPETRAIN_ONLY and not _has_type_of(settings[name], default)
    ]
    if settings.get("activation_fn", "relu") not in KEYS["model.activation_fn"].choices:
        unsupported.append(f"--activation-fn {settings['activation_fn']}")
    if not settings["arch"].startswith(("transformer", *_BARTS)):
        unsupported.append(f"--arch {settings['arch']}")
    if settings.get("task", "translation") not in ("translation", *PRETRAINING_TASKS):
        unsupported.append(f"--task {settings['task']}")
    if unsupported:
        raise UserError(
            f"{path} was trained with {', '.join(unsupported)}, which pipetrain does not "
            "implement. It reads transformers and BARTs with positions and a full softmax, from "
            f"the tasks translation, {' and '.join(PRETRAINING_TASKS)}. "
            "Run this model with fairseq."
        )


def _has_type_of(value: Any, default: Any) -> bool:
    """Return whether the value fits the default's type: "false" is no bool, and 2.5 no int."""
    if isinstance(default, str):
        return isinstance(value, str)
    return isinstance(value, int | float) and type(default)(value) == value


def to_config(settings: Settings, weights: Mapping[str, Tensor]) -> Config:
    """Return a fairseq model's Config. The weights show whether its decoder has a last norm."""
    config = Config(model=_model_config(settings))
    # Up to its version 2, a pre-norm decoder had no last norm. A pipelined one has no version.
    version = weights.get("decoder.version", [1])[0]
    if "decoder.embed_tokens.weight" in weights and version <= 2:
        lacks_norm = "decoder.layer_norm.weight" not in weights
        config.model.no_decoder_final_norm = config.model.decoder_normalize_before and lacks_norm
    config.data.source_lang = settings.get("source_lang")
    config.data.target_lang = settings.get("target_lang")
    config.data.truncate_source = bool(settings.get("truncate_source"))
    config.optimization.label_smoothing = float(settings.get("label_smoothing", 0))
    if settings.get("eval_bleu"):
        config.generation = _generation_config(settings)
    return config


def set_position_limits(model: ModelConfig, parameters: Mapping[str, Tensor]) -> None:
    """Set the length limits from the learned position tables, as old releases store no limit."""
    for side, limit in (("encoder", "max_source_positions"), ("decoder", "max_target_positions")):
        table = parameters.get(f"{side}.embed_positions.weight")
        if table is not None:
            setattr(model, limit, len(table) - _ROWS_BEFORE_POSITIONS)


def _bart_defaults(arch: str) -> Settings:
    """Return what fairseq assumes for a BART, whose published files predate some flags."""
    if not arch.startswith(_BARTS):
        return {}
    return {
        "encoder_learned_pos": True,
        "decoder_learned_pos": True,
        "share_all_embeddings": True,
        "activation_fn": "gelu",
        "layernorm_embedding": arch != "mbart_base_wmt20",
        "no_scale_embedding": arch.startswith("bart_"),
    }


def _model_config(settings: Settings) -> ModelConfig:
    model = ModelConfig()
    # Every size is spelt out, so the architecture's name, which may be a user's own, is not kept.
    for name in {field.name for field in dataclasses.fields(model)} - _PIPETRAIN_ONLY:
        _copy_setting(model, name, settings)
    model.activation_dropout = model.activation_dropout or float(settings.get("relu_dropout", 0))
    model.share_decoder_input_output_embed |= model.share_all_embeddings
    return model


def _generation_config(settings: Settings) -> GenerationConfig:
    """Return the search that the run used for --eval-bleu."""
    generation = GenerationConfig(remove_bpe=settings.get("eval_bleu_remove_bpe"))
    search = json.loads(settings.get("eval_bleu_args") or "{}")
    for name in fields_with(Tag.SEARCH):
        _copy_setting(generation, name, search)
    if settings.get("eval_bleu_detok") == "moses":
        generation.detok = "moses"
    if settings.get("eval_tokenized_bleu"):
        generation.sacrebleu_tokenizer = "none"
    return generation


def _copy_setting(section: object, name: str, settings: Settings) -> None:
    """Copy one setting into a config section, converted to the type that the field has."""
    default = getattr(section, name)
    setattr(section, name, type(default)(settings.get(name, default)))
