"""The settings of decoding: which keys they are, and where their values come from."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from pipetrain.errors import UserError
from pipetrain.schema import (
    KEYS,
    Config,
    DataConfig,
    GenerationConfig,
    Tag,
    keys_with,
    with_settings,
)
from pipetrain.schema.inheritance import Purpose, inherited_settings
from pipetrain.schema.rules import check_tuning
from pipetrain.schema.training_text import TextFacts

TRANSLATION_KEYS = keys_with(Tag.TEXT | Tag.INFERENCE | Tag.SEARCH | Tag.SAMPLING) | {
    "common.seed",
    "generation.remove_bpe",
    "generation.detok",
}
"""The keys that every way of translating takes."""
LINE_TRANSLATION_KEYS = TRANSLATION_KEYS | {"generation.split_sentences"}
"""The keys for translating raw lines, which may hold several sentences."""
_LENGTH_LIMIT = keys_with(Tag.OUTPUT_LENGTH)
_SUMMARY_SIDES = {"summary", "summaries", "sum", "abstract", "highlights", "title", "headline"}
_LONG_MINIMUM = 10  # No translator needs so high a --min-len.


def decoding_config(
    config: Config, given: Collection[str], members: Sequence[Config], as_trained: bool
) -> Config:
    """Return the config for decoding with these stored models, which form an ensemble if several.

    The model, and the keys that were not `given`, are the first member's. Without `as_trained`,
    only a Hugging Face model brings its way of decoding.
    """
    stored = members[0]
    facts = TextFacts.parse(stored.generation.training_text)
    if facts and facts.set_length_limit and _LENGTH_LIMIT.intersection(given):
        given = {*given, *_LENGTH_LIMIT}  # --max-len-b 20 alone means 20 tokens.
    if config.generation.mbr:
        given = {*given, "generation.sampling"}  # --mbr has switched it on.
    if not facts and _seems_to_summarise(stored):
        facts = TextFacts(kind="summaries")
    purpose = Purpose.DECODE if as_trained else Purpose.GENERATE
    settings = inherited_settings(stored, given, purpose) | {
        "common.frozen_bf16": False,
        "data.add_tokens": None,
        "data.source_lang": source_language(config.data, stored.data),
        "optimization.store_ema": False,
        "generation.training_text": facts.to_json() if facts else None,
    }
    for name in keys_with(Tag.MAX_POSITIONS):  # A sentence must fit every member.
        limiting = [*members, config] if name in given else members
        settings[name] = min(map(KEYS[name].get, limiting))
    config = replace(config, model=stored.model, optimization=stored.optimization)
    config = with_settings(config, settings)

    for member in members:
        check_tuning(replace(config, model=member.model))
    _check_search(config.generation, "generation.beam" in given)
    if config.generation.sampling:
        config.generation.beam = 1 if config.generation.mbr else config.generation.nbest
    return config


def may_extend_length_limit(generation: GenerationConfig, given: Collection[str]) -> bool:
    """Return whether the length limit was neither chosen for this model nor measured."""
    keys = [KEYS[name] for name in _LENGTH_LIMIT]
    is_default = all(getattr(generation, key.field) == key.default for key in keys)
    return _LENGTH_LIMIT.isdisjoint(given) and (is_default or generation.training_text is None)


def given_use_ema(config: Config, given: Collection[str]) -> bool | None:
    """Return the value of --use-ema, or None if the command leaves the choice to the model."""
    return config.generation.use_ema if "generation.use_ema" in given else None


def given_quantize(config: Config, given: Collection[str]) -> str | None:
    """Return the value of --quantize, or None if the command leaves the choice to the model."""
    return config.model.quantize if "model.quantize" in given else None


def source_language(asked: DataConfig, trained: DataConfig) -> str | None:
    """Return -s. With -t alone, return the source of the run's first corpus into that language."""
    if asked.source_lang or not asked.target_lang:
        return asked.source_lang
    for corpus in trained.corpora or ():
        if (corpus.get("target_lang") or trained.target_lang) == asked.target_lang:
            return corpus.get("source_lang") or trained.source_lang
    return None


def _seems_to_summarise(stored: Config) -> bool:
    """Guess from its settings whether a model with unmeasured training text is a summariser."""
    return (
        stored.data.truncate_source
        or stored.generation.min_len >= _LONG_MINIMUM
        or (stored.data.target_lang or "").lower() in _SUMMARY_SIDES
    )


def _check_search(generation: GenerationConfig, beam_is_given: bool) -> None:
    """Refuse settings of beam search and of sampling that contradict each other."""
    beam, nbest = generation.beam, generation.nbest
    narrowing = {"topk": generation.sampling_topk, "topp": generation.sampling_topp}
    for name, value in narrowing.items():
        if value > 0 and not generation.sampling:
            raise UserError(
                f"--sampling-{name} narrows what is drawn from. Add --sampling or --mbr N."
            )
    if generation.mbr and beam_is_given and beam != 1:
        raise UserError(
            f"--mbr chooses among samples, so --beam {beam} has no part in it. Leave one out."
        )
    if 0 < generation.mbr < nbest:
        raise UserError(
            f"--nbest is {nbest}, but --mbr draws only {generation.mbr}. Give at least "
            f"--mbr {nbest}."
        )
    if generation.sampling and beam_is_given and beam not in (1, nbest):
        raise UserError(
            f"--sampling draws each hypothesis by itself, so --beam {beam} has no part in it. "
            f"Give --beam 1 for one sample, or --nbest {beam} for {beam}."
        )
    if not generation.sampling and nbest > beam:
        raise UserError(
            f"--nbest is {nbest}, but a beam of {beam} finds only {beam}. Give --beam {nbest}."
        )
