"""The settings stored in a fairseq checkpoint, as a Config."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from pipetrain.errors import UserError
from pipetrain.schema import SEARCH_KEYS, Config, GenerationConfig, ModelConfig

Settings = dict[str, Any]

_NOT_FAIRSEQS = {
    "arch",
    "factory",
    "pretrained",
    "freeze",
    "lora_rank",
    "lora_alpha",
    "lora_targets",
}

# Each of these, when set, makes fairseq's transformer compute something else.
_UNSUPPORTED = (
    "encoder_learned_pos",
    "decoder_learned_pos",
    "no_token_positional_embeddings",
    "layernorm_embedding",
    "no_scale_embedding",
    "adaptive_softmax_cutoff",
    "adaptive_input",
    "no_cross_attention",
    "cross_self_attention",
    "no_decoder_final_norm",
    "scale_attn",
    "scale_fc",
    "scale_heads",
    "scale_resids",
    "base_layers",
)


def flat_settings(state: dict[str, Any]) -> Settings:
    """One name for each flag, from the `args` of fairseq 0.10 or the later, grouped `cfg`."""
    if state.get("args") is not None:
        return _given(state["args"])
    groups = state["cfg"]
    settings = _given(groups["model"])
    settings.setdefault("arch", settings.get("_name"))
    # The model's group is a copy of the command line; these hold the values that the run used.
    for name in ("task", "criterion", "optimizer", "distributed_training"):
        group = _given(groups.get(name) or {})
        settings |= group
        if "_name" in group:
            settings[name] = group["_name"]
    return settings


def _given(group: argparse.Namespace | Settings) -> Settings:
    values = vars(group) if isinstance(group, argparse.Namespace) else group
    return {name: value for name, value in values.items() if value is not None}


def refuse_unsupported(settings: Settings, path: Path) -> None:
    found = [f"--{name.replace('_', '-')}" for name in _UNSUPPORTED if settings.get(name)]
    if settings.get("activation_fn", "relu") not in ("relu", "gelu"):
        found.append(f"--activation-fn {settings['activation_fn']}")
    if not settings["arch"].startswith("transformer"):
        found.append(f"--arch {settings['arch']}")
    if settings.get("task", "translation") != "translation":
        found.append(f"--task {settings['task']}")
    if found:
        raise UserError(
            f"{path} was trained with {', '.join(found)}, which pipetrain does not implement. "
            "It reads translation transformers with sinusoidal positions, scaled embeddings, "
            "relu or gelu, and a full softmax. Run this model with fairseq."
        )


def to_config(settings: Settings) -> Config:
    config = Config(model=_model(settings))
    config.data.source_lang = settings.get("source_lang")
    config.data.target_lang = settings.get("target_lang")
    config.optimization.label_smoothing = float(settings.get("label_smoothing", 0))
    if settings.get("eval_bleu"):
        config.generation = _generation(settings)
    return config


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
