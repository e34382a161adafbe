"""A folder that CTranslate2 opens, made through its specs. They stack matrices as we do."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
from pipetrain.interop.exports.generation import ctranslate2_options
from pipetrain.interop.exports.model import SIDES, Model, as_json, cannot, unique, write_files
from pipetrain.interop.exports.pretrained_tokenizer import tokenizer_files
from pipetrain.interop.exports.text_steps import finished_tokenizer, subword_files
from pipetrain.models.layers.options import Stack
from pipetrain.system.extras import import_extra

_ACTIVATIONS = {
    **{"relu": "RELU", "gelu": "GELU", "swish": "SWISH", "tanh": "Tanh"},
    **{"gelu_accurate": "GELUTanh", "gelu_fast": "GELUTanh"},
}
_Read = Callable[[str], Tensor | None]


def write(model: Model, folder: Path, quantization: str | None = None) -> None:
    import_extra("ctranslate2", "ctranslate2")
    specs = import_extra("ctranslate2.specs", "ctranslate2")
    if (activation := model.config.model.activation_fn) not in _ACTIVATIONS:
        what = f"it has no activation {activation}"
        raise cannot("CTranslate2", what, "Use --format huggingface.")
    tokenizer, vocabulary = model.tokenizer, model.family.vocabulary
    is_pretrained = isinstance(tokenizer, PretrainedTokenizer)
    source, target = _tokens(model)
    decoding = {
        "source_prefix": tokenizer.source_prefix,
        "target_prefix": [] if vocabulary.first is None else [target[vocabulary.first]],
        "options": ctranslate2_options(model, target),
    }
    files = (
        finished_tokenizer(model, tokenizer_files(tokenizer))
        if isinstance(tokenizer, PretrainedTokenizer)
        else subword_files(tokenizer)
    )
    write_files(folder, files | {"decoding.json": as_json(decoding)})

    @cache
    def read(name: str) -> Tensor | None:
        if name in model.owners:
            return read(model.owners[name])
        key = f"model/{name}"
        return model.weights.read(key).float() if key in model.weights.specs else None

    spec = specs.TransformerSpec(*(_stack(specs, model, side, read) for side in SIDES))
    read.cache_clear()  # Quantising can then free each weight as it goes.
    spec.register_source_vocabulary(source)
    spec.register_target_vocabulary(target)
    config = spec.config
    config.unk_token, config.eos_token = target[vocabulary.unknown], target[vocabulary.end]
    config.decoder_start_token = target[vocabulary.start]
    config.add_source_eos = not is_pretrained  # A tokenizer of transformers adds its own.
    config.layer_norm_epsilon = model.family.stack("encoder").norm_eps
    spec.validate()
    spec.optimize(quantization)
    spec.save(str(folder))


def _tokens(model: Model) -> tuple[list[str], list[str]]:
    tokenizer = model.tokenizer
    if not isinstance(tokenizer, PretrainedTokenizer):
        dictionaries = tokenizer.source_dictionary, tokenizer.target_dictionary
        return unique(dictionaries[0].symbols), unique(dictionaries[1].symbols)
    library, vocabulary = tokenizer.library, tokenizer.vocabulary
    # M2M-100's languages are not in its vocabulary, and a Marian model may have two of those.
    source = library.get_vocab() | getattr(library, "lang_token_to_id", {})

    def listed(ids: dict[str, int], size: int) -> list[str]:
        return unique(map({row: token for token, row in ids.items()}.get, range(size)))

    target = getattr(library, "target_encoder", source)
    return listed(source, vocabulary.source.size), listed(target, vocabulary.target.size)


def _stack(specs: Any, model: Model, side: str, read: _Read) -> Any:
    stack, embedding = model.family.stack(side), f"{SIDES[side]}_embedding"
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
    )
    table = spec.embeddings if stack.is_decoder else spec.embeddings[0]
    table.weight = read(f"{embedding}.weight")
    spec.scale_embeddings = stack.embedding_scale != 1
    if stack.positions != "relative":
        spec.position_encodings.encodings = model.positions(side)
    if stack.embedding_norm:
        _norm(spec.layernorm_embedding, f"{embedding}.norm", read)
    if stack.final_norm:
        _norm(spec.layer_norm, "output.norm" if stack.is_decoder else "encoder_norm.norm", read)
    for index, layer in enumerate(spec.layer):
        _layer(layer, stack, f"{side}.{index}", read)
    if stack.is_decoder:
        _linear(spec.projection, "output", read)
        if stack.output_scale != 1:
            spec.scale_outputs = stack.output_scale
    return spec


def _layer(spec: Any, stack: Stack, name: str, read: _Read) -> None:
    attentions = [(spec.self_attention, "attention", ["qkv", "out"])]
    if stack.is_decoder:
        attentions.append((spec.attention, "cross_attention", ["query", "key_value", "out"]))
    for attention, own, parts in attentions:
        _norm(attention.layer_norm, f"{name}.{own}_norm", read)
        for linear, part in zip(attention.linear, parts, strict=True):
            _linear(linear, f"{name}.{own}.{part}", read)
        if not stack.scaled_scores:
            attention.queries_scale = 1.0
    if stack.positions == "relative":
        spec.self_attention.relative_attention_bias = read(f"{name}.attention.relative")
        spec.self_attention.relative_attention_max_distance = np.int32(stack.max_distance)
    ffn = spec.ffn
    _norm(ffn.layer_norm, f"{name}.feed_forward_norm", read)
    _linear(ffn.linear_0, f"{name}.feed_forward.expand", read)
    _linear(ffn.linear_1, f"{name}.feed_forward.contract", read)
    if stack.gated:
        ffn.linear_0.weight, ffn.linear_0_noact.weight = ffn.linear_0.weight.chunk(2)


def _linear(spec: Any, name: str, read: _Read) -> None:
    spec.weight = read(f"{name}.weight")
    if (bias := read(f"{name}.bias")) is not None:
        spec.bias = bias


def _norm(spec: Any, name: str, read: _Read) -> None:
    spec.gamma = read(f"{name}.weight")
    if (bias := read(f"{name}.bias")) is not None:
        spec.beta = bias
