"""The training loop. It knows an engine and a team, and never which backend they are."""

import logging
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from pipetrain.checkpoints import folder
from pipetrain.checkpoints.folder import Occasion
from pipetrain.checkpoints.format import Checkpoint
from pipetrain.checkpoints.progress import Meter, Progress
from pipetrain.evaluation.splits import scored_lines
from pipetrain.evaluation.validation import measure_loss, translate_split
from pipetrain.inference.translator import Translator
from pipetrain.loading.batches import Loader
from pipetrain.models.task import Task
from pipetrain.reporting.reporter import Reporter
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.team import Solo, Team
from pipetrain.runtime.tensors import TensorSource
from pipetrain.training.judging import direction, judge
from pipetrain.training.stopping import Failed, Stopped, StopRequest
from pipetrain.training.updater import Updater

log = logging.getLogger(__name__)

_SAMPLES = 3


@dataclass
class Trainer:
    task: Task
    engine: Engine
    team: Team
    stop: StopRequest
    reporter: Reporter
    progress: Progress
    train: Loader
    valid: list[tuple[Loader, bool]]
    """Each validation set, and whether it has a say in which model is the best."""
    chunks: int
    score_to_beat: float | None = None
    """That of the folder's best checkpoint, which may be ahead of a run that has gone back."""

    def __post_init__(self) -> None:
        self.config = self.task.config
        self.updater = Updater(self.config, self.engine, self.progress)
        self._began = time.monotonic() - self.progress.wall_seconds
        self._saved_at = time.monotonic()
        self._can_save = False  # Not in an update or a save, nor with nothing new since one.

    def run(self) -> int:
        """Train until a limit is reached or a signal arrives, and return the exit status."""
        try:
            if not self.progress.settled:
                self._settle()
            self._validate_first()
            while not (reason := self._limit()):
                self._train_epoch()
        except Stopped as stopped:
            self._save([], Occasion.INTERRUPTED)
            log.info(f"stopped by {stopped.signal.name} after update {self.progress.num_updates}")
            return 128 + stopped.signal
        except Failed:
            self._rescue()
        except Exception:
            if isinstance(self.team, Solo):  # Other processes would not know to take part.
                self._rescue()
            raise
        self.stop.raise_failure()
        log.info(f"done after update {self.progress.num_updates}: {reason}")
        if self.progress.best_update == 0:
            log.info(f"no update improved on the first weights, so {folder.BEST} holds those")
        return 0

    def score_again(self, update: int) -> None:
        """Make the model on the lanes the one to beat. It is the best checkpoint, from `update`."""
        progress = self.progress
        scores = [self._scores(loader) for loader, decides in self.valid if decides]
        judge(self.config, progress, scores, scheduled=False, epoch_over=False)
        progress.best_update, progress.ranking = update, []
        if progress.best is not None:
            log.info(f"{folder.BEST} now scores {progress.best_metric} {progress.best:.3f}")

    def _validate_first(self) -> None:
        """The weights that a run starts from are its best until an update improves on them."""
        is_new = self.progress.num_updates == 0 and self.progress.best is None
        if self.config.validation.validate_first and self.valid and is_new:
            self._save(self._validate(scheduled=False, epoch_over=False))

    def _rescue(self) -> None:
        """Save after a failure. If that fails too, the first cause is the one to show."""
        if self._can_save:
            with suppress(Exception):
                self._save([], Occasion.INTERRUPTED)

    def _train_epoch(self) -> None:
        progress, frequencies = self.progress, self.config.optimization.update_freq
        size = frequencies[min(progress.epoch, len(frequencies)) - 1]
        size *= self.config.pipeline.data_parallel
        groups = self.train.epoch(progress.epoch, progress.batches_done, size, self.chunks)
        title = f"epoch {progress.epoch:03d}"
        bar = self.reporter.bar(title, progress.batches_per_epoch, progress.batches_done)
        with closing(groups), bar:
            started = time.perf_counter()
            for group in groups:
                self._can_save = False
                meter = self.updater.update(group, self.train.count(group))
                meter.seconds = time.perf_counter() - started
                progress.batches_done += len(group)
                progress.settled, self._can_save = False, True
                self._record(meter)
                if meter.steps:
                    bar.set_postfix_str(f"loss {meter.summary()['loss']:.3f}", refresh=False)
                bar.update(len(group))
                save_is_due = self.stop.check(self._save_is_due())
                if self._settle(updated=meter.steps > 0, must_save=save_is_due):
                    return
                started = time.perf_counter()

    def _save_is_due(self) -> bool:
        minutes = self.config.checkpoint.save_interval_minutes
        return 0 < 60 * minutes <= time.monotonic() - self._saved_at

    def _record(self, meter: Meter) -> None:
        progress = self.progress
        progress.interval.add(meter)
        progress.whole_epoch.add(meter)
        progress.train_seconds += meter.seconds
        with self.stop.on_failure():
            self.reporter.lanes(self.updater.lanes, meter.seconds, progress.num_updates)
        if meter.steps and progress.num_updates % self.config.common.log_interval == 0:
            self._report_training("train_inner", progress.interval)
            progress.interval = Meter()

    def _settle(self, updated: bool = True, must_save: bool = False) -> bool:
        """Validate, sum up and save, as far as each is due. True if the epoch or the run is over.

        A stop during validation leaves `progress` as it was, so a resumed run starts here.
        """
        progress, checking, saving = self.progress, self.config.validation, self.config.checkpoint
        epoch, update = progress.epoch, progress.num_updates
        epoch_over = progress.batches_done >= progress.batches_per_epoch
        save_update = updated and _every(saving.save_interval_updates, update)
        save_epoch = epoch_over and _every(saving.save_interval, epoch)
        scheduled = (
            (epoch_over and _every(checking.validate_interval, epoch))
            or (save_update and not epoch_over)
            or (updated and _every(checking.validate_interval_updates, update))
        )
        names = []
        due = scheduled or self._limit(epoch_over)
        if self.valid and due and update >= checking.validate_after_updates:
            names += self._validate(scheduled, epoch_over)

        last = bool(self._limit(epoch_over))
        if (epoch_over or last) and progress.whole_epoch.steps:
            self._report_training("train", progress.whole_epoch)
        if epoch_over:
            progress.epoch, progress.batches_done, progress.whole_epoch = epoch + 1, 0, Meter()
            progress.batches_per_epoch = len(self.train.batches_of(epoch + 1))
        progress.settled = True
        if save_epoch and not saving.no_epoch_checkpoints:
            names.append(folder.epoch_name(epoch))
        if save_update:
            names.append(folder.update_name(epoch, update))
        if names or save_epoch or last or must_save:
            self._save(names, Occasion.FINISHED if last else Occasion.SCHEDULED)
        return epoch_over or last

    def _limit(self, epoch_over: bool = False) -> str:
        """The reason to stop, if there is one."""
        progress, limits = self.progress, self.config.optimization
        epochs_done = progress.epoch - 1 + epoch_over
        if 0 < limits.max_update <= progress.num_updates:
            return f"reached --max-update {limits.max_update}"
        if 0 < limits.max_epoch <= epochs_done:
            return f"reached --max-epoch {limits.max_epoch}"
        if 0 < self.config.validation.patience <= progress.validations_since_best:
            return f"no better score in {progress.validations_since_best} validations (--patience)"
        between_epochs = epochs_done and (epoch_over or not progress.batches_done)
        if between_epochs and self.updater.rate <= limits.stop_min_lr:
            return f"the learning rate fell to --stop-min-lr {limits.stop_min_lr}"
        hours = limits.stop_time_hours
        if hours and self.team.highest(progress.train_seconds >= 3600 * hours):
            return f"reached --stop-time-hours {hours}"
        return ""

    def _validate(self, scheduled: bool, epoch_over: bool) -> list[str]:
        """The names under which its score has this model saved."""
        rows = [(self._scores(loader), loader, decides) for loader, decides in self.valid]
        deciding = [scores for scores, _, decides in rows if decides]
        names = judge(self.config, self.progress, deciding, scheduled, epoch_over)
        best, rival = self.progress.best, self.score_to_beat
        if best is not None and rival is not None and direction(self.config) * (best - rival) < 0:
            names = [name for name in names if name != folder.BEST]
        for scores, loader, decides in rows:
            if decides and self.progress.best is not None:
                scores[f"best_{self.progress.best_metric}"] = self.progress.best
            self._report("valid", self._subset(loader) | scores)
        return names

    def _subset(self, loader: Loader) -> dict[str, str]:
        return {"subset": loader.split.name} if len(self.valid) > 1 else {}

    def _scores(self, loader: Loader) -> dict[str, float]:
        scores = measure_loss(self.engine, loader, self.chunks, self.stop.check).summary()
        if not self.config.validation.eval_bleu:
            return scores
        task, split = loader.task, loader.split
        translator = Translator(task, self.engine, self.train.tokens_per_batch / self.chunks)
        text = translate_split(task, translator, split, self.stop.check)
        lines = scored_lines(task.config, split.source, split.target)[:_SAMPLES]
        sources = [task.tokenizer.decode_source(split.source[line]) for line in lines]
        samples = list(zip(sources, text.hypotheses, text.references, strict=False))
        self.reporter.samples(samples, self.progress.num_updates, **self._subset(loader))

        def score() -> dict[str, float]:
            with self.stop.on_failure():
                found = {"bleu": text.bleu(self.config.generation.sacrebleu_tokenizer)[0]}
                by_chrf = self.config.checkpoint.best_checkpoint_metric == "chrf"
                return found | ({"chrf": text.chrf()} if by_chrf else {})
            return {}

        scores |= self.team.decide(score)
        self.stop.check()
        return scores

    def _report_training(self, event: str, meter: Meter) -> None:
        values = meter.summary() | {"lr": self.updater.rate, "gnorm": meter.gnorm / meter.steps}
        if self.config.common.fp16:
            values["loss_scale"] = self.updater.loss_scale
        self._report(event, values | {"train_wall": meter.seconds})

    def _report(self, event: str, values: dict[str, Any]) -> None:
        clock = {"num_updates": self.progress.num_updates, "wall": time.monotonic() - self._began}
        with self.stop.on_failure():
            self.reporter.event(event, self.progress.epoch, values | clock)

    def _save(self, names: list[str], occasion: Occasion = Occasion.SCHEDULED) -> None:
        saving, self._can_save = self.config.checkpoint, False
        if saving.no_save:
            return

        def write(state: TensorSource) -> bool:
            self.progress.wall_seconds = time.monotonic() - self._began
            self.progress.metrics_bytes = self.reporter.sync()
            checkpoint = Checkpoint(self.config, self.task.tokenizer, self.progress, state)
            if saved := folder.save(checkpoint, names, saving, occasion):
                self.reporter.saved()
            return saved

        with_optimizer = not saving.no_save_optimizer_state
        self._can_save = not self.engine.read_state(write, optimizer=with_optimizer)
        self._saved_at = time.monotonic()


def _every(interval: int, count: int) -> bool:
    return interval > 0 and count % interval == 0
