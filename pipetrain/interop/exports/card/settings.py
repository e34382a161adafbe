"""The settings in a card. Each is listed by name, so a new key cannot bring a path in."""

from collections.abc import Iterable

from pipetrain.interop.exports.card.facts import ExportFacts
from pipetrain.interop.exports.card.markdown import fields, quoted, section
from pipetrain.schema import KEYS, Config, Tag
from pipetrain.schema.keys import Key

SEARCH_KEYS = [key for key in KEYS.values() if key.has(Tag.SEARCH)]

_ALWAYS = ("optimization.optimizer", "optimization.lr", "optimization.lr_scheduler")
_IF_SET = (
    *("optimization.warmup_updates", "optimization.weight_decay", "optimization.clip_norm"),
    *("optimization.label_smoothing", "optimization.rdrop_alpha", "model.dropout"),
    *("data.max_tokens", "data.batch_size", "model.lora_rank", "model.lora_alpha"),
    *("data.preference", "data.both_directions", "data.both_directions_epochs"),
    *("data.augment_case", "data.subword_dropout", "data.new_subwords", "data.trim_vocabulary"),
    *("common.bf16", "common.fp16", "common.seed"),
)
_IF_CHANGED = ("optimization.update_freq", "pipeline.data_parallel", "model.quantize")


def settings_section(facts: ExportFacts) -> str:
    model, tokenizer = facts.model, facts.model.tokenizer
    steps = {"Moses": tokenizer.uses_moses, "lower case": tokenizer.lowercases}
    steps[tokenizer.subword_method] = tokenizer.subword_method not in ("pretrained", "none")
    vocabulary = tokenizer.vocabulary
    sizes = dict.fromkeys(f"{side.size:,}" for side in (vocabulary.source, vocabulary.target))
    values = {
        "Architecture": _architecture(facts),
        "Vocabulary": f"{' and '.join(sizes)} tokens",
        "Preprocessing": ", ".join(step for step, is_taken in steps.items() if is_taken),
        "Source prefix": tokenizer.source_prefix and quoted(tokenizer.source_prefix),
        "Prompt": tokenizer.prompt and quoted(tokenizer.prompt),
        "Weights": _weights(facts),
        "Search": as_flags(SEARCH_KEYS, model.config),
        "Training": _training(facts),
    }
    return section("## Settings", fields(values))


def as_flags(keys: Iterable[Key], config: Config) -> str:
    """Return pipetrain's flags for these keys, as code."""
    return f"`{' '.join(key.as_flag(key.get(config)) for key in keys)}`"


def _architecture(facts: ExportFacts) -> str:
    family, kind = facts.model.family, facts.model.config.model.origin.model_type
    sides = ("encoder", "decoder") if family.has_encoder else ("decoder",)
    layers = " and ".join(f"{family.stack(side).layers} {side}" for side in sides)
    count = sum(spec.size for spec in facts.model.without_adapters().stored.specs.values())
    return f"`{kind or 'transformer'}` with {layers} layers, and {count:,} parameters"


def _weights(facts: ExportFacts) -> str:
    parts = [facts.quantization or "not quantised"]
    if facts.uses_ema:
        parts.append("the moving average of training")
    if facts.checkpoint.progress.averaged:
        parts.append("a mean of checkpoints")
    if facts.model.config.model.lora_rank:
        parts.append("LoRA adapters" if facts.format == "peft" else "LoRA adapters merged")
    return ", ".join(parts)


def _training(facts: ExportFacts) -> str:
    """Describe the last run. Of fairseq's, pipetrain reads only some settings."""
    if not facts.is_trained:
        return ""
    config, updates = facts.checkpoint.config, f"{facts.checkpoint.progress.num_updates:,} updates"
    if facts.checkpoint.is_from_fairseq:
        return f"{updates} in fairseq"
    names = [*_ALWAYS, *(name for name in _IF_SET if KEYS[name].get(config))]
    names += [name for name in _IF_CHANGED if KEYS[name].get(config) != KEYS[name].default]
    return f"{updates}, with {as_flags([KEYS[name] for name in names], config)}"
