"""The training loop, which knows an engine and a team but never their backend."""

import logging
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipetrain.checkpoints.folder import BEST, epoch_name, update_name
from pipetrain.checkpoints.format import Checkpoint
from pipetrain.checkpoints.progress import Meter, Progress
from pipetrain.checkpoints.saving import Saver, SaveReason
from pipetrain.loading.batches import Loader
from pipetrain.models.task import Task
from pipetrain.reporting.bars import RunBar
from pipetrain.reporting.reporter import Reporter
from pipetrain.reporting.summary import log_ending
from pipetrain.runtime.engine import Engine, EngineState
from pipetrain.runtime.team import SoloTeam, Team
from pipetrain.system.terminal import on_terminal
from pipetrain.training.learning_rates import expected_last_update
from pipetrain.training.model_selection import metric_sign, record_validation
from pipetrain.training.reference import Reference
from pipetrain.training.stopping import StoppedByFailure, StoppedBySignal, StopRequest
from pipetrain.training.updater import Updater
from pipetrain.training.validator import Validation, Validator

log = logging.getLogger(__name__)

_SAMPLES = 3


@dataclass
class Trainer:
    """Trains a model that is loaded on its engine, with validation, reports and checkpoints."""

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
    reference: Reference
    score_to_beat: float | None = None
    """The score of the folder's best checkpoint, which may be ahead of a run that has gone back."""

    def __post_init__(self) -> None:
        self.config = self.task.config
        self.updater = Updater(self.config, self.engine, self.progress)
        self._began = time.monotonic() - self.progress.wall_seconds
        self._saved_at = time.monotonic()
        # False during an update or a save, and while nothing has changed since the last save.
        self._can_save = False
        self._is_saved = False
        # Only what the user has frozen is worth a file of its own, and not, say, BART's fixed bias.
        has_frozen = bool(self.config.model.freeze or self.config.model.lora_rank)
        self._saver = Saver(Path(self.config.checkpoint.save_dir), has_frozen)
        self._bar = RunBar(self.config.common)
        tokens = self.train.tokens_per_batch / self.chunks
        self._validator = Validator(
            self.engine, self.team, self.stop, self._bar, self.chunks, tokens
        )

    def run(self) -> int:
        """Train until a limit is reached or a signal arrives, and return the exit status."""
        saves = not self.config.checkpoint.no_save
        try:
            if saves and not (self.progress.settled and self._stop_reason()):
                # Now, so that even the first save after a signal is a small one.
                self.engine.read_state(self._saver.store_frozen, optimizer=False)
            self.reference.measure(self.engine, self.chunks, self.stop.check)
            if not self.progress.settled:
                self._finish_update()
            self._validate_initial_weights()
            while not (reason := self._stop_reason()):
                self._stop_if_asked()
                self._train_epoch()
        except StoppedBySignal as stopped:
            if not self._is_saved:
                self._save([], SaveReason.INTERRUPTED)
            message = f"stopped by {stopped.signal.name} after update {self.progress.num_updates}"
            advice = "; the same command resumes the run" if saves else ""
            log.info(message, extra=on_terminal(message + advice))
            return 128 + stopped.signal
        except StoppedByFailure:
            self._save_after_failure()
        except Exception:
            if isinstance(self.team, SoloTeam):  # Other processes would not know to take part.
                self._save_after_failure()
            raise
        finally:
            self._bar.close()
        self.stop.raise_failure()
        if saves:
            self.team.run_on_leader(self._saver.finish)
        if self.team.is_leader:
            log_ending(self.config, self.progress, reason)
        return 0

    def rescore_best(self, update: int) -> None:
        """Validate the best checkpoint, saved after `update` and now loaded, and note its score."""
        progress = self.progress
        loaders = [loader for loader, picks_best in self.valid if picks_best]
        scores = [self._validator.validate(loader, update).values for loader in loaders]
        record_validation(self.config, progress, scores, scheduled=False, epoch_over=False)
        progress.best_update, progress.ranking = update, []
        if progress.best is not None:
            log.info(f"{BEST} now scores {progress.best_metric} {progress.best:.3f}")

    def _validate_initial_weights(self) -> None:
        """Make a new run's first weights its best model, if --validate-first asks for it."""
        is_new = self.progress.num_updates == 0 and self.progress.best is None
        if self.config.validation.validate_first and self.valid and is_new:
            self._save(self._validate(scheduled=False, epoch_over=False))

    def _save_after_failure(self) -> None:
        """Save after a failure. If that fails too, the first cause is the one to show."""
        if self._can_save:
            with suppress(Exception):
                self._save([], SaveReason.INTERRUPTED)

    def _train_epoch(self) -> None:
        """Train on the rest of the epoch, or until a limit is reached."""
        progress, frequencies = self.progress, self.config.optimization.update_freq
        size = frequencies[min(progress.epoch, len(frequencies)) - 1]
        size *= self.config.pipeline.data_parallel
        groups = self.train.epoch(progress.epoch, progress.batches_done, size, self.chunks)
        self._show_progress(None)
        with closing(groups):
            started = time.perf_counter()
            for group in groups:
                self._can_save = self._is_saved = False
                meter = self.updater.update(group, self.train.count(group))
                meter.seconds = time.perf_counter() - started
                progress.batches_done += len(group)
                progress.settled, self._can_save = False, True
                self._record_update(meter)
                self._show_progress(meter.summary()["loss"] if meter.steps else None)
                save_is_due = self.stop.check(self._save_is_due())
                if self._finish_update(updated=meter.steps > 0, must_save=save_is_due):
                    return
                self._stop_if_asked()
                started = time.perf_counter()

    def _show_progress(self, loss: float | None) -> None:
        progress, last = self.progress, expected_last_update(self.config, self.progress)
        self._bar.show(progress.epoch, progress.num_updates, last, loss)

    def _stop_if_asked(self) -> None:
        """Stop if a signal came during a save. One more update would need one more save."""
        if self._is_saved:
            self.stop.check()

    def _save_is_due(self) -> bool:
        """Return whether --save-interval-minutes have passed since the last save."""
        minutes = self.config.checkpoint.save_interval_minutes
        return 0 < 60 * minutes <= time.monotonic() - self._saved_at

    def _record_update(self, meter: Meter) -> None:
        """Add an update to the meters, and log them every --log-interval updates."""
        progress = self.progress
        progress.interval.add(meter)
        progress.whole_epoch.add(meter)
        progress.train_seconds += meter.seconds
        with self.stop.defer_failure():
            self.reporter.log_lanes(self.updater.lanes, meter.seconds, progress.num_updates)
        if meter.steps and progress.num_updates % self.config.common.log_interval == 0:
            self._report_training("train_inner", progress.interval)
            progress.interval = Meter()

    def _finish_update(self, updated: bool = True, must_save: bool = False) -> bool:
        """Validate, report and save, as each is due. Return whether the epoch or the run is over.

        A stop during validation leaves `progress` as it was, so a resumed run starts here.
        """
        progress, validation, saving = self.progress, self.config.validation, self.config.checkpoint
        epoch, update = progress.epoch, progress.num_updates
        epoch_over = progress.batches_done >= progress.batches_per_epoch
        save_update = updated and _is_due(saving.save_interval_updates, update)
        save_epoch = epoch_over and _is_due(saving.save_interval, epoch)
        scheduled = (
            (epoch_over and _is_due(validation.validate_interval, epoch))
            or (save_update and not epoch_over)
            or (updated and _is_due(validation.validate_interval_updates, update))
        )
        names = []
        due = scheduled or self._stop_reason(epoch_over)
        if self.valid and due and update >= validation.validate_after_updates:
            names += self._validate(scheduled, epoch_over)

        is_last = bool(self._stop_reason(epoch_over))
        if (epoch_over or is_last) and progress.whole_epoch.steps:
            self._report_training("train", progress.whole_epoch)
        if epoch_over:
            progress.epoch, progress.batches_done, progress.whole_epoch = epoch + 1, 0, Meter()
            progress.batches_per_epoch = self.train.count_batches(epoch + 1)
        progress.settled = True
        if save_epoch and not saving.no_epoch_checkpoints:
            names.append(epoch_name(epoch))
        if save_update:
            names.append(update_name(epoch, update))
        if names or save_epoch or is_last or must_save:
            self._save(names, SaveReason.FINISHED if is_last else SaveReason.SCHEDULED)
        return epoch_over or is_last

    def _stop_reason(self, epoch_over: bool = False) -> str:
        """Return the limit that the run has reached, as a message, or an empty string."""
        progress, limits = self.progress, self.config.optimization
        epochs_done = progress.epoch - 1 + epoch_over
        if 0 < limits.max_update <= progress.num_updates:
            return f"reached --max-update {limits.max_update}"
        if 0 < limits.max_epoch <= epochs_done:
            return f"reached --max-epoch {limits.max_epoch}"
        if 0 < self.config.validation.patience <= progress.validations_since_best:
            return f"no better score in {progress.validations_since_best} validations (--patience)"
        between_epochs = epochs_done and (epoch_over or not progress.batches_done)
        if between_epochs and self.updater.learning_rate <= limits.stop_min_lr:
            return f"the learning rate fell to --stop-min-lr {limits.stop_min_lr}"
        hours = limits.stop_time_hours
        if hours and self.team.highest(progress.train_seconds >= 3600 * hours):
            return f"reached --stop-time-hours {hours}"
        return ""

    def _validate(self, scheduled: bool, epoch_over: bool) -> list[str]:
        """Score and report every validation set, and return the checkpoint names earned."""
        progress = self.progress
        results = [self._validator.validate(one, progress.num_updates) for one, _ in self.valid]
        rows = list(zip(results, (picks_best for _, picks_best in self.valid), strict=True))
        deciding = [result.values for result, picks_best in rows if picks_best]
        names = record_validation(self.config, progress, deciding, scheduled, epoch_over)
        progress.last_validation = [result.for_checkpoint() for result in results]
        best, to_beat, sign = progress.best, self.score_to_beat, metric_sign(self.config)
        if best is not None and to_beat is not None and sign * best < sign * to_beat:
            names = [name for name in names if name != BEST]
        for result, picks_best in rows:
            if picks_best and best is not None:
                result.values[f"best_{progress.best_metric}"] = best
            self._report_validation(result)
        if BEST in names and self.config.validation.eval_bleu:
            with self.stop.defer_failure():
                self.reporter.log_worst_sentences(
                    lambda: [one.worst_sentences() for one in results]
                )
        return names

    def _report_validation(self, result: Validation) -> None:
        """Report a set's scores and its first translations, with its name if there are several."""
        subset = {"subset": result.subset} if len(self.valid) > 1 else {}
        if text := result.text:
            samples = zip(text.sources[:_SAMPLES], text.hypotheses, text.references, strict=False)
            self.reporter.log_samples(list(samples), result.update, **subset)
        self._report("valid", subset | result.values)

    def _report_training(self, event: str, meter: Meter) -> None:
        """Report the sums of some updates as a `train_inner` or `train` event."""
        values = meter.summary(self.train.pair_metrics)
        values |= {"lr": self.updater.learning_rate, "gnorm": meter.gnorm / meter.steps}
        if self.config.common.fp16:
            values["loss_scale"] = self.updater.loss_scale
        self._report(event, values | {"train_wall": meter.seconds})

    def _report(self, event: str, values: dict[str, Any]) -> None:
        """Report an event, with the update count and the wall time added."""
        clock = {"num_updates": self.progress.num_updates, "wall": time.monotonic() - self._began}
        with self.stop.defer_failure():
            self.reporter.log_event(event, self.progress.epoch, values | clock)

    def _save(self, names: list[str], reason: SaveReason = SaveReason.SCHEDULED) -> None:
        """Save the model under `names` and as the last checkpoint, unless --no-save is given."""
        saving, self._can_save = self.config.checkpoint, False
        if saving.no_save:
            return

        def write(state: EngineState) -> bool:
            self.progress.wall_seconds = time.monotonic() - self._began
            self.progress.metrics_bytes = self.reporter.sync()
            tensors = state.with_tensors(self.reference.tensors)
            checkpoint = Checkpoint(self.config, self.task.tokenizer, self.progress, tensors)
            if saved := self._saver.save(checkpoint, names, reason):
                self.reporter.on_save()
            return saved

        with_optimizer = not saving.no_save_optimizer_state
        self._is_saved = self.engine.read_state(write, optimizer=with_optimizer)
        self._can_save = not self._is_saved
        self._saved_at = time.monotonic()


def _is_due(interval: int, count: int) -> bool:
    """Return whether `count` is a multiple of `interval`, where 0 means never."""
    return interval > 0 and count % interval == 0
