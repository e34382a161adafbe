"""Converting a Hugging Face model's config and generation config to a Config."""

from dataclasses import asdict, replace
from typing import Any

from pipetrain.data.tokenizers.decoder_only import DecoderTokens
from pipetrain.data.tokenizers.languages import parse_codes
from pipetrain.data.tokenizers.prefixes import find_task, translation_tasks
from pipetrain.data.tokenizers.pretrained import ModelTokens
from pipetrain.errors import UserError
from pipetrain.interop.huggingface.decoder_config import WRAPPER, convert_decoder
from pipetrain.interop.huggingface.fields import activation, parse_config, refuse_fields
from pipetrain.schema import Config, DataConfig, GenerationConfig, ModelConfig, config_from_dict
from pipetrain.schema.origin import DECODER_TYPES, MODEL_TYPES, HuggingFaceDetails
from pipetrain.system.extras import import_extra

# With any other value than this, each would make the model compute what pipetrain does not.
_REQUIRED = {
    **{"is_encoder_decoder": True, "is_decoder": False, "tie_encoder_decoder": False},
    **{"quantization_config": None, "auto_map": None, "pruned_heads": None},
    **{"static_position_embeddings": False, "add_cross_attention": False},
}
_SEARCH_READ = {
    *("num_beams", "length_penalty", "early_stopping"),
    *("no_repeat_ngram_size", "repetition_penalty", "renormalize_logits"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "bad_words_ids"),
    *("suppress_tokens", "forced_bos_token_id", "forced_eos_token_id", "decoder_start_token_id"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
}
# An idle setting chooses how transformers does its work, or only tunes sampling.
_SEARCH_IDLE = {
    *("transformers_version", "compile_config", "disable_compile", "prefill_chunk_size"),
    *("use_cache", "cache_implementation", "cache_config"),
    *("temperature", "top_k", "top_p", "typical_p", "min_p", "epsilon_cutoff", "eta_cutoff"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "num_return_sequences", "remove_invalid_values", "max_time"),
    *("top_h", "max_cache_len", "low_memory", "continuous_batching_config"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind"),
}
_SEARCH_NEUTRAL = {"encoder_repetition_penalty": 1, "num_beam_groups": 1, "guidance_scale": 1}
# --max-len-a and --max-len-b. A script that the vocabulary spells in bytes takes many tokens.
_DECODER_LENGTH_LIMIT = 4.0, 128


def read_settings(
    name: str, raw: dict[str, Any], generation: dict[str, Any] | None, data: DataConfig | None
) -> tuple[Config, ModelTokens]:
    """Return the model's Config and special tokens. Its ties are as the config claims them."""
    kind = raw.get("model_type")
    if kind not in (*MODEL_TYPES, WRAPPER):
        raise UserError(
            f"{name} has the model_type {kind}, which pipetrain does not implement. "
            f"It reads {', '.join([*MODEL_TYPES, WRAPPER])}."
        )
    convert = convert_decoder if kind in (*DECODER_TYPES, WRAPPER) else _convert_encoder_decoder
    model, details, theirs = convert(name, raw)
    # Older models have these settings in their one config. `generate` reads no other fields.
    known = vars(import_extra("transformers", "huggingface").GenerationConfig())
    fields = raw if generation is None else generation
    generation = {key: value for key, value in fields.items() if key in known}
    if data:
        generation = generation | _task_search(raw, data)
    search = {key: value for key, value in generation.items() if value is not None}

    tokens = _model_tokens(name, theirs, search)
    decoding, details = _convert_search(name, search, details, tokens)
    config = Config(model=replace(model, pretrained=details.to_json()), generation=decoding)
    try:
        return config_from_dict(asdict(config)), tokens
    except UserError as error:
        raise UserError(f"{name}: {error}") from None


def _convert_encoder_decoder(
    name: str, raw: dict[str, Any]
) -> tuple[ModelConfig, HuggingFaceDetails, Any]:
    """Return the model's architecture, and transformers' config of it."""
    kind = raw["model_type"]
    # Marian's configs have static positions, as its class does.
    fields = raw | {"static_position_embeddings": False} if kind == "marian" else raw
    unusual = {
        key: raw[key]
        for key, usual in _REQUIRED.items()
        if (fields.get(key, usual) or None) != (usual or None)
    }
    refuse_fields(name, unusual)
    theirs = parse_config(name, raw)
    convert = _convert_t5 if HuggingFaceDetails(kind).is_t5 else _convert_bart
    return *convert(name, theirs), theirs


def _convert_t5(name: str, theirs: Any) -> tuple[ModelConfig, HuggingFaceDetails]:
    """Convert the config of a T5 or an mT5."""
    scaled = getattr(theirs, "scale_decoder_outputs", False) and theirs.model_type == "t5"
    rate, width, heads = theirs.dropout_rate, theirs.d_model, theirs.num_heads
    model = ModelConfig(
        encoder_layers=theirs.num_layers,
        decoder_layers=theirs.num_decoder_layers,
        **_for_both_sides(
            embed_dim=width, ffn_embed_dim=theirs.d_ff, attention_heads=heads, normalize_before=True
        ),
        activation_fn=activation(name, "feed_forward_proj", theirs.dense_act_fn),
        no_scale_embedding=True,
        dropout=rate,
        attention_dropout=rate,
        activation_dropout=rate,
        share_all_embeddings=scaled,
    )
    return model, HuggingFaceDetails(
        theirs.model_type,
        tied_inputs=True,
        head_width=theirs.d_kv,
        gated=theirs.is_gated_act,
        norm_eps=float(theirs.layer_norm_epsilon),
        buckets=theirs.relative_attention_num_buckets,
        max_distance=theirs.relative_attention_max_distance,
        scaled_output=scaled,
    )


def _convert_bart(name: str, theirs: Any) -> tuple[ModelConfig, HuggingFaceDetails]:
    """Convert the config of a BART, mBART, Marian or M2M-100."""
    kind, longest = theirs.model_type, theirs.max_position_embeddings
    learned, tied = kind in ("bart", "mbart"), theirs.tie_word_embeddings
    shared = getattr(theirs, "share_encoder_decoder_embeddings", True)
    sizes = {
        f"{side}_{ours}": getattr(theirs, f"{side}_{key}")
        for side in ("encoder", "decoder")
        for ours, key in [
            ("layers", "layers"),
            ("ffn_embed_dim", "ffn_dim"),
            ("attention_heads", "attention_heads"),
            ("layerdrop", "layerdrop"),
        ]
    }
    model = ModelConfig(
        **sizes,
        **_for_both_sides(
            embed_dim=theirs.d_model,
            normalize_before=kind in ("mbart", "m2m_100"),
            learned_pos=learned,
        ),
        layernorm_embedding=learned,
        no_scale_embedding=not theirs.scale_embedding,
        activation_fn=activation(name, "activation_function", theirs.activation_function),
        dropout=theirs.dropout,
        attention_dropout=theirs.attention_dropout,
        activation_dropout=theirs.activation_dropout,
        share_all_embeddings=tied and shared,
        share_decoder_input_output_embed=tied,
        max_source_positions=longest,
        max_target_positions=longest,
    )
    return model, HuggingFaceDetails(kind, positions=0 if kind == "m2m_100" else longest)


def _for_both_sides(**values: Any) -> dict[str, Any]:
    """Return each setting once for the encoder and once for the decoder."""
    return {f"{side}_{key}": v for side in ("encoder", "decoder") for key, v in values.items()}


def _model_tokens(name: str, theirs: Any, search: dict[str, Any]) -> ModelTokens:
    """Return the tables' sizes and the special tokens, of which each must be a single id."""
    if not theirs.is_encoder_decoder:
        return _decoder_tokens(name, theirs, search)

    def single_id(field: str) -> Any:
        value = search.get(field, getattr(theirs, field, None))
        if isinstance(value, list) and len(value) != 1:
            refuse_fields(name, {field: value})
        return value[0] if isinstance(value, list) else value

    start, pad = single_id("decoder_start_token_id"), theirs.pad_token_id
    end, forced_end = single_id("eos_token_id"), search.get("forced_eos_token_id")
    if forced_end not in (None, end, [end]):
        refuse_fields(name, {"forced_eos_token_id": forced_end})
    required = {"eos_token_id": end, "pad_token_id": pad}
    refuse_fields(name, {field: token for field, token in required.items() if token is None})
    separate = not getattr(theirs, "share_encoder_decoder_embeddings", True)
    return ModelTokens(
        source_rows=theirs.vocab_size,
        target_rows=theirs.decoder_vocab_size if separate else theirs.vocab_size,
        start=None if theirs.model_type == "mbart" else pad if start is None else start,
        end=end,
        pad=pad,
        first=search.get("forced_bos_token_id"),
    )


def _decoder_tokens(name: str, theirs: Any, search: dict[str, Any]) -> DecoderTokens:
    """Return a decoder-only model's size and special tokens. It may have several ends."""
    rows = theirs.vocab_size

    def ids(field: str) -> list[int]:
        value = search.get(field, getattr(theirs, field, None))
        listed = value if isinstance(value, list) else [value]
        return [index for index in listed if isinstance(index, int) and 0 <= index < rows]

    if not (ends := ids("eos_token_id")):
        raise UserError(
            f"{name} names no end token among its {rows:,}. Set eos_token_id in the "
            "generation_config.json of a copy of the model."
        )
    forced = ("forced_bos_token_id", "forced_eos_token_id")
    refuse_fields(name, {field: search[field] for field in forced if field in search})
    start, pad = ([*ids(field), *ends][0] for field in ("bos_token_id", "pad_token_id"))
    return DecoderTokens(rows, rows, start, ends[0], pad, None, tuple(ends[1:]))


def _task_search(raw: dict[str, Any], data: DataConfig) -> dict[str, Any]:
    """Return the search in T5's config for the chosen task, unless another prefix is given."""
    tasks, direction = translation_tasks(raw), (data.source_lang or "", data.target_lang or "")
    chosen = find_task(tasks, direction, parse_codes(data.lang_codes or ()))
    task = dict(tasks[chosen]) if chosen else {}
    prefix = task.pop("prefix", "")
    return task if data.source_prefix in (None, prefix) else {}


def _convert_search(
    name: str, search: dict[str, Any], details: HuggingFaceDetails, tokens: ModelTokens
) -> tuple[GenerationConfig, HuggingFaceDetails]:
    """Convert a generation config. The rules that no flag of ours sets go into `details`."""
    other = search.keys() - _SEARCH_READ - _SEARCH_IDLE
    if details.is_decoder_only:  # Its sampling is meant for chat, and its lengths count the prompt.
        other -= {"do_sample"}
        search = {key: search[key] for key in search.keys() - {"min_length", "max_length"}}
    unsupported = {
        key: search[key]
        for key in sorted(other)
        if key[0] != "_" and search[key] and search[key] != _SEARCH_NEUTRAL.get(key)
    }
    words = search.get("bad_words_ids") or []
    if any(len(word) != 1 for word in words):
        unsupported["bad_words_ids"] = words
    refuse_fields(name, unsupported)
    ends = {tokens.end, *(tokens.other_ends if isinstance(tokens, DecoderTokens) else ())}
    banned = {word[0] for word in words} - ends | set(search.get("suppress_tokens") or [])
    # transformers counts the start token in a length.
    max_length = search.get("max_length", GenerationConfig.max_len_b + 1)
    decoding = GenerationConfig(
        beam=search.get("num_beams", 1),
        lenpen=search.get("length_penalty", 1.0),
        max_len_b=search.get("max_new_tokens", max_length - 1),
        min_len=search.get("min_new_tokens", max(0, search.get("min_length", 0) - 1)),
        no_repeat_ngram_size=search.get("no_repeat_ngram_size", 0),
        repetition_penalty=search.get("repetition_penalty", 1.0),
    )
    if details.is_decoder_only and "max_new_tokens" not in search:
        decoding.max_len_a, decoding.max_len_b = _DECODER_LENGTH_LIMIT
    return decoding, replace(
        details,
        early_stopping=str(search.get("early_stopping", False)).lower(),
        forces_end="forced_eos_token_id" in search,
        banned=sorted(banned | {tokens.pad} if details.type == "marian" else banned),
        renormalizes=bool(search.get("renormalize_logits")),
    )
