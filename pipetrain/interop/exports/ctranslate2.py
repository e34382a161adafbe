"""Exporting an encoder-decoder as a folder that CTranslate2's `Translator` opens."""

from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.interop.exports.ctranslate2_specs import (
    Read,
    activation,
    check_sizes,
    fill_feed_forward,
    fill_linear,
    fill_norm,
    save,
    weight_reader,
)
from pipetrain.interop.exports.generation import ctranslate2_options
from pipetrain.interop.exports.model import (
    SIDES,
    ExportModel,
    as_json,
    unique_tokens,
    write_files,
)
from pipetrain.interop.exports.preprocessing import finalize_tokenizer_files, subword_files
from pipetrain.interop.exports.pretrained_tokenizer import tokenizer_files
from pipetrain.models.layers.stack import Stack
from pipetrain.system.extras import import_extra


def write(model: ExportModel, folder: Path, quantization: str | None = None) -> None:
    """Write the model, its tokenizer's files and its search settings into `folder`."""
    import_extra("ctranslate2", "ctranslate2")
    specs = import_extra("ctranslate2.specs", "ctranslate2")
    check_sizes(model, quantization)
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
        assert isinstance(tokenizer, SubwordTokenizer)
        files = subword_files(tokenizer)
    write_files(folder, files | {"decoding.json": as_json(decoding)})

    spec = _translator_spec(specs, model)
    spec.register_source_vocabulary(source)
    spec.register_target_vocabulary(target)
    config = spec.config
    assert vocabulary.unknown is not None
    config.unk_token, config.eos_token = target[vocabulary.unknown], target[vocabulary.end]
    config.decoder_start_token = target[vocabulary.start]
    # A tokenizer of transformers adds its own end token.
    config.add_source_eos = tokenizer.subword_method != "pretrained"
    config.layer_norm_epsilon = model.family.stack("encoder").norm_eps
    save(spec, folder, quantization)


def _translator_spec(specs: Any, model: ExportModel) -> Any:
    """Return the whole spec. Only it holds the weights, so quantising frees each as it goes."""
    read = weight_reader(model)
    return specs.TransformerSpec(*(_stack_spec(specs, model, side, read) for side in SIDES))


def _stack_spec(specs: Any, model: ExportModel, side: str, read: Read) -> Any:
    """Return CTranslate2's spec of the encoder or the decoder, filled with our weights."""
    stack, embedding = model.family.stack(side), f"{SIDES[side]}_embedding"
    grouping = {"num_heads_kv": model.grouped_heads[side]} if side in model.grouped_heads else {}
    spec = (specs.TransformerDecoderSpec if stack.is_decoder else specs.TransformerEncoderSpec)(
        stack.layers,
        stack.heads,
        pre_norm=stack.pre_norm,
        no_final_norm=not stack.final_norm,
        activation=activation(specs, stack),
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
        fill_norm(spec.layernorm_embedding, f"{embedding}.norm", stack, read)
    if stack.final_norm:
        final_norm = "output.norm" if stack.is_decoder else "encoder_norm.norm"
        fill_norm(spec.layer_norm, final_norm, stack, read)
    for index, layer in enumerate(spec.layer):
        _fill_layer(layer, stack, f"{side}.{index}", read)
    if stack.is_decoder:
        fill_linear(spec.projection, "output", read)
        if stack.output_scale != 1:
            spec.scale_outputs = stack.output_scale
    return spec


def _fill_layer(spec: Any, stack: Stack, name: str, read: Read) -> None:
    """Copy the weights of our layer `name` into its spec."""
    attentions = [(spec.self_attention, "attention", ["qkv", "out"])]
    if stack.is_decoder:
        attentions.append((spec.attention, "cross_attention", ["query", "key_value", "out"]))
    for attention, sublayer, parts in attentions:
        fill_norm(attention.layer_norm, f"{name}.{sublayer}_norm", stack, read)
        for linear, part in zip(attention.linear, parts, strict=True):
            fill_linear(linear, f"{name}.{sublayer}.{part}", read)
        if stack.score_scale == 1:
            attention.queries_scale = 1.0
    if stack.positions == "relative":
        spec.self_attention.relative_attention_bias = read(f"{name}.attention.relative")
        spec.self_attention.relative_attention_max_distance = np.int32(stack.relative_max_distance)
    fill_norm(spec.ffn.layer_norm, f"{name}.feed_forward_norm", stack, read)
    fill_feed_forward(spec.ffn, f"{name}.feed_forward", stack, read)
