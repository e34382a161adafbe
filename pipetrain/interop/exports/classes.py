"""Which class of `transformers` computes one of our own transformers, and with what weights."""

from typing import Any

import torch
from torch.nn import functional as F

from pipetrain.checkpoints.fit import DROPOUTS
from pipetrain.data.tokenizers.dictionary import BOS, EOS, PAD
from pipetrain.interop.exports.model import SIDES, TABLES, Model, cannot
from pipetrain.interop.exports.subword_tokenizer import Converted
from pipetrain.interop.huggingface.settings import ACTIVATIONS
from pipetrain.models.family import WeightNames
from pipetrain.runtime.tensors import TensorSource

_ACTIVATIONS = {ours: theirs for theirs, ours in reversed(ACTIVATIONS.items())}
_ACTIVATIONS["gelu_fast"] = _ACTIVATIONS["gelu_accurate"]


def model_type(model: Model) -> str:
    """All but M2M-100 store their positions, so they take sinusoids and learned ones alike."""
    ours = model.config.model
    pre_norm = ours.encoder_normalize_before
    for lacking, found in {
        "an encoder and a decoder of different widths": (
            ours.encoder_embed_dim != ours.decoder_embed_dim
        ),
        "pre-norm on one side only": pre_norm != ours.decoder_normalize_before,
        "--no-decoder-final-norm": pre_norm and ours.no_decoder_final_norm,
    }.items():
        if found:
            advice = "Use --format ctranslate2 or fairseq."
            raise cannot("transformers", f"none of its classes has {lacking}", advice)
    if ours.layernorm_embedding:
        return "mbart" if pre_norm else "bart"
    if not pre_norm:
        return "fsmt"
    return "blenderbot" if ours.encoder_learned_pos or ours.decoder_learned_pos else "m2m_100"


def weight_names(model: Model) -> WeightNames:
    names = model.family.weight_names()
    names = {ours: tuple(f"model.{part}" for part in parts) for ours, parts in names.items()}
    if model_type(model) == "fsmt":
        return names
    return names | {"output.weight": ("lm_head.weight",), "output.bias": ("final_logits_bias",)}


def target_rows(model: Model, tokenizer: Converted) -> int:
    """Only FSMT can write fewer tokens than it reads."""
    is_fsmt = model_type(model) == "fsmt"
    return model.family.vocabulary.target.size if is_fsmt else len(tokenizer.target_rows)


def express(model: Model, tokenizer: Converted) -> tuple[dict[str, Any], TensorSource]:
    """Its config, and its weights under our names."""
    kind, ours = model_type(model), model.config.model
    sources, targets = len(tokenizer.source_rows), target_rows(model, tokenizer)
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
        "tie_word_embeddings": ours.share_all_embeddings and sources == targets,
        **{key: getattr(ours, key) for key in DROPOUTS},
        **{"bos_token_id": BOS, "pad_token_id": PAD, "eos_token_id": EOS},
        "decoder_start_token_id": EOS,
    }
    if kind == "fsmt":
        langs = [model.tokenizer.source_lang, model.tokenizer.target_lang]
        config |= {"langs": langs, "src_vocab_size": sources, "tgt_vocab_size": targets}
    else:
        config["vocab_size"] = sources

    rows = [tokenizer.source_rows, *[tokenizer.target_rows[:targets]] * 2]
    weights = model.weights
    for table, own in zip(TABLES, rows, strict=True):
        weights |= _reordered(model.weights, f"model/{table}", own)
    if kind != "m2m_100":
        weights |= _positions(model, longest, offset=0 if kind == "blenderbot" else 2)
    if kind not in ("fsmt", "m2m_100"):
        weights |= TensorSource.of({"model/output.bias": torch.zeros(targets)})
    return config, weights


def _reordered(weights: TensorSource, key: str, rows: list[int]) -> TensorSource:
    spec = weights.specs[key]
    if rows == list(range(spec.shape[0])):
        return weights.starting(key)
    spec = spec._replace(shape=(len(rows), *spec.shape[1:]))
    return TensorSource.lazy({key: spec}, lambda _: weights.read(key)[rows])


def _positions(model: Model, longest: int, offset: int) -> TensorSource:
    """The two sides get tables of one length, whose first `offset` rows are never read."""
    tables = {}
    for side, name in SIDES.items():
        key = f"model/{name}_embedding.positions"
        if offset and key in model.weights.specs:
            table = model.weights.read(key)
        else:
            table = F.pad(model.positions(side), (0, 0, offset, 0))
        tables[key] = F.pad(table, (0, 0, 0, offset + longest - len(table)))
    return TensorSource.of(tables)
