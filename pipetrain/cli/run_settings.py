"""Where the settings of `train` and `plan` come from when the command does not name them.

- A run that is resumed or restored takes them from its checkpoint.
- A command that fairseq-train would take gets fairseq's defaults.
- A config with a recipe of its own gets the plain defaults of the keys.
- Any other command gets the default recipe.
"""

import json
import logging
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipetrain.config import ConfigRequest
from pipetrain.config.recipe import DeviceTraits, default_max_update, default_recipe, has_own_recipe
from pipetrain.config.resuming import resumed_settings, update_freq_for_replicas
from pipetrain.data.augmenting.support import with_possible_augmenting
from pipetrain.data.opening import read_tokenizer
from pipetrain.data.size import CorpusSize, monolingual_size, training_size
from pipetrain.errors import UserError
from pipetrain.schema import KEYS, CheckpointConfig, Config, DataConfig, Tag, keys_with
from pipetrain.schema.rules import AUGMENTING_KEYS
from pipetrain.system.environment import is_first_rank, launched_world_size
from pipetrain.system.quiet import without_logging

if TYPE_CHECKING:
    from pipetrain.checkpoints.format import Checkpoint

log = logging.getLogger(__name__)

_FAIRSEQ_LAST = "checkpoint_last.pt"
# Known corpora are sized before they are fetched.
_KNOWN_SIZES = {
    "synthetic": CorpusSize(20_000, 1_600_000, True, False),
    "multi30k": CorpusSize(29_000, 3_800_000, True, False),
    "iwslt14": CorpusSize(160_239, 33_000_000, False, True),
}
_USUAL_SIZE = _KNOWN_SIZES["multi30k"]


@dataclass(frozen=True)
class RunSettings:
    """A run's complete config, with what was chosen for it and why."""

    config: Config
    summary: str = ""
    """A line for the log that says what was chosen."""
    placement: dict[str, Any] = field(default_factory=dict)
    """The placement keys that were chosen, which each rank needs before the ranks meet."""
    problem: UserError | None = None
    """The error that kept the corpus or the base model unread, and made the choice a guess."""
    as_fairseq: bool = False
    """The run takes fairseq's defaults, and validates as fairseq does."""

    def announce(self) -> None:
        """Log what was chosen."""
        if self.problem:
            log.warning(f"these settings are a guess, since {self.problem}")
        if self.summary:
            log.info(self.summary)

    @property
    def placement_overrides(self) -> list[str]:
        """Return the chosen placement as key=value arguments for other ranks."""
        return [f"{key}={json.dumps(value)}" for key, value in self.placement.items()]


def run_settings(
    request: ConfigRequest, fairseq_flags: Collection[str] = (), writes: bool = True
) -> RunSettings:
    """Complete `request` from the source of defaults that the module's docstring lists for it.

    `fairseq_flags` are the typed flags that have no key, such as --criterion. A command that
    `writes` nothing looks for a run only in a folder that it names.
    """
    asked, given = request.draft(), request.given
    has_essentials = _names_fairseq_essentials(request)
    as_fairseq = has_essentials and asked.optimization.optimizer != "muon"
    replicas = _fairseq_replicas(asked, given, fairseq_flags) if as_fairseq else {}
    if (writes or "checkpoint.save_dir" in given) and (stored := _latest_checkpoint(asked)):
        resumed = _settings_for_resuming(
            request, stored, is_same_folder=True, fairseq_replicas=replicas
        )
        return replace(resumed, as_fairseq=as_fairseq)
    if as_fairseq or _resumes_fairseq_run(asked):
        summary = f"as in fairseq, every device trains: {_as_flags(replicas)}" if replicas else ""
        return RunSettings(request.config(replicas), summary, replicas, as_fairseq=True)
    if asked.checkpoint.restore_file and (stored := _try_open(asked.checkpoint.restore_file)):
        return _settings_for_resuming(request, stored, is_same_folder=False, fairseq_replicas={})
    if not (has_essentials or has_own_recipe(request) or asked.model.origin.is_custom):
        return _settings_from_recipe(request, asked)
    if not asked.optimization.schedule_lacks_end:
        return RunSettings(request.config())
    size, problem = _measure_corpus(asked.data)
    end = default_max_update(size)
    summary = f"for {size.pairs:,} pairs: {_as_flags(end)}"
    return RunSettings(request.config(end), summary, problem=problem)


def _names_fairseq_essentials(request: ConfigRequest) -> bool:
    """Return whether the flags name an architecture, an optimiser and a batch size."""
    typed = {key: value for layer in request.typed for key, value in layer.items()}
    return (
        request.file is None
        and "model.arch" in typed
        and "optimization.optimizer" in typed
        and bool(typed.get("data.max_tokens") or typed.get("data.batch_size"))
    )


def _resumes_fairseq_run(asked: Config) -> bool:
    """Return whether --save-dir or --restore-file holds a checkpoint of fairseq's."""
    restored, folder = asked.checkpoint.restore_file or "", Path(asked.checkpoint.save_dir)
    return any(folder.glob(_FAIRSEQ_LAST)) or (restored.endswith(".pt") and _exists(restored))


def _fairseq_replicas(
    asked: Config, given: Collection[str], fairseq_flags: Collection[str]
) -> dict[str, Any]:
    """Return the --data-parallel at which every GPU or rank trains, as is fairseq's default."""
    from pipetrain.backends.selection import count_gpus

    pipeline = asked.pipeline
    is_split = pipeline.devices or pipeline.balance or pipeline.backend not in ("auto", "native")
    is_fairseq_split = "--pipeline-model-parallel" in fairseq_flags and pipeline.devices
    if "pipeline.data_parallel" in given or (is_split and not is_fairseq_split):
        return {}
    replicas = (launched_world_size() or count_gpus(asked)) // len(set(pipeline.devices or ["0"]))
    if replicas > 1 and pipeline.backend not in ("auto", "native"):
        update_freq = [count * replicas for count in asked.optimization.update_freq]
        raise UserError(
            f"fairseq would train {replicas} replicas here, and the {pipeline.backend} backend has "
            f"one. For fairseq's batch, add --distributed-world-size 1 --update-freq "
            f"{','.join(map(str, update_freq))}"
        )
    return {"pipeline.data_parallel": replicas} if replicas > 1 else {}


def _latest_checkpoint(asked: Config) -> "Checkpoint | None":
    """Return the latest checkpoint in --save-dir, if there is one that opens."""
    folder = Path(asked.checkpoint.save_dir)
    if not any(folder.glob("checkpoint*.safetensors")):  # Torch takes seconds to import.
        return None
    from pipetrain.checkpoints.folder import latest_checkpoint

    path = latest_checkpoint(folder)
    return _try_open(str(path)) if path else None


def _try_open(name: str) -> "Checkpoint | None":
    """Open a model without weights, or return None. The run reports a failure to all its ranks."""
    from pipetrain.loading.models import open_model

    try:
        return open_model(name, with_weights=False)
    except UserError:
        return None


def _settings_for_resuming(
    request: ConfigRequest,
    stored: "Checkpoint",
    is_same_folder: bool,
    fairseq_replicas: dict[str, Any],
) -> RunSettings:
    """Complete `request` with the settings of the run that it resumes or restores."""
    reached = _reached_limits(stored, request.draft().checkpoint)
    if reached and not is_same_folder and not request.given & keys_with(Tag.STOPPING):
        raise UserError(
            f"the run of --restore-file has reached its {KEYS[reached[0]].flags[0]}, so there is "
            "nothing to train. Give a higher --max-update or --max-epoch."
        )
    settings = resumed_settings(request, stored.config, reached, is_same_folder)
    path, progress = settings.get("data.path"), stored.progress
    if path and not _exists(path) and _exists(progress.data_path):  # From another working folder.
        settings["data.path"] = progress.data_path

    placement = _stored_placement(request, stored.config, settings)
    for key, count in fairseq_replicas.items():
        if not launched_world_size():
            count = min(count, stored.config.pipeline.data_parallel)
        placement[key] = count
    replicas = request.draft(placement).pipeline.data_parallel
    config = request.config(
        settings | placement | update_freq_for_replicas(stored.config, replicas)
    )
    return RunSettings(config, placement=placement)


def _reached_limits(stored: "Checkpoint", resets: CheckpointConfig) -> list[str]:
    """Return the keys of the limits that the stored run has reached, after any --reset flags."""
    progress = stored.progress
    done = {
        "optimization.max_update": 0 if resets.reset_optimizer else progress.num_updates,
        "optimization.max_epoch": 0 if resets.reset_dataloader else progress.epoch - 1,
        "optimization.stop_time_hours": 0 if resets.reset_meters else progress.train_seconds / 3600,
    }
    return [name for name, count in done.items() if 0 < KEYS[name].get(stored.config) <= count]


def _stored_placement(
    request: ConfigRequest, stored: Config, settings: dict[str, Any]
) -> dict[str, Any]:
    """Return the run's placement, unless the command has its own or this machine is too small."""
    from pipetrain.backends.selection import count_gpus
    from pipetrain.planning.placement import parse_place

    values = {key: KEYS[key].get(stored) for key in keys_with(Tag.PLACEMENT)}
    asked = request.draft()
    if any(KEYS[key].get(asked) != values[key] for key in request.given & values.keys()):
        return {}
    untyped = sorted(values.keys() - request.given)
    placement = {key: values[key] for key in untyped if values[key] != KEYS[key].default}
    pipeline = stored.pipeline
    places = {parse_place(text) for text in pipeline.devices or ["0"]}
    if ranks := launched_world_size():  # Ranks on other hosts may not see the checkpoint.
        return {} if ranks > 1 else placement
    gpus = count_gpus(request.draft(settings))
    needed = (max(place.index for place in places) + 1) * pipeline.data_parallel
    if stored.common.cpu or pipeline.share_devices or needed <= gpus:
        return placement
    return placement if not gpus and pipeline.data_parallel == 1 else {}


def _settings_from_recipe(request: ConfigRequest, asked: Config) -> RunSettings:
    """Complete `request` with the default recipe for its corpus, device and base model."""
    from pipetrain.training.base_settings import inherit_from_base_model
    from pipetrain.training.precision import training_device

    data, base, problem = asked.data, None, None
    if name := asked.checkpoint.finetune_from_model:
        base, problem = _base_config(name, data)
        data = _with_languages_of(name, data)
    size, corpus_problem = _measure_corpus(data)
    model = (base or Config()).model if name else None
    recipe = default_recipe(request, size, DeviceTraits(*training_device(asked)), model)
    settings = recipe.settings | _fallback_bleu_tokenizer(request, data)
    if base and name:
        settings = _without_impossible_augmenting(settings, request, name, data)
    if base and name and _may_freeze_in_bf16(request, request.draft(settings), name):
        settings["common.frozen_bf16"] = True
    summary = f"default recipe {recipe.name}, for {size.pairs:,} pairs: {_as_flags(settings)}"
    config = request.config(settings)
    if base:
        config = inherit_from_base_model(config, request.given, base)
    return RunSettings(config, summary, problem=problem or corpus_problem)


def _without_impossible_augmenting(
    settings: dict[str, Any], request: ConfigRequest, name: str, data: DataConfig
) -> dict[str, Any]:
    """Leave out the recipe's augmentations that the vocabulary of the model `name` rules out."""
    if settings.keys().isdisjoint(AUGMENTING_KEYS) or not (base := _try_open(name)):
        return settings
    config = request.draft(settings)
    with suppress(UserError), without_logging():  # The run reports what is wrong with the flags.
        tokenizer = base.tokenizer or read_tokenizer(data)
        if tokenizer.dictionaries:  # A flag may bring the subword model that it lacks.
            tokenizer = tokenizer.with_flags(data)
        config = with_possible_augmenting(config, (), tokenizer)
    impossible = {key for key in AUGMENTING_KEYS if not KEYS[key].get(config)}
    return {key: value for key, value in settings.items() if key not in impossible}


def _may_freeze_in_bf16(request: ConfigRequest, config: Config, name: str) -> bool:
    """Return whether --frozen-bf16 is open, and would change no result of fine-tuning `name`."""
    from pipetrain.interop.huggingface.loading import is_stored_in_bf16

    model = config.model
    if "common.frozen_bf16" in request.given or model.is_quantized:
        return False
    return bool(config.common.bf16 and (model.lora_rank or model.freeze)) and is_stored_in_bf16(
        name
    )


def _base_config(name: str, data: DataConfig) -> tuple[Config | None, UserError | None]:
    """Return the config of the model to fine-tune, or why it cannot be read."""
    from pipetrain.loading.models import open_outline

    if not is_first_rank():
        return None, None
    try:
        return open_outline(name, data)[0], None
    except UserError as error:
        return None, error


def _with_languages_of(name: str, data: DataConfig) -> DataConfig:
    """Fill in a missing -s or -t with the language of the model `name`."""
    if not data.path or (data.source_lang and data.target_lang) or not is_first_rank():
        return data
    if not ((base := _try_open(name)) and base.tokenizer):
        return data
    source = data.source_lang or base.tokenizer.source_lang or None
    target = data.target_lang or base.tokenizer.target_lang or None
    return replace(data, source_lang=source, target_lang=target)


def _measure_corpus(data: DataConfig) -> tuple[CorpusSize, UserError | None]:
    """Return the corpus's size, or a guess and the error that kept it from being measured.

    Only the first rank measures. The others get its config when they meet.
    """
    if not is_first_rank():
        return _USUAL_SIZE, None
    try:
        return training_size(replace(data, corpus=None)), None
    except UserError as error:
        if not data.corpus:
            return _USUAL_SIZE, error
    size = _KNOWN_SIZES[data.corpus]
    pairs, characters = monolingual_size(data, (data.source_lang or "", data.target_lang or ""))
    size = replace(size, pairs=size.pairs + pairs, characters=size.characters + characters)
    if data.both_directions:
        size = replace(
            size, pairs=2 * size.pairs, characters=2 * size.characters, forward_share=0.5
        )
    return size, None


def _fallback_bleu_tokenizer(request: ConfigRequest, data: DataConfig) -> dict[str, Any]:
    """Return the setting for BLEU on characters, if a language's word splitter is not installed."""
    from pipetrain.evaluation import word_breaks

    if "generation.sacrebleu_tokenizer" in request.given:
        return {}
    targets = [data.target_lang, *(corpus.get("target_lang") for corpus in data.corpora or ())]
    if data.both_directions and not data.both_directions_epochs:  # The reverse is validated too.
        targets += [data.source_lang, *(corpus.get("source_lang") for corpus in data.corpora or ())]
    try:
        for language in filter(None, targets):
            word_breaks.require(word_breaks.for_language(language) or "")
    except UserError:
        return {"generation.sacrebleu_tokenizer": "char"}
    return {}


def _as_flags(settings: dict[str, Any]) -> str:
    """Return the settings as a command line would give them."""
    keys = [key for key in KEYS.values() if settings.get(key.name) is not None]
    return " ".join(key.as_flag(settings[key.name]) for key in keys)


def _exists(path: str) -> bool:
    return bool(path) and os.path.exists(path)  # noqa: PTH110 (Path raises for a name too long)
