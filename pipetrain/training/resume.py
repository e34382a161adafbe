"""Where a run starts: from its own last checkpoint, from another, or from nothing."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from pipetrain.checkpoints.fit import check_dictionaries, check_direction, check_same_model
from pipetrain.checkpoints.folder import BEST, LAST, first_existing
from pipetrain.checkpoints.format import Checkpoint
from pipetrain.checkpoints.progress import Meter, Progress
from pipetrain.data.opening import stored_vocabulary
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.errors import UserError
from pipetrain.inference.opening import open_model
from pipetrain.schema import CheckpointConfig, Config

log = logging.getLogger(__name__)

_FAIRSEQ_LAST = "checkpoint_last.pt"
_RESETS = ("reset_optimizer", "reset_lr_scheduler", "reset_dataloader", "reset_meters")


@dataclass
class Start:
    path: Path
    checkpoint: Checkpoint
    """With what the flags reset left out."""
    advice: str

    def check_vocabulary(self, tokenizer: Tokenizer, config: Config) -> None:
        own = self.checkpoint.tokenizer
        if own is None:
            check_dictionaries(self.checkpoint, tokenizer, self.path)
        elif not own.same_vocabulary(stored_vocabulary(config.data, own) or own):
            raise UserError(
                f"{self.path} was trained with another vocabulary than DATA's.\n  {self.advice}"
            )


def find_start(config: Config) -> Start | None:
    flags, folder = config.checkpoint, Path(config.checkpoint.save_dir)
    # fairseq's default --restore-file is a name in the run's folder.
    restore = None if flags.restore_file in (_FAIRSEQ_LAST, LAST) else flags.restore_file
    resets = [name for name in _RESETS if getattr(flags, name)]
    origin = repr([restore, resets]) if restore or resets else ""
    start = None

    if own := first_existing(folder, [LAST, BEST, _FAIRSEQ_LAST]):
        start = _open(own, config, "Use the same flags to resume, or another --save-dir.")
        stored = start.checkpoint
        if stored.tokenizer and stored.config.data.vocab_size != config.data.vocab_size:
            raise UserError(
                f"{own} has a vocabulary made with --vocab-size {stored.config.data.vocab_size}, "
                f"not {config.data.vocab_size}.\n  {start.advice}"
            )
        if stored.tokenizer:
            check_direction(stored.tokenizer, config.data, own, start.advice)
        if origin in ("", stored.progress.origin):
            log.info(f"resuming from {own} after update {stored.progress.num_updates}")
            return start
    if other := restore or flags.finetune_from_model:
        start = _open(Path(other), config, "Give the flags that it was trained with.")
        start.checkpoint.progress.settled = True
        metrics = folder / "metrics.jsonl"
        start.checkpoint.progress.metrics_bytes = (
            metrics.stat().st_size if own and metrics.exists() else 0
        )
    if start:
        _reset(start.checkpoint, flags, origin)
        verb = "taking the weights of" if flags.finetune_from_model else "restoring"
        log.info(f"{verb} {start.path}")
    return start


def _open(path: Path, config: Config, advice: str) -> Start:
    checkpoint = open_model(path)
    check_same_model(checkpoint.config.model, config.model, path, advice)
    return Start(path, checkpoint, advice)


def _reset(checkpoint: Checkpoint, flags: CheckpointConfig, origin: str) -> None:
    progress = replace(checkpoint.progress, origin=origin)
    if flags.finetune_from_model:
        progress = Progress()
    if flags.reset_optimizer:
        progress = replace(
            progress, num_updates=0, optimizer_steps=0, schedule_start=0, loss_scale=None
        )
    if flags.reset_lr_scheduler and progress.num_updates:
        progress.schedule_start = progress.num_updates
        log.warning("--reset-lr-scheduler starts the schedule again; fairseq would keep its rate")
    if flags.reset_dataloader:
        progress = replace(progress, epoch=1, batches_done=0, whole_epoch=Meter(), settled=True)
    if flags.reset_meters or flags.reset_optimizer:
        progress = replace(progress, best=None, validations_since_best=0)
    if flags.reset_meters:
        progress = replace(progress, interval=Meter(), train_seconds=0.0, wall_seconds=0.0)
    if not progress.optimizer_steps:
        checkpoint.tensors = checkpoint.weights
    checkpoint.progress = progress
