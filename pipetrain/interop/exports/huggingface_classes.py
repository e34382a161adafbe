"""Choosing the class of `transformers` that computes one of our own transformers."""

from typing import Any

import torch
from torch.nn import functional as F

from pipetrain.data.tokenizers.dictionary import BOS, EOS, PAD
from pipetrain.interop.exports.model import SIDES, TABLES, ExportModel, unsupported_error
from pipetrain.interop.exports.subword_tokenizer import ConvertedTokenizer
from pipetrain.interop.huggingface.fields import ACTIVATIONS
from pipetrain.models.family import WeightNames
from pipetrain.runtime.tensors import TensorSource
from pipetrain.schema import Tag, fields_with

_ACTIVATIONS = {ours: theirs for theirs, ours in reversed(ACTIVATIONS.items())}
_ACTIVATIONS["gelu_fast"] = _ACTIVATIONS["gelu_accurate"]


def model_type(model: ExportModel) -> str:
    """Return the `model_type` that fits the model, or raise if none does.

    All but M2M-100 store their positions, so they take sinusoids and learned ones alike.
    """
    ours = model.config.model
    pre_norm = ours.encoder_normalize_before
    if model.grouped_heads:
        what = "none of its classes has grouped-query attention"
        raise unsupported_error("transformers", what, "Use --format ctranslate2.")
    for feature, is_used in {
        "an encoder and a decoder of different widths": (
            ours.encoder_embed_dim != ours.decoder_embed_dim
        ),
        "pre-norm on one side only": pre_norm != ours.decoder_normalize_before,
        "--no-decoder-final-norm": pre_norm and ours.no_decoder_final_norm,
    }.items():
        if is_used:
            advice = "Use --format ctranslate2 or fairseq."
            raise unsupported_error("transformers", f"none of its classes has {feature}", advice)
    if ours.layernorm_embedding:
        return "mbart" if pre_norm else "bart"
    if not pre_norm:
        return "fsmt"
    return "blenderbot" if ours.encoder_learned_pos or ours.decoder_learned_pos else "m2m_100"


def weight_names(model: ExportModel) -> WeightNames:
    """Map our weights to their names in the chosen class."""
    names = model.family.weight_names()
    names = {ours: tuple(f"model.{part}" for part in parts) for ours, parts in names.items()}
    if model_type(model) == "fsmt":
        return names
    return names | {"output.weight": ("lm_head.weight",), "output.bias": ("final_logits_bias",)}


def target_vocab_size(model: ExportModel, tokenizer: ConvertedTokenizer) -> int:
    """Return the size of the exported target vocabulary. Only FSMT's can be the smaller one."""
    is_fsmt = model_type(model) == "fsmt"
    return model.family.vocabulary.target.size if is_fsmt else len(tokenizer.target_rows)


def convert_model(
    model: ExportModel, tokenizer: ConvertedTokenizer
) -> tuple[dict[str, Any], TensorSource]:
    """Return the config for the chosen class, and the weights that it needs under our names."""
    kind, ours = model_type(model), model.config.model
    source_size, target_size = len(tokenizer.source_rows), target_vocab_size(model, tokenizer)
    longest = max(ours.max_source_positions, ours.max_target_positions)
    config = {
        "model_type": kind,
        "is_encoder_decoder": True,
        "d_model": ours.encoder_embed_dim,
        **{
            f"{side}_{key}": getattr(ours, f"{side}_{key.replace('ffn', 'ffn_embed')}")
            for side in SIDES
            for key in ("layers", "ffn_dim", "attention_heads")
        },
        "activation_function": _ACTIVATIONS[ours.activation_fn],
        "scale_embedding": not ours.no_scale_embedding,
        "max_position_embeddings": longest,
        "tie_word_embeddings": ours.share_all_embeddings and source_size == target_size,
        **{key: getattr(ours, key) for key in fields_with(Tag.DROPOUT)},
        **{"bos_token_id": BOS, "pad_token_id": PAD, "eos_token_id": EOS},
        "decoder_start_token_id": EOS,
    }
    if kind == "fsmt":
        langs = [model.tokenizer.source_lang, model.tokenizer.target_lang]
        config |= {"langs": langs, "src_vocab_size": source_size, "tgt_vocab_size": target_size}
    else:
        config["vocab_size"] = source_size

    weights, target_rows = model.weights, tokenizer.target_rows[:target_size]
    rows = tokenizer.source_rows, target_rows, target_rows
    for table, table_rows in zip(TABLES, rows, strict=True):
        weights |= _reorder_rows(model.weights, f"model/{table}", table_rows)
    if kind != "m2m_100":
        weights |= _position_tables(model, longest, offset=0 if kind == "blenderbot" else 2)
    if kind not in ("fsmt", "m2m_100"):
        weights |= TensorSource.of({"model/output.bias": torch.zeros(target_size)})
    return config, weights


def _reorder_rows(weights: TensorSource, key: str, rows: list[int]) -> TensorSource:
    """Return one table with the given rows of ours, in that order."""
    spec = weights.specs[key]
    if rows == list(range(spec.shape[0])):
        return weights.with_prefix(key)
    spec = spec._replace(shape=(len(rows), *spec.shape[1:]))
    return TensorSource.lazy({key: spec}, lambda _: weights.read(key)[rows])


def _position_tables(model: ExportModel, longest: int, offset: int) -> TensorSource:
    """Return both sides' position tables, of one length and with `offset` unused rows first."""
    tables = {}
    for side, name in SIDES.items():
        key = f"model/{name}_embedding.positions"
        if offset and key in model.weights.specs:
            table = model.weights.read(key)
        else:
            table = F.pad(model.positions(side), (0, 0, offset, 0))
        tables[key] = F.pad(table, (0, 0, 0, offset + longest - len(table)))
    return TensorSource.of(tables)
