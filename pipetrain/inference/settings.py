"""The settings of decoding: which keys they are, and where their values come from."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace

from pipetrain.errors import UserError
from pipetrain.schema import KEYS, SEARCH_KEYS, Config, DataConfig, GenerationConfig
from pipetrain.schema.generation import SAMPLING_KEYS
from pipetrain.schema.rules import check_tuning
from pipetrain.schema.training_text import TextFacts


def keys_of(*names: str) -> frozenset[str]:
    """Each name is a key or a section."""
    return frozenset(key.name for key in KEYS.values() if key.name in names or key.section in names)


TEXT = keys_of(
    *("data.source_lang", "data.target_lang", "data.tokenizer"),
    *("data.bpe", "data.bpe_codes", "data.sentencepiece_model"),
)
RUNNING = TEXT | keys_of(
    *("pipeline.balance", "pipeline.devices", "pipeline.share_devices"),
    *("pipeline.backend", "pipeline.data_parallel", "pipeline.timeout"),
    *("common.cpu", "common.bf16", "common.fp16", "common.tf32"),
    *("data.source_prefix", "data.lang_codes", "data.columns", "common.log_file"),
    *("data.path", "data.max_tokens", "data.batch_size", "model.factory"),
    "generation.use_ema",
)
"""Whatever a model is used for."""
SEARCH = keys_of(*(f"generation.{key}" for key in SEARCH_KEYS))
SAMPLING = keys_of(*(f"generation.{key}" for key in SAMPLING_KEYS))
TRANSLATING = (
    RUNNING
    | SEARCH
    | SAMPLING
    | keys_of("common.seed", "generation.remove_bpe", "generation.detok")
)
TRANSLATING_LINES = TRANSLATING | {"generation.split_sentences"}
_LENGTH_LIMIT = ("max_len_a", "max_len_b")
_SUMMARY_SIDES = {"summary", "summaries", "sum", "abstract", "highlights", "title", "headline"}
_LONG_MINIMUM = 10  # No translator needs so high a --min-len.


def with_stored(
    config: Config, given: Collection[str], members: Sequence[Config], as_trained: bool = True
) -> Config:
    """With the first member's model, within the lengths that all of them take.

    Keys that were not `given` are that member's too. Without `as_trained`, only a pretrained model
    brings its way of decoding.
    """
    stored, found = members[0], copy.deepcopy(config)
    positions = {
        key: min(
            getattr(some.model, key) for some in [*members, *[config] * (f"model.{key}" in given)]
        )
        for key in ("max_source_positions", "max_target_positions")
    }
    found.model = replace(stored.model, **positions)
    found.common.frozen_bf16, found.data.add_tokens = False, None
    found.optimization = replace(stored.optimization, store_ema=False)
    found.data.source_lang = source_language(found.data, stored.data)
    if "data.truncate_source" not in given:
        found.data.truncate_source = stored.data.truncate_source
    for key, value in vars(stored.generation).items():
        if f"generation.{key}" not in given and (as_trained or stored.model.pretrained):
            setattr(found.generation, key, value)
    facts = TextFacts.parse(stored.generation.training_text)
    if facts and facts.set_length_limit and _gives_limit(given):
        for key in _LENGTH_LIMIT:  # --max-len-b 20 alone means 20 tokens.
            setattr(found.generation, key, getattr(config.generation, key))
    if not facts and _seems_to_summarise(stored):
        facts = TextFacts(kind="summaries")
    found.generation.training_text = facts.to_json() if facts else None
    for member in members:
        check_tuning(replace(found, model=member.model))
    _check_search(found.generation, "generation.beam" in given)
    return found


def may_extend_limit(generation: GenerationConfig, given: Collection[str]) -> bool:
    """Return whether the length limit was neither chosen for this model nor measured."""
    is_default = all(
        getattr(generation, key) == getattr(GenerationConfig, key) for key in _LENGTH_LIMIT
    )
    return not _gives_limit(given) and (is_default or generation.training_text is None)


def asked_for_ema(config: Config, given: Collection[str]) -> bool | None:
    return config.generation.use_ema if "generation.use_ema" in given else None


def source_language(asked: DataConfig, trained: DataConfig) -> str | None:
    """With -t alone, that of the first corpus that the run had into that language."""
    if asked.source_lang or not asked.target_lang:
        return asked.source_lang
    for corpus in trained.corpora or ():
        if (corpus.get("target_lang") or trained.target_lang) == asked.target_lang:
            return corpus.get("source_lang") or trained.source_lang
    return None


def _gives_limit(given: Collection[str]) -> bool:
    return any(f"generation.{key}" in given for key in _LENGTH_LIMIT)


def _seems_to_summarise(stored: Config) -> bool:
    """Go by the settings of a model whose training text was never measured."""
    return (
        stored.data.truncate_source
        or stored.generation.min_len >= _LONG_MINIMUM
        or (stored.data.target_lang or "").lower() in _SUMMARY_SIDES
    )


def _check_search(generation: GenerationConfig, beam_is_given: bool) -> None:
    beam, nbest = generation.beam, generation.nbest
    narrowing = {"topk": generation.sampling_topk, "topp": generation.sampling_topp}
    for name, value in narrowing.items():
        if value > 0 and not generation.sampling:
            raise UserError(f"--sampling-{name} narrows what is drawn from. Add --sampling.")
    if generation.sampling and beam_is_given and beam not in (1, nbest):
        raise UserError(
            f"--sampling draws each hypothesis by itself, so --beam {beam} has no part in it. "
            f"Give --beam 1 for one sample, or --nbest {beam} for {beam}."
        )
    if not generation.sampling and nbest > beam:
        raise UserError(
            f"--nbest is {nbest}, but a beam of {beam} finds only {beam}. Give --beam {nbest}."
        )
    if generation.sampling:
        generation.beam = nbest
