"""Exporting a decoder-only model as a folder that CTranslate2's `Generator` opens."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.data.tokenizers.decoder_only import DecoderOnlyTokenizer
from pipetrain.errors import UserError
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
from pipetrain.interop.exports.decoder_only import tokenizer_files
from pipetrain.interop.exports.generation import generator_options
from pipetrain.interop.exports.model import (
    ExportModel,
    as_json,
    unique_tokens,
    unsupported_error,
    write_files,
)
from pipetrain.models.decoder_only import DecoderOnlyFamily
from pipetrain.models.layers.rotary import Rotary
from pipetrain.models.layers.stack import Stack
from pipetrain.system.extras import import_extra

_OLDEST = "4.9.5"
"""The release whose windows and caps have been compared with ours."""


def write(model: ExportModel, folder: Path, quantization: str | None = None) -> None:
    """Write the model, its tokenizer's files and its search settings into `folder`."""
    tokenizer, family = model.tokenizer, model.family
    assert isinstance(tokenizer, DecoderOnlyTokenizer) and isinstance(family, DecoderOnlyFamily)
    _check_release(import_extra("ctranslate2", "ctranslate2").__version__)
    specs, stack = import_extra("ctranslate2.specs", "ctranslate2"), family.stack()
    if stack.head_norm == "after":
        what = f"{family.details.type} normalises queries and keys after their rotation, not before"
        raise unsupported_error("CTranslate2", what, "Use --format huggingface.")
    check_sizes(model, quantization)
    tokens, vocabulary = unique_tokens(tokenizer.token_lists()[1]), family.vocabulary
    decoding = as_json({"options": generator_options(model, tokens)})
    write_files(folder, tokenizer_files(tokenizer) | {"decoding.json": decoding})

    spec = specs.TransformerDecoderModelSpec(_decoder_spec(specs, family, weight_reader(model)))
    spec.register_vocabulary(tokens)
    config = spec.config
    config.bos_token, config.eos_token = tokens[vocabulary.start], tokens[vocabulary.end]
    config.unk_token = tokens[vocabulary.pad if vocabulary.unknown is None else vocabulary.unknown]
    config.layer_norm_epsilon = stack.norm_eps
    save(spec, folder, quantization)


def _check_release(installed: str) -> None:
    found, oldest = (tuple(map(int, re.findall(r"\d+", text)[:3])) for text in (installed, _OLDEST))
    if found < oldest:
        raise UserError(
            f"found CTranslate2 {installed}, but a decoder-only model needs {_OLDEST} or newer. "
            "Run: pip install --upgrade ctranslate2"
        )


def _decoder_spec(specs: Any, family: DecoderOnlyFamily, read: Read) -> Any:
    """Return CTranslate2's spec of the whole model, filled with our weights."""
    stack, layers = family.stack(), family.layer_stacks()
    spec = specs.TransformerDecoderSpec(
        stack.layers, stack.heads, activation=activation(specs, stack), **_layer_options(stack)
    )
    spec.layer = [_layer_spec(specs, s, f"decoder.{n}", read) for n, s in enumerate(layers)]
    spec.embeddings.weight = read("target_embedding.weight")
    spec.scale_embeddings = stack.embedding_scale != 1
    fill_norm(spec.layer_norm, "output.norm", stack, read)
    fill_linear(spec.projection, "output", read)
    if stack.output_cap:
        spec.final_logit_softcapping = float(stack.output_cap)
    return spec


def _layer_options(stack: Stack) -> dict[str, Any]:
    """Return the arguments that the specs of the decoder and of its layers have in common."""
    return {
        "with_encoder_attention": False,
        "ffn_glu": True,
        "rms_norm": True,
        "rotary_dim": 0,  # The whole head.
        "rotary_interleave": False,
        "pre_post_layer_norm": stack.branch_norms,
        "num_heads_kv": stack.key_value_heads,
        "head_dim": stack.head_dim,
        "qk_norm": bool(stack.head_norm),
    }


def _layer_spec(specs: Any, stack: Stack, name: str, read: Read) -> Any:
    """Return the spec of our layer `name`. Layers may differ in their window and their rotation."""
    assert stack.rotary
    rotary, attributes = _rotary_options(specs, stack)
    spec = specs.transformer_spec.TransformerDecoderLayerSpec(**_layer_options(stack), **rotary)
    attention = spec.self_attention
    # The amplitude of the rotation scales both queries and keys.
    scale = (stack.score_scale or stack.head_dim**-0.5) * stack.rotary.frequencies()[1] ** 2
    attributes["queries_scale"] = float(scale)
    if stack.score_cap:
        attributes["attn_logit_softcapping"] = float(stack.score_cap)
    if stack.window:
        # Its other kind of window cuts the prompt into chunks, and computes something else.
        attributes |= {"sliding_window": np.int32(stack.window), "absolute_window": True}
    for attribute, value in attributes.items():
        setattr(attention, attribute, value)

    if stack.branch_norms:
        norms = {
            "attention_norm": spec.input_layer_norm,
            "attention_output_norm": spec.post_attention_layer_norm,
            "feed_forward_norm": spec.pre_feedforward_layer_norm,
            "feed_forward_output_norm": spec.post_feedforward_layer_norm,
        }
    else:
        norms = {"attention_norm": attention.layer_norm, "feed_forward_norm": spec.ffn.layer_norm}
    if stack.head_norm:
        norms |= {"attention.query_norm": attention.q_norm, "attention.key_norm": attention.k_norm}
    for ours, norm in norms.items():
        fill_norm(norm, f"{name}.{ours}", stack, read)
    for linear, part in zip(attention.linear, ("qkv", "out"), strict=True):
        fill_linear(linear, f"{name}.attention.{part}", read)
    fill_feed_forward(spec.ffn, f"{name}.feed_forward", stack, read)
    return spec


def _rotary_options(specs: Any, stack: Stack) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a layer's arguments for our rotation, and the attributes to set on its attention."""
    assert stack.rotary
    ours, scalings = json.loads(stack.rotary.parameters), specs.attention_spec.RotaryScalingType
    options = {"rotary_base": ours["rope_theta"]}
    if ours["rope_type"] == "linear":
        options |= {"rotary_scaling_type": scalings.Linear, "rotary_scaling_factor": ours["factor"]}
        return options, {}
    if ours["rope_type"] == "llama3":
        options |= {"rotary_scaling_type": scalings.Llama3, "rotary_scaling_factor": ours["factor"]}
        options["original_max_position_embeddings"] = ours["original_max_position_embeddings"]
        return options, {
            f"rotary_{k}": float(ours[k]) for k in ("low_freq_factor", "high_freq_factor")
        }
    plain = Rotary.of(stack.head_dim, {"rope_type": "default", "rope_theta": ours["rope_theta"]})
    divisors = (plain.frequencies()[0] / stack.rotary.frequencies()[0]).float()
    if divisors.eq(1).all():
        return options, {}
    # This scaling divides each frequency by its own number, and so can stand for any other.
    options["rotary_scaling_type"] = scalings.Su
    return options, {f"rotary_scaling_{length}_factor": divisors for length in ("short", "long")}
