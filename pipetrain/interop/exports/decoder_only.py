"""A decoder-only model's config, tokenizer, prompt and weights, in the terms of transformers."""

import json
from typing import Any

from pipetrain.data.tokenizers.chat_template import pin_date, takes_language_codes
from pipetrain.data.tokenizers.decoder_only import TEMPLATE_FILES, DecoderOnlyTokenizer
from pipetrain.interop.exports.model import ExportModel, as_json
from pipetrain.interop.exports.pretrained_tokenizer import without_paths
from pipetrain.interop.huggingface.decoder_config import WRAPPER
from pipetrain.interop.huggingface.prompt_note import note_prompt
from pipetrain.interop.weight_mapping import select_tensors, unstack_weights
from pipetrain.runtime.tensors import TensorSource

_SETTINGS = "tokenizer_config.json"


def model_config(model: ExportModel, published: dict[str, Any], wrapped: bool) -> dict[str, Any]:
    """Return the published config, updated. A wrapper gives its text model's, unless `wrapped`."""
    ours, details = model.config.model, model.config.model.origin.huggingface
    assert details
    tie = {"tie_word_embeddings": ours.share_decoder_input_output_embed}
    changes = {"model_type": details.type, "attention_dropout": ours.attention_dropout, **tie}
    if details.attention_cap:  # transformers' default attention leaves the cap out.
        changes["attn_implementation"] = "eager"
    if published["model_type"] != WRAPPER:
        return published | changes
    text = (published.get("text_config") or {}) | changes
    text = {k: v for k, v in text.items() if k not in ("dtype", "torch_dtype", "_name_or_path")}
    if wrapped:
        return published | tie | {"text_config": text}
    return text | {"final_logit_softcapping": None}  # The wrapper does not apply this field.


def exported_tensors(model: ExportModel, wrapped: bool) -> TensorSource:
    """Return the weights under their names in transformers. A tied table is stored once."""
    weights = model.weights.without({f"model/{name}" for name in model.tie_owners})
    theirs = unstack_weights(weights, model.family.weight_names(), model.family.part_sizes())
    prefix = "language_model." if wrapped else ""
    return select_tensors(theirs, {prefix + name: name for name in theirs.specs})


def tokenizer_files(tokenizer: DecoderOnlyTokenizer) -> dict[str, bytes]:
    """Return the tokenizer's files, with a template whose date is fixed, and the prompt noted."""
    left_out = ("config.json", "generation_config.json", *TEMPLATE_FILES)
    files = {name: content for name, content in tokenizer.files if name not in left_out}
    settings = without_paths(json.loads(files.get(_SETTINGS, "{}")))
    # Without the model's own config beside it, AutoTokenizer goes by this.
    settings["tokenizer_class"] = type(tokenizer.library).__name__
    settings["padding_side"] = "left"  # A batch's prompts must all end where generation begins.
    settings.pop("processor_class", None)
    settings.pop("chat_template", None)
    if tokenizer.template:
        files["chat_template.jinja"] = pin_date(tokenizer.template).encode()
    return note_prompt(files | {_SETTINGS: as_json(settings)}, tokenizer)


def example_settings(model: ExportModel, kind: str) -> dict[str, Any]:
    """Return what `decoder_example.py` needs to build the prompt and to read the answer."""
    tokenizer, search = model.tokenizer, model.config.generation
    assert isinstance(tokenizer, DecoderOnlyTokenizer)
    vocabulary, (before, after) = tokenizer.vocabulary, tokenizer.instruction
    codes = dict(
        zip(("source_lang_code", "target_lang_code"), tokenizer.language_names, strict=True)
    )
    return {
        "format": kind,
        "before_source": before,
        "after_source": after,
        "language_codes": codes if takes_language_codes(tokenizer.template) else None,
        "template_length": model.family.template_length,
        "max_len_a": search.max_len_a,
        "max_len_b": search.max_len_b,
        "extends_limit": model.extends_limit,
        "longest_output": model.config.model.max_target_positions - 1,
        "end_ids": list(vocabulary.ends),
        "control_tokens": dict(sorted(tokenizer.control_tokens.items(), key=lambda item: item[1])),
    }
