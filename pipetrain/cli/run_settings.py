"""Where the settings of `train` and `plan` come from when the command does not name them.

a run that is resumed or restored     its checkpoint
a command that fairseq-train takes    fairseq's defaults
a config with a recipe of its own     the plain defaults of the keys
any other command                     the default recipe
"""

import json
import logging
import os
import shlex
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipetrain.config import Request
from pipetrain.config.recipe import Device, default_recipe, has_own_recipe, quick_end
from pipetrain.config.resuming import resumed_settings, update_freq_for_replicas
from pipetrain.data.size import CorpusSize, training_size
from pipetrain.errors import UserError
from pipetrain.schema import KEYS, CheckpointConfig, Config, DataConfig, Tag, as_flat, keys_with
from pipetrain.system.environment import is_first_rank, launched_ranks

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
    config: Config
    summary: str = ""
    """A line for the log that says what was chosen."""
    placement: dict[str, Any] = field(default_factory=dict)
    """What was chosen of the placement. Each rank needs it before the ranks meet."""
    problem: UserError | None = None
    """Why the corpus or the base model could not be measured, so that the choice is a guess."""
    as_fairseq: bool = False

    def announce(self) -> None:
        if self.problem:
            log.warning(f"these settings are a guess, since {self.problem}")
        if self.summary:
            log.info(self.summary)

    @property
    def placement_overrides(self) -> list[str]:
        return [f"{key}={json.dumps(value)}" for key, value in self.placement.items()]


def run_settings(
    request: Request, fairseq_flags: Collection[str] = (), writes: bool = True
) -> RunSettings:
    """`fairseq_flags` are those that were typed and have no key, such as --criterion.

    A command that `writes` nothing looks for a run only in a folder that it names.
    """
    asked, given = request.draft(), request.given
    is_complete = _is_complete(request)
    is_fairseqs = is_complete and asked.optimization.optimizer != "muon"
    replicas = _fairseq_replicas(asked, given, fairseq_flags) if is_fairseqs else {}
    if (writes or "checkpoint.save_dir" in given) and (stored := _own_run(asked)):
        resumed = _resumed(request, stored, is_own=True, fairseq_replicas=replicas)
        return replace(resumed, as_fairseq=is_fairseqs)
    if is_fairseqs or _goes_on_from_fairseq(asked):
        summary = f"as in fairseq, every device trains: {_as_flags(replicas)}" if replicas else ""
        return RunSettings(request.config(replicas), summary, replicas, as_fairseq=True)
    if asked.checkpoint.restore_file and (stored := _opened(asked.checkpoint.restore_file)):
        return _resumed(request, stored, is_own=False, fairseq_replicas={})
    if not (is_complete or has_own_recipe(request) or asked.model.origin.is_custom):
        return _with_recipe(request, asked)
    if not asked.optimization.schedule_lacks_end:
        return RunSettings(request.config())
    size, problem = _measured(asked.data)
    end = quick_end(size)
    summary = f"for {size.pairs:,} pairs: {_as_flags(end)}"
    return RunSettings(request.config(end), summary, problem=problem)


def _is_complete(request: Request) -> bool:
    """Whether it names what fairseq-train needs: an architecture, an optimiser and a batch size."""
    typed = {key: value for layer in request.typed for key, value in layer.items()}
    return (
        request.file is None
        and "model.arch" in typed
        and "optimization.optimizer" in typed
        and bool(typed.get("data.max_tokens") or typed.get("data.batch_size"))
    )


def _goes_on_from_fairseq(asked: Config) -> bool:
    restored, folder = asked.checkpoint.restore_file or "", Path(asked.checkpoint.save_dir)
    return any(folder.glob(_FAIRSEQ_LAST)) or (restored.endswith(".pt") and _exists(restored))


def _fairseq_replicas(
    asked: Config, given: Collection[str], fairseq_flags: Collection[str]
) -> dict[str, Any]:
    """Without --distributed-world-size, fairseq trains on every GPU or rank that it is given."""
    from pipetrain.backends.placing import count_gpus

    pipeline = asked.pipeline
    is_split = pipeline.devices or pipeline.balance or pipeline.backend not in ("auto", "native")
    is_fairseqs_split = "--pipeline-model-parallel" in fairseq_flags and pipeline.devices
    if "pipeline.data_parallel" in given or (is_split and not is_fairseqs_split):
        return {}
    replicas = (launched_ranks() or count_gpus(asked)) // len(set(pipeline.devices or ["0"]))
    if replicas > 1 and pipeline.backend not in ("auto", "native"):
        update_freq = [count * replicas for count in asked.optimization.update_freq]
        raise UserError(
            f"fairseq would train {replicas} replicas here, and the {pipeline.backend} backend has "
            f"one. For fairseq's batch, add --distributed-world-size 1 --update-freq "
            f"{','.join(map(str, update_freq))}"
        )
    return {"pipeline.data_parallel": replicas} if replicas > 1 else {}


def _own_run(asked: Config) -> "Checkpoint | None":
    folder = Path(asked.checkpoint.save_dir)
    if not any(folder.glob("checkpoint*.safetensors")):  # Torch takes seconds to import.
        return None
    from pipetrain.checkpoints.folder import latest

    path = latest(folder)
    return _opened(str(path)) if path else None


def _opened(name: str) -> "Checkpoint | None":
    """What cannot be opened is reported when the run starts, to all of its ranks."""
    from pipetrain.loading.models import open_model

    try:
        return open_model(name, with_weights=False)
    except UserError:
        return None


def _resumed(
    request: Request, stored: "Checkpoint", is_own: bool, fairseq_replicas: dict[str, Any]
) -> RunSettings:
    reached = _reached_limits(stored, request.draft().checkpoint)
    if reached and not is_own and not request.given & keys_with(Tag.STOPPING):
        raise UserError(
            f"the run of --restore-file has reached its {KEYS[reached[0]].flags[0]}, so there is "
            "nothing to train. Give a higher --max-update or --max-epoch."
        )
    settings = resumed_settings(request, stored.config, reached, is_own)
    path, progress = settings.get("data.path"), stored.progress
    if path and not _exists(path) and _exists(progress.data_path):  # From another working folder.
        settings["data.path"] = progress.data_path

    placement = _stored_placement(request, stored.config, settings)
    for key, most in fairseq_replicas.items():
        placement[key] = (
            most if launched_ranks() else min(most, stored.config.pipeline.data_parallel)
        )
    replicas = request.draft(placement).pipeline.data_parallel
    config = request.config(
        settings | placement | update_freq_for_replicas(stored.config, replicas)
    )
    return RunSettings(config, placement=placement)


def _reached_limits(stored: "Checkpoint", flags: CheckpointConfig) -> list[str]:
    """Return the keys of the limits that the stored run has reached, after any --reset flags."""
    progress = stored.progress
    done = {
        "optimization.max_update": 0 if flags.reset_optimizer else progress.num_updates,
        "optimization.max_epoch": 0 if flags.reset_dataloader else progress.epoch - 1,
        "optimization.stop_time_hours": 0 if flags.reset_meters else progress.train_seconds / 3600,
    }
    return [name for name, count in done.items() if 0 < KEYS[name].get(stored.config) <= count]


def _stored_placement(request: Request, stored: Config, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the run's placement, unless the command has its own or this machine is too small."""
    from pipetrain.backends.placing import count_gpus
    from pipetrain.planning.placement import parse_place

    values, asked = as_flat(stored), as_flat(request.draft())
    if any(asked[key] != values[key] for key in request.given & keys_with(Tag.PLACEMENT)):
        return {}
    untyped = sorted(keys_with(Tag.PLACEMENT) - request.given)
    placement = {key: values[key] for key in untyped if values[key] != KEYS[key].default}
    pipeline = stored.pipeline
    places = {parse_place(text) for text in pipeline.devices or ["0"]}
    if ranks := launched_ranks():  # Those on other hosts may not see the checkpoint.
        return {} if ranks > 1 else placement
    gpus = count_gpus(request.draft(settings))
    needed = (max(place.index for place in places) + 1) * pipeline.data_parallel
    if stored.common.cpu or pipeline.share_devices or needed <= gpus:
        return placement
    return placement if not gpus and pipeline.data_parallel == 1 else {}


def _with_recipe(request: Request, asked: Config) -> RunSettings:
    from pipetrain.training.adopting import adopt
    from pipetrain.training.precision import training_device

    data, base, problem = asked.data, None, None
    if name := asked.checkpoint.finetune_from_model:
        base, problem = _base_config(name, data)
        data = _with_languages_of(name, data)
    size, unmeasured = _measured(data)
    model = (base or Config()).model if name else None
    recipe = default_recipe(request, size, Device(*training_device(asked)), model)
    settings = recipe.settings | _scoring(request, data)
    summary = f"default recipe {recipe.name}, for {size.pairs:,} pairs: {_as_flags(settings)}"
    config = request.config(settings)
    if base:
        config = adopt(config, request.given, base)
    return RunSettings(config, summary, problem=problem or unmeasured)


def _base_config(name: str, data: DataConfig) -> tuple[Config | None, UserError | None]:
    """Return the config of the model to fine-tune, or why it cannot be read."""
    from pipetrain.loading.models import open_outline

    try:
        return open_outline(name, data)[0] if is_first_rank() else None, None
    except UserError as error:
        return None, error


def _with_languages_of(name: str, data: DataConfig) -> DataConfig:
    """DATA without -s or -t is read in the languages of the model."""
    if not data.path or (data.source_lang and data.target_lang) or not is_first_rank():
        return data
    if not ((base := _opened(name)) and base.tokenizer):
        return data
    source = data.source_lang or base.tokenizer.source_lang or None
    target = data.target_lang or base.tokenizer.target_lang or None
    return replace(data, source_lang=source, target_lang=target)


def _measured(data: DataConfig) -> tuple[CorpusSize, UserError | None]:
    """The first rank measures, and the others get its config when they meet."""
    if not is_first_rank():
        return _USUAL_SIZE, None
    try:
        return training_size(replace(data, corpus=None)), None
    except UserError as error:
        return (_KNOWN_SIZES[data.corpus], None) if data.corpus else (_USUAL_SIZE, error)


def _scoring(request: Request, data: DataConfig) -> dict[str, Any]:
    """Without the extra that finds its words, a language is scored by characters."""
    from pipetrain.evaluation import word_breaks

    if "generation.sacrebleu_tokenizer" in request.given:
        return {}
    targets = [data.target_lang, *(corpus.get("target_lang") for corpus in data.corpora or ())]
    try:
        for language in filter(None, targets):
            word_breaks.require(word_breaks.for_language(language) or "")
    except UserError:
        return {"generation.sacrebleu_tokenizer": "char"}
    return {}


def _as_flags(settings: dict[str, Any]) -> str:
    words = []
    for key in KEYS.values():
        if (value := settings.get(key.name)) is not None:
            text = ",".join(map(str, value)) if key.is_list else str(value)
            words += [key.flags[0]] if value is True else [key.flags[0], shlex.quote(text)]
    return " ".join(words)


def _exists(path: str) -> bool:
    return bool(path) and os.path.exists(path)  # noqa: PTH110 (Path raises for a name too long)
