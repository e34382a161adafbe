"""The default recipe: settings for the corpus and the device, beneath all that a command names.

The values are in configs/default. This file picks one of those configs and fits it to the run.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from pipetrain.config.compose import ConfigRequest
from pipetrain.config.files import PACKAGED_DIR, read_config
from pipetrain.config.values import parse_value
from pipetrain.data.size import CorpusSize
from pipetrain.schema import KEYS, Config, ModelConfig, Tag, keys_with
from pipetrain.schema.metrics import deciding_score
from pipetrain.schema.rules import unused_keys

Settings = dict[str, Any]  # Dotted keys to parsed values.


class _Tier(NamedTuple):
    """One config in configs/default, and the sizes of corpus that it is for."""

    name: str
    characters: float
    """The size of text, in both languages together, that the recipe's --max-epoch is for."""
    max_on_cpu: float
    """The largest text, in characters, that gets this recipe on a CPU."""
    max_on_gpu: float
    exponent: float = 0.5
    """The epochs fall with this power of the size."""


_TIERS = (
    _Tier("tiny", 5.2e5, 1.4e6, 1.4e6),
    _Tier("small", 3.8e6, 2e7, 1e7),
    _Tier("medium", 3e7, math.inf, 2e8),
    _Tier("base", 1e9, math.inf, math.inf),
)
_FINETUNE = _Tier("finetune", 6.5e4, math.inf, math.inf, exponent=0.25)
_FINETUNE_DECODER_ONLY = _FINETUNE._replace(name="finetune_decoder_only", characters=2e5)

_CHARACTERS_PER_TOKEN = 7  # Characters of both languages, per padded token of a batch.
_PROMPT_TOKENS = 30  # What an instruction and a chat template usually add to a source.
_LARGE_FINETUNING_CORPUS = 1e7  # Characters. Below it, small batches give enough updates.
_LARGE_DECODER_ONLY_CORPUS = 1e8  # Such a model has larger batches, and fewer epochs.
_MAX_EPOCHS = 100
_VALIDATIONS = 4  # In a run.
_MAX_VALIDATION_GAP = 5000  # Updates.

_MODEL_SIZE_KEYS = {
    "model.arch",
    "model.encoder_layers",
    "model.decoder_layers",
    "model.encoder_embed_dim",
}
# The regularisers were tuned for the recipe's model, and make no sense without dropout.
_REGULARISERS = ("model.attention_dropout", "model.activation_dropout", "optimization.rdrop_alpha")
_RATE_KEYS = {"optimization.optimizer", "optimization.lr", "optimization.lr_scheduler"}


@dataclass(frozen=True)
class DeviceTraits:
    """What the default recipe needs to know of the device that trains."""

    is_gpu: bool = False
    bf16_from_width: float = math.inf
    """The width of the narrowest model that the device trains faster in bf16."""


@dataclass(frozen=True)
class DefaultRecipe:
    """The settings that were chosen for a run, and the name of the config that they came from."""

    name: str
    settings: Settings


def has_own_recipe(request: ConfigRequest) -> bool:
    """Return whether the config file chooses the model's sizes or the rate."""
    return any((_MODEL_SIZE_KEYS | _RATE_KEYS) & layer.keys() for layer in request.from_file)


@cache
def recipe_keys() -> frozenset[str]:
    """Return the keys that a default recipe's config may set."""
    names = ("common", "tiny", "small", _FINETUNE.name)
    return frozenset(key for name in names for key in _read_recipe(name))


def default_recipe(
    request: ConfigRequest, size: CorpusSize, device: DeviceTraits, base: ModelConfig | None = None
) -> DefaultRecipe:
    """Choose the settings that `request` leaves open. `base` is the model to fine-tune."""
    tier = _FINETUNE if base else _tier_for(size, device)
    if base and base.origin.is_decoder_only:
        tier, prompts = _FINETUNE_DECODER_ONLY, size.pairs * _PROMPT_TOKENS * _CHARACTERS_PER_TOKEN
        size = replace(size, characters=size.characters + prompts)
    settings = _read_recipe("common") | _read_recipe(tier.name)
    given = request.given | request.architecture_keys
    if tier is _FINETUNE_DECODER_ONLY and device.is_gpu:
        settings["pipeline.chunks"] = "auto"  # Even on one GPU, a batch is then cut until it fits.
    large = (
        _LARGE_DECODER_ONLY_CORPUS if tier is _FINETUNE_DECODER_ONLY else _LARGE_FINETUNING_CORPUS
    )
    if base and device.is_gpu and size.characters > large:
        settings["data.max_tokens"] *= 4
    if "data.batch_size" in given:
        del settings["data.max_tokens"]

    # The rates that people know for an architecture, or for sizes of their own, are Adam's.
    if "model.arch" in given or ("optimization.lr" in given and given & _MODEL_SIZE_KEYS):
        settings["optimization.optimizer"] = "adam"
        settings.pop("optimization.weight_decay", None)

    _fit_augmenting(settings, request.draft(), given, size, is_finetuning=base is not None)
    if request.draft().data.preference:
        _fit_to_preference(settings, size, is_finetuning=base is not None)
    if base:
        _fit_to_base(settings, request.draft(settings), base)
    else:
        _fit_model(settings, request.draft(settings), given, size)
    _fit_run_length(settings, request.draft(settings), given, size, tier)
    config = request.draft(settings)
    _fit_validation(settings, config, given, size)
    width = (base or config.model).encoder_embed_dim
    if width >= device.bf16_from_width and not config.common.fp16:
        settings["common.bf16"] = True

    unused = unused_keys(config.optimization)
    skipped = given | {key.name for keys in unused.values() for key in keys}
    return DefaultRecipe(
        tier.name, {key: value for key, value in settings.items() if key not in skipped}
    )


def default_max_update(size: CorpusSize) -> Settings:
    """Return a --max-update for a config whose rate decays, but which names no end.

    The run takes just under three epochs of Multi30k. A smaller corpus gets more epochs.
    """
    share = max(size.pairs / 29_000, size.characters / 5e6)
    return {"optimization.max_update": max(100, round(720 * max(share, math.sqrt(share))))}


def _read_recipe(name: str) -> Settings:
    """Return the parsed settings of configs/default/NAME.yaml."""
    _, settings = read_config(PACKAGED_DIR / "default" / f"{name}.yaml")
    return {key: parse_value(KEYS[key], value) for key, value in settings.items()}


def _tier_for(size: CorpusSize, device: DeviceTraits) -> _Tier:
    """Return the smallest tier that takes a corpus of this size."""
    return next(
        tier
        for tier in _TIERS
        if size.characters <= (tier.max_on_gpu if device.is_gpu else tier.max_on_cpu)
    )


def _fit_model(
    settings: Settings, config: Config, given: Collection[str], size: CorpusSize
) -> None:
    """Make the recipe's model and rate agree with the data, and with the sizes that are given."""
    model, data = config.model, config.data
    if size.is_prepared or data.sentencepiece_model or data.bpe_codes or data.bpe == "none":
        del settings["data.vocab_size"]
    else:
        if data.augment_case:  # Each subword with twins in the other cases takes about two entries.
            twinned = settings["data.vocab_size"] * size.cased_share
            settings["data.vocab_size"] += 200 * round(twinned / 200)
        # Chinese has thousands of characters, and each takes an entry.
        settings["data.vocab_size"] += 1000 * round(size.alphabet / 1000)
    can_share = size.shares_dictionary and model.encoder_embed_dim == model.decoder_embed_dim
    if not can_share or "model.share_decoder_input_output_embed" in given:
        del settings["model.share_all_embeddings"]
        settings["model.share_decoder_input_output_embed"] = True
    if not model.dropout or _MODEL_SIZE_KEYS.intersection(given):
        for key in _REGULARISERS:
            settings.pop(key, None)
    for side in ("encoder", "decoder"):
        heads = f"model.{side}_attention_heads"
        settings[heads] = math.gcd(settings[heads], getattr(model, f"{side}_embed_dim"))

    rate = settings["optimization.lr"]
    rate *= min(1, math.sqrt(settings["model.encoder_embed_dim"] / model.encoder_embed_dim))
    if config.optimization.optimizer != "muon":
        rate /= 3
    if not (model.encoder_normalize_before and model.decoder_normalize_before):
        rate /= 3  # Post-norm layers diverge at rates that pre-norm layers take.
        settings["optimization.warmup_updates"] *= 4
    settings["optimization.lr"] = _round_rate(rate)


def _fit_augmenting(
    settings: Settings,
    config: Config,
    given: Collection[str],
    size: CorpusSize,
    is_finetuning: bool,
) -> None:
    """Leave out the augmentations that the data rules out. A base model may rule out more."""
    data = config.data
    # Capitals are worth their time only in a vocabulary that the recipe gives twins for them.
    brings_vocabulary = size.is_prepared or data.sentencepiece_model or data.bpe_codes
    is_chosen = "data.vocab_size" in given or data.bpe not in (None, "sentencepiece")
    gets_twins = size.cased_share and not (brings_vocabulary or is_chosen)
    if data.preference or not (gets_twins or is_finetuning):
        settings.pop("data.augment_case", None)
    if data.preference or data.bpe == "none" or not (size.has_subword_model or is_finetuning):
        settings.pop("data.subword_dropout", None)


def _fit_to_preference(settings: Settings, size: CorpusSize, is_finetuning: bool) -> None:
    """Leave out the regularisers, and move a trained model less far than fine-tuning does."""
    for key in (
        *keys_with(Tag.DROPOUT),
        "optimization.label_smoothing",
        "optimization.rdrop_alpha",
    ):
        settings.pop(key, None)
    if not is_finetuning:
        return
    settings["optimization.lr"] /= 10
    settings["optimization.max_epoch"] /= 3
    # BLEU may fall while a model learns what is preferred, so it must not pick the first weights.
    if size.validates_preference:
        settings["checkpoint.best_checkpoint_metric"] = "loss"
    else:
        del settings["validation.validate_first"]


def _fit_to_base(settings: Settings, config: Config, base: ModelConfig) -> None:
    """Scale the rate for fine-tuning: down for a wide model, and up for T5 and for adapters."""
    rate = settings["optimization.lr"] * 512 / max(base.encoder_embed_dim, 128)
    if base.origin.is_t5:
        rate *= 5  # T5's weights are large.
    if config.model.lora_rank:
        rate *= 10 if base.origin.is_decoder_only else 4  # Adapters start from zero.
    settings["optimization.lr"] = _round_rate(min(rate, 2e-3))


def _fit_run_length(
    settings: Settings, config: Config, given: Collection[str], size: CorpusSize, tier: _Tier
) -> None:
    """Give the run an end. More text gets fewer epochs, and more updates."""
    limits = config.optimization
    scale = (tier.characters / max(size.characters, 1)) ** tier.exponent
    epochs = settings["optimization.max_epoch"] * scale
    settings["optimization.max_epoch"] = min(
        max(1, round(_epochs_for_passes(config, size, epochs))), _MAX_EPOCHS
    )
    if switch := config.data.both_directions_epochs:  # A quarter of the epochs is for one way.
        least = math.ceil(switch * 4 / 3)
        settings["optimization.max_epoch"] = max(settings["optimization.max_epoch"], least)

    if "optimization.warmup_updates" in given:  # The run must not end in its warm-up.
        passes = 2 * (limits.warmup_updates or 0) / _updates_per_epoch(config, size)
        least = math.ceil(_epochs_for_passes(config, size, passes))
        settings["optimization.max_epoch"] = max(settings["optimization.max_epoch"], least)

    if limits.uses_relative_step:
        del settings["optimization.lr_scheduler"]
    stops_otherwise = config.validation.patience > 0 or limits.stop_time_hours
    decays = replace(limits, max_update=0, max_epoch=0).schedule_lacks_end
    if "optimization.max_update" in given or (stops_otherwise and not decays):
        del settings["optimization.max_epoch"]
    if "optimization.max_epoch" in given:
        max_epoch = limits.max_epoch
    else:
        max_epoch = settings.get("optimization.max_epoch", 0)

    passes = _passes_in_epochs(config, size, max_epoch)
    updates = limits.max_update or round(passes * _updates_per_epoch(config, size))
    if updates:
        least = int(limits.lr_scheduler == "inverse_sqrt")
        warmup = min(settings["optimization.warmup_updates"], updates // 10)
        settings["optimization.warmup_updates"] = max(least, warmup)
    elif limits.lr_scheduler == "inverse_sqrt":
        del settings["optimization.warmup_updates"]  # It also sets how fast that rate falls.
    elif decays and "optimization.lr_scheduler" in settings:  # The command asks for no end.
        settings["optimization.lr_scheduler"] = "inverse_sqrt"


def _fit_validation(
    settings: Settings, config: Config, given: Collection[str], size: CorpusSize
) -> None:
    """Validate and save a few times in a run, since either may take longer than an epoch."""
    validation, saving, limits = config.validation, config.checkpoint, config.optimization
    if not validation.eval_bleu:
        del settings["checkpoint.best_checkpoint_metric"]
    elif validation.metrics and settings["checkpoint.best_checkpoint_metric"] == "bleu":
        settings["checkpoint.best_checkpoint_metric"] = deciding_score(validation.metrics)
    # The first weights know no reverse direction, however well they score in the forward one.
    keeps_reverse = config.data.both_directions and not config.data.both_directions_epochs
    if validation.disable_validation or validation.validate_after_updates or keeps_reverse:
        settings.pop("validation.validate_first", None)
    keeps_epochs = saving.keep_last_epochs > 0 or not saving.no_epoch_checkpoints
    if keeps_epochs:
        del settings["checkpoint.no_epoch_checkpoints"]

    per_epoch = _updates_per_epoch(config, size)
    if per_epoch > _MAX_VALIDATION_GAP:
        settings["validation.validate_interval_updates"] = _MAX_VALIDATION_GAP
    counts_validations = validation.patience > 0 or limits.lr_scheduler == "reduce_lr_on_plateau"
    epochs = limits.max_epoch
    if limits.max_update:
        epochs = int(_epochs_for_passes(config, size, limits.max_update / per_epoch))
    interval = min(math.ceil(epochs / _VALIDATIONS), _MAX_VALIDATION_GAP // per_epoch)
    if interval > 1 and not counts_validations:
        settings["validation.validate_interval"] = interval
        if not keeps_epochs:
            settings["checkpoint.save_interval"] = interval


def _updates_per_epoch(config: Config, size: CorpusSize) -> int:
    """Estimate the updates in an epoch from the size of the text, before it is tokenised."""
    data = config.data
    by_tokens = size.characters / _CHARACTERS_PER_TOKEN / (data.max_tokens or math.inf)
    if data.preference:  # A pair is read twice, once with each translation.
        by_tokens *= 2
    batches = max(by_tokens, size.pairs / (data.batch_size or math.inf))
    per_update = config.optimization.update_freq[-1] * config.pipeline.data_parallel
    return max(1, math.ceil(batches / per_update))


def _passes_in_epochs(config: Config, size: CorpusSize, epochs: int) -> float:
    """Count passes over all pairs. An epoch after --both-directions-epochs is less than one."""
    whole = min(epochs, config.data.both_directions_epochs or epochs)
    return whole + (epochs - whole) * size.forward_share


def _epochs_for_passes(config: Config, size: CorpusSize, passes: float) -> float:
    """Return the epochs that come to so many passes over all pairs."""
    whole = min(passes, config.data.both_directions_epochs or passes)
    return whole + (passes - whole) / size.forward_share


def _round_rate(rate: float) -> float:
    """Round a learning rate to two significant digits."""
    return float(f"{rate:.2g}")
