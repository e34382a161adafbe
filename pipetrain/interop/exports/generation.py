"""The settings under which other tools search as we do."""

import logging
from collections.abc import Sequence
from typing import Any

from pipetrain.interop.exports.model import Model
from pipetrain.schema.pretrained import Pretrained

log = logging.getLogger(__name__)


def generation_config(model: Model, spare: Sequence[int] = ()) -> dict[str, Any]:
    """For `transformers`. The `spare` tokens have rows in its model and none in ours."""
    search, vocabulary, rules = model.config.generation, model.family.vocabulary, _rules(model)
    config: dict[str, Any] = {
        "decoder_start_token_id": vocabulary.start,
        "eos_token_id": vocabulary.end,
        "pad_token_id": vocabulary.pad,
        "num_beams": search.beam,
        "max_new_tokens": _steps(model),
    }
    if search.beam > 1:  # It refuses to save these beside a greedy search.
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
        "suppress_tokens": [*rules.banned, *spare],
        "renormalize_logits": rules.renormalizes or bool(spare),
        "sequence_bias": search.unkpen and [[[vocabulary.unknown], -search.unkpen]],
    }
    return config | {key: value for key, value in optional.items() if value}


def ctranslate2_options(model: Model, tokens: Sequence[str]) -> dict[str, Any]:
    """The arguments of `translate_batch`."""
    search, rules = model.config.generation, _rules(model)
    if search.unkpen:
        log.warning("CTranslate2 has no --unkpen, so its search goes without")
    return {
        "beam_size": search.beam,
        "length_penalty": search.lenpen,
        # It stops when so many beams' worth have ended. transformers goes on while it has hope.
        "patience": 1 if rules.early_stopping == "true" or search.beam == 1 else 2,
        "max_input_length": model.config.model.max_source_positions,
        # It never forces an end.
        "max_decoding_length": _steps(model) - rules.forces_end,
        "min_decoding_length": search.min_len,
        "no_repeat_ngram_size": search.no_repeat_ngram_size,
        "suppress_sequences": [[tokens[token]] for token in rules.banned],
    }


def _rules(model: Model) -> Pretrained:
    """fairseq's are these, in the terms of `transformers`."""
    banned = [model.family.vocabulary.pad]
    return model.details or Pretrained("", early_stopping="true", forces_end=True, banned=banned)


def _steps(model: Model) -> int:
    """fairseq's limit does not count the end token."""
    return max(1, model.length_limit + (model.details is None))
