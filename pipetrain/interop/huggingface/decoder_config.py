"""Converting the config of a decoder-only model of transformers."""

from typing import Any

from pipetrain.errors import UserError
from pipetrain.interop.huggingface.fields import activation, parse_config, refuse_fields
from pipetrain.models.layers.rotary import SCALINGS
from pipetrain.schema import ModelConfig
from pipetrain.schema.origin import HuggingFaceDetails

WRAPPER = "gemma3"
"""The type of a model that sees images too. Only its text model is read."""

FULL, WINDOWED = "full_attention", "sliding_attention"

# With any of these set, the model would compute what pipetrain does not.
_UNSUPPORTED = (
    *("quantization_config", "auto_map", "pruned_heads", "per_layer_config"),
    *("is_encoder_decoder", "add_cross_attention", "use_bidirectional_attention"),
    *("use_cla", "use_mla"),
)
_LONGEST = 1024  # Tokens of a prompt, and of a target, unless a flag allows more.


def convert_decoder(name: str, raw: dict[str, Any]) -> tuple[ModelConfig, HuggingFaceDetails, Any]:
    """Return the model's architecture, and transformers' config of its text model."""
    is_wrapped = raw["model_type"] == WRAPPER
    inner = raw.get("text_config") if is_wrapped else None
    for fields in (raw, inner if isinstance(inner, dict) else {}):
        refuse_fields(name, _unsupported(fields))
    whole = parse_config(name, raw)
    theirs = whole.text_config if is_wrapped else whole
    if is_wrapped and theirs.model_type != "gemma3_text":
        refuse_fields(name, {"text_config.model_type": theirs.model_type})
    details = _details(name, theirs, is_wrapped)
    sizes = {
        "layers": theirs.num_hidden_layers,
        "embed_dim": theirs.hidden_size,
        "ffn_embed_dim": theirs.intermediate_size,
        "attention_heads": theirs.num_attention_heads,
        "normalize_before": True,
    }
    field = "hidden_activation" if details.type.startswith("gemma") else "hidden_act"
    longest = min(_LONGEST, details.positions // 2)
    model = ModelConfig(
        # Nothing is built from the encoder's keys, but rules about a model's size read them.
        **{f"{side}_{key}": v for side in ("encoder", "decoder") for key, v in sizes.items()},
        activation_fn=activation(name, field, getattr(theirs, field)),
        no_scale_embedding=True,
        dropout=0.0,
        attention_dropout=float(theirs.attention_dropout or 0),
        share_decoder_input_output_embed=bool(whole.tie_word_embeddings),
        max_source_positions=longest,
        max_target_positions=longest,
    )
    return model, details, theirs


def _unsupported(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that ask for what pipetrain does not implement."""
    unsupported = {key: fields[key] for key in _UNSUPPORTED if fields.get(key)}
    if fields.get("model_type") == "mistral" and fields.get("layer_types"):
        unsupported["layer_types"] = fields["layer_types"]  # transformers takes it for Ministral.
    if fields.get("is_causal") is False:
        unsupported["is_causal"] = False
    return unsupported


def _details(name: str, theirs: Any, is_wrapped: bool) -> HuggingFaceDetails:
    """Read the facts that have no key. A field counts only where transformers' class uses it."""
    kind, heads, key_heads = (
        theirs.model_type,
        theirs.num_attention_heads,
        theirs.num_key_value_heads,
    )
    head_width = getattr(theirs, "head_dim", None) or theirs.hidden_size // heads
    if head_width % 2 or key_heads < 1 or heads % key_heads:
        raise UserError(
            f"the config of {name} has {heads} heads of width {head_width}, and {key_heads} for "
            "keys and values. Expected an even width, and groups of one size."
        )
    windowed = _windowed_layers(name, theirs)
    is_gemma, pad = kind.startswith("gemma"), theirs.pad_token_id
    has_two_ropes = kind == "gemma3_text"
    ropes = theirs.rope_parameters if has_two_ropes else {FULL: theirs.rope_parameters}
    # Gemma 3 never caps its attention, and its wrapper does not cap the logits either.
    logit_cap = theirs.final_logit_softcapping if is_gemma and not is_wrapped else None
    return HuggingFaceDetails(
        kind,
        positions=theirs.max_position_embeddings,
        head_width=head_width,
        norm_eps=float(theirs.rms_norm_eps),
        key_value_heads=key_heads,
        attention_bias=kind not in ("mistral", "qwen2") and bool(theirs.attention_bias),
        mlp_bias=kind == "llama" and bool(theirs.mlp_bias),
        rope=_rope(name, theirs, ropes[FULL]),
        window=theirs.sliding_window if windowed else 0,
        windowed_layers=windowed,
        windowed_rope=_rope(name, theirs, ropes[WINDOWED]) if has_two_ropes else {},
        query_scalar=float(theirs.query_pre_attn_scalar) if is_gemma else 0.0,
        attention_cap=float(theirs.attn_logit_softcapping or 0) if kind == "gemma2" else 0.0,
        logit_cap=float(logit_cap or 0),
        fixed_row=-1 if pad is None else pad % theirs.vocab_size,
        wrapped=is_wrapped,
    )


def _windowed_layers(name: str, theirs: Any) -> list[int]:
    """Return the layers in which a token sees only the latest ones."""
    if theirs.model_type in ("llama", "hunyuan_v1_dense"):
        return []
    if theirs.model_type == "mistral":
        return list(range(theirs.num_hidden_layers)) if theirs.sliding_window else []
    if others := sorted(set(theirs.layer_types) - {FULL, WINDOWED}):
        refuse_fields(name, {"layer_types": others})
    windowed = [index for index, kind in enumerate(theirs.layer_types) if kind == WINDOWED]
    if windowed and not theirs.sliding_window:
        refuse_fields(name, {"sliding_window": theirs.sliding_window})
    return windowed


def _rope(name: str, theirs: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Return one kind of layer's rotary parameters, with nothing left for the config to fill in."""
    parameters = {key: value for key, value in given.items() if value is not None and key != "type"}
    if parameters["rope_type"] not in SCALINGS:
        refuse_fields(name, {"rope_type": parameters["rope_type"]})
    if parameters.pop("partial_rotary_factor", 1) != 1:
        refuse_fields(name, {"partial_rotary_factor": given["partial_rotary_factor"]})
    if theirs.model_type != "hunyuan_v1_dense":
        parameters.pop("alpha", None)
    if parameters["rope_type"] == "yarn":
        original = parameters["original_max_position_embeddings"]
        parameters.setdefault("factor", theirs.max_position_embeddings / original)
    return parameters
