"""Where a run starts: from its own last checkpoint, from another, or from nothing."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from pipetrain.checkpoints.compatibility import (
    check_dictionaries,
    check_direction,
    check_same_model,
)
from pipetrain.checkpoints.folder import LAST, first_existing, latest_checkpoint
from pipetrain.checkpoints.format import REFERENCE_PREFIX, Checkpoint
from pipetrain.checkpoints.progress import Meter, Progress
from pipetrain.data.folders import folder_configs
from pipetrain.data.opening import prepared_tokenizer
from pipetrain.data.tokenizers.interface import Tokenizer, requested_tokens
from pipetrain.errors import UserError
from pipetrain.loading.lineage import starting_lineage
from pipetrain.loading.models import open_base_model, open_model, resolve_checkpoint
from pipetrain.models.task import Task
from pipetrain.objectives import make_objective
from pipetrain.runtime.tensors import TensorSource
from pipetrain.schema import KEYS, CheckpointConfig, Config, DataConfig
from pipetrain.schema.paths import hide_path, is_hidden
from pipetrain.training.base_settings import inherit_from_base_model
from pipetrain.training.initial_weights import initial_weights
from pipetrain.training.run_identity import (
    check_base_model,
    check_restore_file,
    check_same_directions,
    check_same_preference,
    check_same_teacher,
    check_single_run,
)

log = logging.getLogger(__name__)

NEW_TOKENS_ADVICE = "Tokens are added when a new run starts with --finetune-from-model."

_FAIRSEQ_LAST = "checkpoint_last.pt"
_RESETS = ("reset_optimizer", "reset_lr_scheduler", "reset_dataloader", "reset_meters")


@dataclass
class StartingPoint:
    """The checkpoint that a run starts from, and how it takes it."""

    path: str
    checkpoint: Checkpoint
    """The checkpoint, without what the flags reset."""
    advice: str
    """What to tell a user whose flags do not fit the checkpoint."""
    config: Config
    """The run's config, with what it takes from the checkpoint."""
    is_new_run: bool = False
    """Whether the run takes the weights alone, as in fine-tuning."""
    existing: Checkpoint | None = None
    """The latest checkpoint in the run's folder, without its tensors."""
    keeps_all_metrics: bool = False
    """Whether new rows follow all of metrics.jsonl, and not just those before the checkpoint."""
    reference: dict[str, np.ndarray] = field(default_factory=dict)
    """DPO's margins that the run goes on with. See `training/reference.py`."""

    def tensors_for(self, task: Task) -> TensorSource:
        """Return the tensors to load into the model of `task`."""
        if self.is_new_run:
            return initial_weights(self.checkpoint, task)
        return self.checkpoint.tensors

    def check_vocabulary(self, tokenizer: Tokenizer) -> None:
        """Refuse data whose token ids would mean something else than the checkpoint's."""
        stored, data = self.checkpoint.tokenizer, self.config.data
        if requested_tokens(data) and not self.is_new_run and not tokenizer.same_vocabulary(stored):
            raise UserError(f"{self.path} lacks some of --add-tokens. {NEW_TOKENS_ADVICE}")
        if stored is None:
            _refuse_raw_text_for_fairseq(tokenizer, data, self.path)
            check_dictionaries(self.checkpoint, tokenizer, self.path)
        elif any(
            (prepared := prepared_tokenizer(corpus, stored)) and not prepared.is_read_by(stored)
            for corpus in folder_configs(data)
        ):
            raise UserError(
                f"{self.path} was trained with another vocabulary than DATA's.\n  {self.advice}"
            )
        elif not (self.is_new_run or tokenizer.same_vocabulary(stored)):
            if stored.prompt is not None:
                raise UserError(
                    f"{self.path} was trained with the prompt {stored.prompt!r}, which --prompt or "
                    "--lang-codes would change. Leave them out, or start a new run with "
                    "--finetune-from-model."
                )
            raise UserError(f"{self.path} lacks a target language's tag. {NEW_TOKENS_ADVICE}")


def find_starting_point(
    config: Config, given: Collection[str], as_fairseq: bool
) -> StartingPoint | None:
    """Return the checkpoint to resume, restore or fine-tune, or None to train from scratch."""
    flags, folder = config.checkpoint, Path(config.checkpoint.save_dir)
    # fairseq's default --restore-file is a name in the run's folder.
    restore = None if flags.restore_file in (_FAIRSEQ_LAST, LAST) else flags.restore_file
    resets = [name for name in _RESETS if getattr(flags, name)]
    origin = repr([restore, resets]) if restore or resets else ""

    start = _start_from_folder(config, given)
    if start and hide_path(origin) in ("", hide_path(start.checkpoint.progress.origin)):
        log.info(f"resuming from {start.path} after update {start.checkpoint.progress.num_updates}")
        if origin:
            _warn_applied_before(restore, resets)
        return start
    if name := restore or flags.finetune_from_model:
        advice = "Give the flags that it was trained with." if restore else "Leave those flags out."
        name, existing = resolve_checkpoint(name), start.existing if start else None
        checkpoint = (open_model if restore else open_base_model)(name, data=config.data)
        start = _start_from(name, checkpoint, config, given, advice, is_new_run=not restore)
        checkpoint.progress.lineage = starting_lineage(name, checkpoint, start.is_new_run)
        if existing and restore:
            check_restore_file(existing, checkpoint, name, folder)
        start.existing, start.keeps_all_metrics = existing, bool(existing)
        checkpoint.progress.settled, checkpoint.progress.metrics_bytes = True, 0
    if start:
        _apply_resets(start.checkpoint, flags, origin, as_fairseq)
        verb = "taking the weights of" if flags.finetune_from_model else "restoring"
        log.info(f"{verb} {start.path}")
    elif make_objective(config).needs_reference:
        raise UserError(
            f"--preference {config.data.preference} compares with the model that it starts from, "
            "but found none. Add --finetune-from-model MODEL, or use --preference cpo."
        )
    return start


def _start_from_folder(config: Config, given: Collection[str]) -> StartingPoint | None:
    """Open the latest checkpoint in --save-dir, and refuse a command that does not continue it."""
    folder, data = Path(config.checkpoint.save_dir), config.data
    path = latest_checkpoint(folder) or first_existing(folder, [_FAIRSEQ_LAST])
    stored = open_model(path) if path else None
    check_base_model(stored, config)
    if not (path and stored):
        return None
    check_single_run(folder, stored)
    check_same_preference(stored, config)
    check_same_directions(stored, config)
    if not data.teacher:  # With one, the same teacher and text may have other names by now.
        check_same_teacher(stored, config)
    advice = "Use the same flags to resume, or another --save-dir."
    start = _start_from(str(path), replace(stored), config, given, advice)
    start.existing = replace(stored, progress=replace(stored.progress), tensors=TensorSource.of({}))
    if stored.tokenizer and stored.config.data.vocab_size != data.vocab_size:
        raise UserError(
            f"{path} has a vocabulary made with --vocab-size {stored.config.data.vocab_size}, "
            f"not {data.vocab_size}.\n  {advice}"
        )
    if stored.tokenizer and not data.corpora:
        check_direction(stored.tokenizer, data, path, advice)
    return start


def _start_from(
    name: str,
    checkpoint: Checkpoint,
    config: Config,
    given: Collection[str],
    advice: str,
    is_new_run: bool = False,
) -> StartingPoint:
    """Take the model's settings from a checkpoint, and refuse flags that contradict them."""
    config = inherit_from_base_model(config, given, checkpoint.config)
    check_same_model(checkpoint.config.model, config.model, name, advice, tuning=not is_new_run)
    if not is_new_run:
        _check_same_new_subwords(checkpoint.config.data, config.data, given, name)
    for key in () if is_new_run else (KEYS["data.teacher"], KEYS["data.monolingual"]):
        if is_hidden(key.get(checkpoint.config)) and key.name not in given:
            raise UserError(
                f"{name} is outside its run's folder, and does not say where the run's "
                f"{key.flags[0]} is. Give that flag, or {key.name}=null to go on without."
            )
    if not is_new_run and config.data.trim_vocabulary != checkpoint.config.data.trim_vocabulary:
        kind = "without" if config.data.trim_vocabulary else "with"
        raise UserError(
            f"{name} was trained {kind} --trim-vocabulary, and a run keeps its vocabulary. Leave "
            "the flag out, or start a new run with --finetune-from-model."
        )
    keys = () if is_new_run else checkpoint.tensors.with_prefix(REFERENCE_PREFIX).specs
    reference = {key: checkpoint.tensors.read(key).numpy() for key in keys}
    return StartingPoint(name, checkpoint, advice, config, is_new_run, reference=reference)


def _check_same_new_subwords(
    stored: DataConfig, data: DataConfig, given: Collection[str], name: str
) -> None:
    """Refuse a --new-subwords that could have no effect, since a run keeps its vocabulary."""
    if "data.new_subwords" in given and data.new_subwords != stored.new_subwords:
        raise UserError(
            f"{name} was trained with --new-subwords {stored.new_subwords}, not "
            f"{data.new_subwords}. {NEW_TOKENS_ADVICE}"
        )


def _warn_applied_before(restore: str | None, resets: list[str]) -> None:
    """Say why a restarted job does not apply its --restore-file and --reset-* again."""
    flags = [f"--{name.replace('_', '-')}" for name in resets]
    if restore:
        flags.insert(0, f"--restore-file {restore}")
    log.warning(
        f"{' '.join(flags)} was applied in this folder before, and is not again, so that a "
        "restarted job loses nothing. To go back once more, give --restore-file with another "
        "--save-dir."
    )


def _refuse_raw_text_for_fairseq(tokenizer: Tokenizer, data: DataConfig, name: str) -> None:
    """Refuse to learn subwords for a fairseq model: they could match its own only in number."""
    is_raw = not any(prepared_tokenizer(folder, None) for folder in folder_configs(data))
    learns = tokenizer.subword_method == "sentencepiece"
    if is_raw and learns and not data.sentencepiece_model:
        raise UserError(
            f"{name} comes from fairseq, which keeps dictionaries with the data, but DATA is raw "
            "text. Prepare it with the model's --srcdict and --tgtdict, and give that folder."
        )


def _apply_resets(
    checkpoint: Checkpoint, flags: CheckpointConfig, origin: str, as_fairseq: bool
) -> None:
    """Remove from `checkpoint` the progress and state that fine-tuning and --reset-* discard."""
    progress = replace(checkpoint.progress, origin=origin)
    if any(getattr(flags, name) for name in _RESETS):
        progress.planned_for = ""
    if flags.finetune_from_model:
        progress = Progress(lineage=progress.lineage)
        checkpoint.tensors = checkpoint.weights_to_use(flags.finetune_from_model)
    if flags.reset_optimizer:
        progress = replace(
            progress, num_updates=0, optimizer_steps=0, schedule_start=0, loss_scale=None
        )
    if flags.reset_lr_scheduler and not as_fairseq:  # In fairseq, the update count sets the rate.
        progress.schedule_start = progress.num_updates
    if flags.reset_lr_scheduler or flags.reset_optimizer:
        progress = replace(progress, plateau_best=None, plateau_epochs=0, plateau_factor=1.0)
    if flags.reset_dataloader:
        progress = replace(progress, epoch=1, batches_done=0, whole_epoch=Meter(), settled=True)
        progress.batches_per_epoch = 0
    if flags.reset_meters or flags.reset_optimizer:
        progress = replace(progress, best=None, ranking=[], validations_since_best=0)
        progress.last_validation = []
    if flags.reset_meters:
        progress = replace(progress, interval=Meter(), train_seconds=0.0, wall_seconds=0.0)
    if not progress.optimizer_steps:
        checkpoint.tensors = checkpoint.without_optimizer
    checkpoint.progress = progress
