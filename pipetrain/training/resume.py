"""Where a run starts: from its own last checkpoint, from another, or from nothing."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from pipetrain.checkpoints.fit import check_dictionaries, check_direction, check_same_model
from pipetrain.checkpoints.folder import LAST, first_existing, latest
from pipetrain.checkpoints.format import Checkpoint
from pipetrain.checkpoints.progress import Meter, Progress
from pipetrain.data.opening import stored_vocabulary
from pipetrain.data.tokenizers.interface import Tokenizer, asked_tokens
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.data.training_data import folders
from pipetrain.errors import UserError
from pipetrain.loading.models import locate, open_model
from pipetrain.models.task import Task
from pipetrain.runtime.tensors import TensorSource
from pipetrain.schema import CheckpointConfig, Config, DataConfig
from pipetrain.schema.paths import hidden
from pipetrain.training.adopting import adopt
from pipetrain.training.first_weights import first_weights
from pipetrain.training.ownership import check_base, check_one_run, check_restored

log = logging.getLogger(__name__)

NEW_TOKENS_ADVICE = "Tokens are added when a new run starts with --finetune-from-model."

_FAIRSEQ_LAST = "checkpoint_last.pt"
_RESETS = ("reset_optimizer", "reset_lr_scheduler", "reset_dataloader", "reset_meters")


@dataclass
class Start:
    path: str
    checkpoint: Checkpoint
    """With what the flags reset left out."""
    advice: str
    config: Config
    """Of the run, with what it takes from the checkpoint."""
    is_new_run: bool = False
    """It takes the weights alone."""
    own: Checkpoint | None = None
    """What the run's folder holds, if it holds a run."""
    appends: bool = False
    """The metrics go on after all that are there, not after those that the checkpoint has seen."""

    def tensors_for(self, task: Task) -> TensorSource:
        if self.is_new_run:
            return first_weights(self.checkpoint, task)
        return self.checkpoint.tensors

    def check_vocabulary(self, tokenizer: Tokenizer) -> None:
        own, config = self.checkpoint.tokenizer, self.config
        if asked_tokens(config.data) and not self.is_new_run and not tokenizer.same_vocabulary(own):
            raise UserError(f"{self.path} lacks some of --add-tokens. {NEW_TOKENS_ADVICE}")
        if own is None:
            _refuse_new_subwords(tokenizer, config.data, self.path)
            check_dictionaries(self.checkpoint, tokenizer, self.path)
        elif not all(
            own.same_vocabulary(stored_vocabulary(data, own) or own)
            for data in folders(config.data)
        ):
            raise UserError(
                f"{self.path} was trained with another vocabulary than DATA's.\n  {self.advice}"
            )
        elif not (self.is_new_run or tokenizer.same_vocabulary(own)):
            raise UserError(f"{self.path} lacks a target language's tag. {NEW_TOKENS_ADVICE}")


def find_start(config: Config, given: Collection[str], as_fairseq: bool) -> Start | None:
    flags, folder = config.checkpoint, Path(config.checkpoint.save_dir)
    # fairseq's default --restore-file is a name in the run's folder.
    restore = None if flags.restore_file in (_FAIRSEQ_LAST, LAST) else flags.restore_file
    resets = [name for name in _RESETS if getattr(flags, name)]
    origin = repr([restore, resets]) if restore or resets else ""
    start = None

    own = latest(folder) or first_existing(folder, [_FAIRSEQ_LAST])
    stored = open_model(own) if own else None
    check_base(stored, config)
    if stored:
        check_one_run(folder, stored)
        advice = "Use the same flags to resume, or another --save-dir."
        start = _from(str(own), replace(stored), config, given, advice)
        start.own = replace(stored, progress=replace(stored.progress), tensors=TensorSource.of({}))
        if stored.tokenizer and stored.config.data.vocab_size != config.data.vocab_size:
            raise UserError(
                f"{own} has a vocabulary made with --vocab-size {stored.config.data.vocab_size}, "
                f"not {config.data.vocab_size}.\n  {start.advice}"
            )
        if stored.tokenizer and not config.data.corpora:
            check_direction(stored.tokenizer, config.data, own, start.advice)
        if hidden(origin) in ("", hidden(stored.progress.origin)):
            log.info(f"resuming from {own} after update {stored.progress.num_updates}")
            if origin:
                asked = [f"--restore-file {restore}"] * bool(restore)
                asked += [f"--{name.replace('_', '-')}" for name in resets]
                log.warning(
                    f"{' '.join(asked)} was applied in this folder before, and is not again, so "
                    "that a restarted job loses nothing. To go back once more, give "
                    "--restore-file with another --save-dir."
                )
            return start
    if other := restore or flags.finetune_from_model:
        advice = "Give the flags that it was trained with." if restore else "Leave those flags out."
        other, held = locate(other), start.own if start else None
        base = open_model(other, data=config.data)
        start = _from(other, base, config, given, advice, is_new_run=not restore)
        if held and restore:
            check_restored(held, start.checkpoint, other, folder)
        start.own, start.appends = held, bool(held)
        start.checkpoint.progress.settled = True
        start.checkpoint.progress.metrics_bytes = 0
    if start:
        _reset(start.checkpoint, flags, origin, as_fairseq)
        verb = "taking the weights of" if flags.finetune_from_model else "restoring"
        log.info(f"{verb} {start.path}")
    return start


def _refuse_new_subwords(tokenizer: Tokenizer, data: DataConfig, name: str) -> None:
    """A fairseq model has no dictionaries, and those learned now could only match it in size."""
    is_raw = not any(stored_vocabulary(folder, None) for folder in folders(data))
    learns = isinstance(tokenizer, SubwordTokenizer) and tokenizer.segmenter.bpe == "sentencepiece"
    if is_raw and learns and not data.sentencepiece_model:
        raise UserError(
            f"{name} comes from fairseq, which keeps dictionaries with the data, but DATA is raw "
            "text. Prepare it with the model's --srcdict and --tgtdict, and give that folder."
        )


def _from(
    name: str,
    checkpoint: Checkpoint,
    config: Config,
    given: Collection[str],
    advice: str,
    is_new_run: bool = False,
) -> Start:
    config = adopt(config, given, checkpoint.config)
    check_same_model(checkpoint.config.model, config.model, name, advice, tuning=not is_new_run)
    return Start(name, checkpoint, advice, config, is_new_run)


def _reset(checkpoint: Checkpoint, flags: CheckpointConfig, origin: str, as_fairseq: bool) -> None:
    progress = replace(checkpoint.progress, origin=origin)
    if any(getattr(flags, name) for name in _RESETS):
        progress.planned_for = ""
    if flags.finetune_from_model:
        progress = Progress()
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
    if flags.reset_meters:
        progress = replace(progress, interval=Meter(), train_seconds=0.0, wall_seconds=0.0)
    if not progress.optimizer_steps:
        checkpoint.tensors = checkpoint.without_optimizer
    checkpoint.progress = progress
