"""Exporting a folder that CTranslate2 opens, through its specs, which stack matrices as we do."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
from pipetrain.interop.exports.generation import ctranslate2_options
from pipetrain.interop.exports.model import (
    SIDES,
    ExportModel,
    as_json,
    unique_tokens,
    unsupported_error,
    write_files,
)
from pipetrain.interop.exports.preprocessing import finalize_tokenizer_files, subword_files
from pipetrain.interop.exports.pretrained_tokenizer import tokenizer_files
from pipetrain.models.layers.stack import Stack
from pipetrain.system.extras import import_extra

_ACTIVATIONS = {
    **{"relu": "RELU", "gelu": "GELU", "swish": "SWISH", "tanh": "Tanh"},
    **{"gelu_accurate": "GELUTanh", "gelu_fast": "GELUTanh"},
}
_Read = Callable[[str], Tensor | None]
"""Returns one of our weights in float32, or None if the model has none of that name."""


def write(model: ExportModel, folder: Path, quantization: str | None = None) -> None:
    """Write the model, its tokenizer's files and its search settings into `folder`."""
    import_extra("ctranslate2", "ctranslate2")
    specs = import_extra("ctranslate2.specs", "ctranslate2")
    if (activation := model.config.model.activation_fn) not in _ACTIVATIONS:
        what = f"it has no activation {activation}"
        raise unsupported_error("CTranslate2", what, "Use --format huggingface.")
    tokenizer, vocabulary = model.tokenizer, model.family.vocabulary
    source, target = map(unique_tokens, tokenizer.token_lists())
    decoding = {
        "source_prefix": tokenizer.source_prefix,
        "target_prefix": [] if vocabulary.first is None else [target[vocabulary.first]],
        "options": ctranslate2_options(model, target),
    }
    if isinstance(tokenizer, PretrainedTokenizer):
        files = finalize_tokenizer_files(model, tokenizer_files(tokenizer))
    else:
        files = subword_files(tokenizer)
    write_files(folder, files | {"decoding.json": as_json(decoding)})

    @cache
    def read(name: str) -> Tensor | None:
        if name in model.tie_owners:
            return read(model.tie_owners[name])
        key = f"model/{name}"
        return model.weights.read(key).float() if key in model.weights.specs else None

    spec = specs.TransformerSpec(*(_stack_spec(specs, model, side, read) for side in SIDES))
    read.cache_clear()  # Quantising can then free each weight as it goes.
    spec.register_source_vocabulary(source)
    spec.register_target_vocabulary(target)
    config = spec.config
    assert vocabulary.unknown is not None
    config.unk_token, config.eos_token = target[vocabulary.unknown], target[vocabulary.end]
    config.decoder_start_token = target[vocabulary.start]
    # A tokenizer of transformers adds its own end token.
    config.add_source_eos = tokenizer.subword_method != "pretrained"
    config.layer_norm_epsilon = model.family.stack("encoder").norm_eps
    spec.validate()
    spec.optimize(quantization)
    spec.save(str(folder))


def _stack_spec(specs: Any, model: ExportModel, side: str, read: _Read) -> Any:
    """Return CTranslate2's spec of the encoder or the decoder, filled with our weights."""
    stack, embedding = model.family.stack(side), f"{SIDES[side]}_embedding"
    grouping = {"num_heads_kv": model.grouped_heads[side]} if side in model.grouped_heads else {}
    spec = (specs.TransformerDecoderSpec if stack.is_decoder else specs.TransformerEncoderSpec)(
        stack.layers,
        stack.heads,
        pre_norm=stack.pre_norm,
        no_final_norm=not stack.final_norm,
        activation=getattr(specs.Activation, _ACTIVATIONS[stack.activation]),
        layernorm_embedding=stack.embedding_norm,
        relative_attention_bias=stack.positions == "relative",
        ffn_glu=stack.gated,
        rms_norm=stack.rms_norm,
        **grouping,
    )
    table = spec.embeddings if stack.is_decoder else spec.embeddings[0]
    table.weight = read(f"{embedding}.weight")
    spec.scale_embeddings = stack.embedding_scale != 1
    if stack.positions != "relative":
        spec.position_encodings.encodings = model.positions(side)
    if stack.embedding_norm:
        _fill_norm(spec.layernorm_embedding, f"{embedding}.norm", read)
    if stack.final_norm:
        final_norm = "output.norm" if stack.is_decoder else "encoder_norm.norm"
        _fill_norm(spec.layer_norm, final_norm, read)
    for index, layer in enumerate(spec.layer):
        _fill_layer(layer, stack, f"{side}.{index}", read)
    if stack.is_decoder:
        _fill_linear(spec.projection, "output", read)
        if stack.output_scale != 1:
            spec.scale_outputs = stack.output_scale
    return spec


def _fill_layer(spec: Any, stack: Stack, name: str, read: _Read) -> None:
    """Copy the weights of our layer `name` into its spec."""
    attentions = [(spec.self_attention, "attention", ["qkv", "out"])]
    if stack.is_decoder:
        attentions.append((spec.attention, "cross_attention", ["query", "key_value", "out"]))
    for attention, sublayer, parts in attentions:
        _fill_norm(attention.layer_norm, f"{name}.{sublayer}_norm", read)
        for linear, part in zip(attention.linear, parts, strict=True):
            _fill_linear(linear, f"{name}.{sublayer}.{part}", read)
        if stack.score_scale == 1:
            attention.queries_scale = 1.0
    if stack.positions == "relative":
        spec.self_attention.relative_attention_bias = read(f"{name}.attention.relative")
        spec.self_attention.relative_attention_max_distance = np.int32(stack.relative_max_distance)
    ffn = spec.ffn
    _fill_norm(ffn.layer_norm, f"{name}.feed_forward_norm", read)
    _fill_linear(ffn.linear_0, f"{name}.feed_forward.expand", read)
    _fill_linear(ffn.linear_1, f"{name}.feed_forward.contract", read)
    if stack.gated:
        ffn.linear_0.weight, ffn.linear_0_noact.weight = ffn.linear_0.weight.chunk(2)


def _fill_linear(spec: Any, name: str, read: _Read) -> None:
    spec.weight = read(f"{name}.weight")
    if (bias := read(f"{name}.bias")) is not None:
        spec.bias = bias


def _fill_norm(spec: Any, name: str, read: _Read) -> None:
    spec.gamma = read(f"{name}.weight")
    if (bias := read(f"{name}.bias")) is not None:
        spec.beta = bias
