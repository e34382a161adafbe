"""The settings under which other tools search as we do."""

import logging
from collections.abc import Sequence
from typing import Any

from pipetrain.interop.exports.model import ExportModel
from pipetrain.schema.origin import HuggingFaceDetails

log = logging.getLogger(__name__)


def generation_config(model: ExportModel, spare: Sequence[int]) -> dict[str, Any]:
    """Return generation_config.json. The `spare` tokens have rows only in the exported model."""
    search, vocabulary = model.config.generation, model.family.vocabulary
    rules = _search_rules(model)
    start = "decoder_start_token_id" if model.family.has_encoder else "bos_token_id"
    config: dict[str, Any] = {
        start: vocabulary.start,
        "eos_token_id": list(vocabulary.ends) if vocabulary.other_ends else vocabulary.end,
        "pad_token_id": vocabulary.pad,
        "num_beams": search.beam,
        "max_new_tokens": _max_new_tokens(model),
    }
    if search.beam > 1:  # transformers refuses to save these beside a greedy search.
        config["length_penalty"] = search.lenpen
        stopping = {"true": True, "false": False}
        config["early_stopping"] = stopping.get(rules.early_stopping, rules.early_stopping)
    if vocabulary.first is not None:
        config["forced_bos_token_id"] = vocabulary.first
    if rules.forces_end:
        config["forced_eos_token_id"] = vocabulary.end
    optional = {
        "min_new_tokens": search.min_len,
        "no_repeat_ngram_size": search.no_repeat_ngram_size,
        "repetition_penalty": search.repetition_penalty != 1 and search.repetition_penalty,
        "suppress_tokens": [*rules.banned, *spare],
        "renormalize_logits": rules.renormalizes or bool(spare),
        "sequence_bias": _unkpen(model) and [[[vocabulary.unknown], -search.unkpen]],
    }
    return config | {key: value for key, value in optional.items() if value}


def ctranslate2_options(model: ExportModel, tokens: Sequence[str]) -> dict[str, Any]:
    """Return the keyword arguments of CTranslate2's `translate_batch`."""
    return _ctranslate2_search(model, tokens) | {
        "max_input_length": model.config.model.max_source_positions,
        # CTranslate2 never forces an end token.
        "max_decoding_length": _max_new_tokens(model) - _search_rules(model).forces_end,
        "min_decoding_length": model.config.generation.min_len,
    }


def generator_options(model: ExportModel, tokens: Sequence[str]) -> dict[str, Any]:
    """Return the keyword arguments of CTranslate2's `generate_batch`."""
    search = model.config.generation
    # Its penalties see the prompt only as a part of the result, which would upset a beam's lengths.
    reads_prompt = bool(search.no_repeat_ngram_size) or search.repetition_penalty != 1
    if reads_prompt and search.beam > 1:
        log.warning(
            "CTranslate2's beam search does not penalise repeats of the prompt, so its results "
            "will differ. They do not with --beam 1, or with --repetition-penalty 1 and "
            "--no-repeat-ngram-size 0."
        )
    return _ctranslate2_search(model, tokens) | {
        "end_token": [tokens[token] for token in model.family.vocabulary.ends],
        "include_prompt_in_result": reads_prompt and search.beam == 1,
        "max_length": _max_new_tokens(model),
        "min_length": search.min_len,
    }


def _ctranslate2_search(model: ExportModel, tokens: Sequence[str]) -> dict[str, Any]:
    """Return the arguments that CTranslate2's translators and generators have in common."""
    search, rules = model.config.generation, _search_rules(model)
    if _unkpen(model):
        log.warning("CTranslate2 has no --unkpen, so its search goes without")
    return {
        "beam_size": search.beam,
        "length_penalty": search.lenpen,
        # CTranslate2 stops once so many beams' worth have ended; transformers may go on longer.
        "patience": 1 if rules.early_stopping == "true" or search.beam == 1 else 2,
        "no_repeat_ngram_size": search.no_repeat_ngram_size,
        "repetition_penalty": search.repetition_penalty,
        "suppress_sequences": [[tokens[token]] for token in rules.banned],
    }


def _unkpen(model: ExportModel) -> float:
    """Return --unkpen, which does nothing if the vocabulary has no unknown token."""
    return 0.0 if model.family.vocabulary.unknown is None else model.config.generation.unkpen


def _search_rules(model: ExportModel) -> HuggingFaceDetails:
    """Return the rules of the model's search. Our own models follow fairseq's."""
    banned = [model.family.vocabulary.pad]
    fairseq_rules = HuggingFaceDetails("", early_stopping="true", forces_end=True, banned=banned)
    return model.config.model.origin.huggingface or fairseq_rules


def _max_new_tokens(model: ExportModel) -> int:
    """Return the most tokens to generate, with the end token, which fairseq's limit leaves out."""
    end_token = 0 if model.config.model.origin.is_huggingface else 1
    return max(1, model.max_output_length + end_token)
