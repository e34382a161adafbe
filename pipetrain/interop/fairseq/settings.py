"""The settings stored in a fairseq checkpoint, as a Config."""

import argparse
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from pipetrain.checkpoints.fit import TUNING_KEYS
from pipetrain.errors import UserError
from pipetrain.interop.fairseq.nesting import flattened, not_understood
from pipetrain.schema import KEYS, SEARCH_KEYS, Config, GenerationConfig, ModelConfig

Settings = dict[str, Any]

_NOT_FAIRSEQS = {"arch", "factory", "pretrained", *TUNING_KEYS}
PRETRAINING_TASKS = ("denoising", "multilingual_denoising")
"""BART's and mBART's. Their dictionaries end with a <mask> that translation data lacks."""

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
    """One name for each flag, from the `args` of fairseq 0.10 or the later, grouped `cfg`."""
    if state.get("args") is not None:
        return _of_model(state["args"])
    groups = state["cfg"]
    settings = _of_model(groups["model"])
    # The model's group is a copy of the command line; these hold the values that the run used.
    for name in ("task", "criterion", "optimizer", "lr_scheduler", "distributed_training"):
        group = _given(groups.get(name) or {})
        settings |= group
        if "_name" in group:
            settings[name] = group["_name"]
    return settings


def _of_model(group: argparse.Namespace | Settings) -> Settings:
    values = flattened(_values(group))
    values["arch"] = values.get("arch") or values["_name"]
    # To fairseq, a stored None means the transformer's default, and not the architecture's.
    return _given(_bart_defaults(values["arch"]) | values)


def _values(group: argparse.Namespace | Settings) -> Settings:
    return vars(group) if isinstance(group, argparse.Namespace) else group


def _given(group: argparse.Namespace | Settings) -> Settings:
    return {name: value for name, value in _values(group).items() if value is not None}


def refuse_unsupported(state: dict[str, Any], settings: Settings, path: Path) -> None:
    found = [f"--{name.replace('_', '-')}" for name in _UNSUPPORTED if settings.get(name)]
    found = found or not_understood((state.get("cfg") or {}).get("model"))
    found += [
        f"{name}={settings[name]!r}"
        for name, default in vars(ModelConfig()).items()
        if name in settings.keys() - _NOT_FAIRSEQS and not _is_like(settings[name], default)
    ]
    if settings.get("activation_fn", "relu") not in KEYS["model.activation_fn"].choices:
        found.append(f"--activation-fn {settings['activation_fn']}")
    if not settings["arch"].startswith(("transformer", *_BARTS)):
        found.append(f"--arch {settings['arch']}")
    if settings.get("task", "translation") not in ("translation", *PRETRAINING_TASKS):
        found.append(f"--task {settings['task']}")
    if found:
        raise UserError(
            f"{path} was trained with {', '.join(found)}, which pipetrain does not implement. "
            "It reads transformers and BARTs with positions and a full softmax, from the tasks "
            f"translation, {' and '.join(PRETRAINING_TASKS)}. Run this model with fairseq."
        )


def _is_like(value: Any, default: Any) -> bool:
    """The text "false" would otherwise be taken as true, and 2.5 layers as 2."""
    if isinstance(default, str):
        return isinstance(value, str)
    return isinstance(value, int | float) and type(default)(value) == value


def to_config(settings: Settings, weights: Mapping[str, Tensor]) -> Config:
    config = Config(model=_model(settings))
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
        config.generation = _generation(settings)
    return config


def fit_positions(model: ModelConfig, parameters: Mapping[str, Tensor]) -> None:
    """A learned table says how many positions there are. Old releases name the limits otherwise."""
    for side, limit in (("encoder", "max_source_positions"), ("decoder", "max_target_positions")):
        table = parameters.get(f"{side}.embed_positions.weight")
        if table is not None:
            setattr(model, limit, len(table) - _ROWS_BEFORE_POSITIONS)


def _bart_defaults(arch: str) -> Settings:
    """The published files are older than some flags, and fairseq goes by their architecture."""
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


def _model(settings: Settings) -> ModelConfig:
    model = ModelConfig()
    # Every size is spelt out, so the architecture's name, which may be a user's own, is not kept.
    for name in {field.name for field in dataclasses.fields(model)} - _NOT_FAIRSEQS:
        _take(model, name, settings)
    model.activation_dropout = model.activation_dropout or float(settings.get("relu_dropout", 0))
    model.share_decoder_input_output_embed |= model.share_all_embeddings
    return model


def _generation(settings: Settings) -> GenerationConfig:
    generation = GenerationConfig(remove_bpe=settings.get("eval_bleu_remove_bpe"))
    search = json.loads(settings.get("eval_bleu_args") or "{}")
    for name in SEARCH_KEYS:
        _take(generation, name, search)
    if settings.get("eval_bleu_detok") == "moses":
        generation.detok = "moses"
    if settings.get("eval_tokenized_bleu"):
        generation.sacrebleu_tokenizer = "none"
    return generation


def _take(section: object, name: str, settings: Settings) -> None:
    default = getattr(section, name)
    setattr(section, name, type(default)(settings.get(name, default)))
