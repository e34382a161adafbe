"""Setting a run up: folder, starting point, data, split and engine, in the order they can fail."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pipetrain.backends import load_backend
from pipetrain.backends.selection import Placement
from pipetrain.checkpoints.folder import BEST
from pipetrain.checkpoints.lock import lock_run_folder
from pipetrain.checkpoints.progress import Meter, Progress
from pipetrain.checkpoints.upgrading import separate_hard_links
from pipetrain.data.augmenting.support import with_possible_augmenting
from pipetrain.data.training_data import TrainingData
from pipetrain.errors import UserError
from pipetrain.evaluation.scores import prepare_to_score
from pipetrain.loading.augmented import training_loader
from pipetrain.loading.batches import Loader
from pipetrain.loading.lineage import with_teachers
from pipetrain.models.task import Task, check_balance
from pipetrain.planning.choice import SplitChoice
from pipetrain.planning.plan import Plan, make_plan
from pipetrain.reporting.reporter import FolderReporter, Reporter
from pipetrain.reporting.run_files import begin_new_run, begin_resumed_run
from pipetrain.reporting.run_log import RunLog, append_failure, capture_run_log, open_log_on_failure
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.team import Team, run_leader_first
from pipetrain.schema import Config
from pipetrain.schema.rules import check_quantized_training
from pipetrain.system.terminal import on_terminal
from pipetrain.training.balancing import advise_on_chunks, choose_split, stage_table
from pipetrain.training.case_twins import tied_twins
from pipetrain.training.initial_weights import trained_rows
from pipetrain.training.learning_rates import plan_updates
from pipetrain.training.model_selection import forget_scores
from pipetrain.training.new_token_rates import fast_rows, new_tokens_and_rates
from pipetrain.training.precision import advise_on_precision
from pipetrain.training.reference import Reference
from pipetrain.training.resume import StartingPoint, find_starting_point
from pipetrain.training.run_data import (
    check_has_base_model,
    check_metrics,
    check_same_data_on_all_ranks,
    distill,
    log_mixture,
    open_run_data,
)
from pipetrain.training.run_identity import check_scorer_is_given, identify_run
from pipetrain.training.saved_best import SavedBest, are_scores_comparable, read_saved_best
from pipetrain.training.stopping import StoppedByFailure, StoppedBySignal, StopRequest
from pipetrain.training.text_settings import with_text_settings
from pipetrain.training.trainer import Trainer
from pipetrain.training.trimmed_model import KeptRows

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainCommand:
    """What the command line asks of a run."""

    config: Config
    given: Collection[str]
    """The keys that the command sets."""
    as_fairseq: bool
    """Whether the command is one that fairseq-train takes, and means what it means there."""
    announce: Callable[[], None]
    """A function that logs where the other keys came from."""
    to_yaml: Callable[[Config], str]


def train(command: TrainCommand, placement: Placement, notes: Sequence[logging.LogRecord]) -> int:
    """Train, and return the exit status. Every process of a team calls this.

    `notes` are the records that were logged before, which train.log gets too.
    """
    with capture_run_log(notes) as run_log:
        try:
            return _train(command, placement, run_log)
        except Exception as error:
            if run_log.target or not isinstance(error, UserError):
                append_failure(Path(command.config.checkpoint.save_dir), error)
            raise


def _train(command: TrainCommand, placement: Placement, run_log: RunLog) -> int:
    """Set the run up and train it. Only the leader touches the run's folder."""
    config = command.config
    folder, backend = Path(config.checkpoint.save_dir), load_backend(placement.backend)
    with ExitStack() as stack:
        log.info(f"backend: {placement.backend}, because {placement.reason}", extra=on_terminal(""))
        team = stack.enter_context(backend.join(config.pipeline.timeout))
        team.run_on_leader(lambda: stack.enter_context(lock_run_folder(folder)))
        if team.is_leader:
            stack.enter_context(open_log_on_failure(run_log, folder))

        # Only the leader has measured the corpus, so its config is the one that counts.
        config = team.run_on_leader(lambda: command.config)
        start = team.run_on_leader(
            partial(find_starting_point, config, command.given, command.as_fairseq)
        )
        config = start.config if start else config
        check_quantized_training(config.model)
        check_balance(config, len(placement.places))
        check_has_base_model(config, start)
        if start and not start.is_new_run:
            check_scorer_is_given(start.checkpoint, command.given)
        if start and (base := start.checkpoint.tokenizer) and not base.dictionaries:
            # No flag changes a pretrained tokenizer's kind, so this need not wait for the data.
            config = with_possible_augmenting(config, command.given, base)
        distilled = stack.enter_context(
            distill(config, command.given, start, team, placement, run_log)
        )
        data = run_leader_first(
            team, partial(open_run_data, config, start, distilled, team.is_leader)
        )
        config = with_possible_augmenting(config, command.given, data.tokenizer)
        if not start or start.is_new_run:
            config = with_text_settings(config, command.given, data, command.as_fairseq)
        team.run_on_leader(command.announce)
        if data.untrimmed:
            config = KeptRows(data.untrimmed, data.tokenizer).renumber_config(config)
        task = Task(config, data.tokenizer, untrimmed=data.untrimmed)
        if start:
            find_rows = partial(trained_rows, start.checkpoint, task, start.is_new_run)
            task = replace(task, trained_rows=team.run_on_leader(find_rows))
        has_gpu = any(place.kind == "cuda" for place in placement.places)
        pin = has_gpu and placement.backend == "streams"
        loader = training_loader(data, task, pin)
        valid = []
        for valid_set in data.valid:
            valid_task = Task(config, valid_set.tokenizer)
            valid_loader = Loader(valid_set.split, valid_task, training=False, pin=pin)
            valid.append((valid_loader, valid_set.picks_best))
            if config.validation.eval_bleu:
                prepare_to_score(valid_set.split, valid_set.tokenizer, config.generation)
        team.run_on_leader(partial(check_metrics, config, data))
        log_mixture(loader)
        check_same_data_on_all_ranks(team, loader)
        reference = Reference([loader, *(valid_loader for valid_loader, _ in valid)], start)
        progress, saved_best = _initial_progress(team, start, config, loader, data)
        if start and start.is_new_run:
            find_tokens = partial(new_tokens_and_rates, start.checkpoint, task)
            progress.new_tokens, progress.new_token_rates = team.run_on_leader(find_tokens)
        if not start:
            progress.ties_twins = bool(config.data.augment_case)

        blocks, offered = task.blocks(), placement.places
        choice = progress.split = team.run_on_leader(
            lambda: choose_split(task, offered, loader, progress.split)
        )
        plan = make_plan(blocks, choice.balance, [offered[index] for index in choice.devices])
        row_rules = tied_twins(task) if progress.ties_twins else fast_rows(task, progress)
        job = task.job(plan, will_load=start is not None, row_rules=row_rules)
        engine = stack.enter_context(closing(backend.start(job, team)))
        engine.log_device_findings()
        if start:
            _load_state(engine, start, task, progress)
        log.info(
            f"{len(plan.stages)} stage(s) on {len(plan.places)} lane(s), {choice.chunks} chunk(s), "
            f"{progress.batches_per_epoch:,} batches an epoch:\n"
            + stage_table(plan, blocks, engine.parameter_counts())
        )
        advise_on_chunks(choice.chunks, loader.tokens_per_batch)
        advise_on_precision(config, plan.places)

        team.run_on_leader(partial(separate_hard_links, folder))
        stop, reporter = stack.enter_context(StopRequest(team)), Reporter()
        if team.is_leader:
            config_text = command.to_yaml(_with_chosen_split(config, choice, plan))
            if (existing := start and start.existing) and not existing.is_from_fairseq:
                begin_resumed_run(folder, config_text, command.to_yaml(existing.config))
            else:
                begin_new_run(folder, config_text)
            run_log.open(folder)
            keep_all_metrics = bool(start and start.keeps_all_metrics)
            reporter = FolderReporter(config, progress, config_text, keep_all_metrics)
            stack.callback(reporter.close)
        trainer = Trainer(
            task, engine, team, stop, reporter, progress, loader, valid, choice.chunks, reference
        )
        if start and saved_best:
            try:
                trainer.score_to_beat = _score_to_beat(saved_best, trainer, start)
            except StoppedBySignal as stopped:  # The checkpoint is as it was.
                return 128 + stopped.signal
            except StoppedByFailure:
                stop.raise_failure()
        del start, saved_best  # Both keep files open, whose room on the disk a save should free.
        return trainer.run()


def _initial_progress(
    team: Team, start: StartingPoint | None, config: Config, loader: Loader, data: TrainingData
) -> tuple[Progress, SavedBest | None]:
    """Return the progress to train on from, and the folder's best checkpoint if it still counts."""
    stored = start.checkpoint.progress if start else Progress()
    existing = start.existing if start else None
    deciding = [valid_set.split for valid_set in data.valid if valid_set.picks_best]
    identify = partial(identify_run, replace(stored), existing, config, loader, deciding)
    progress = team.run_on_leader(identify)
    had_teacher = start and not start.is_new_run and start.checkpoint.config.data.teacher
    if (teacher := config.data.teacher) and not had_teacher:
        progress.lineage = team.run_on_leader(partial(with_teachers, progress.lineage, teacher))
    if start and start.checkpoint.config.data.preference != config.data.preference:
        progress.interval, progress.whole_epoch = Meter(), Meter()  # They sum another loss.
    _fit_epoch_position(progress, loader)
    plan_updates(config, progress, loader.count_batches)
    if not (start and deciding):
        return progress, None
    if not are_scores_comparable(start.checkpoint.config, stored, config, progress.valid_checksum):
        forget_scores(progress)
    if not existing or config.checkpoint.reset_meters or config.checkpoint.reset_optimizer:
        return progress, None
    return progress, team.run_on_leader(partial(read_saved_best, config, progress.valid_checksum))


def _score_to_beat(saved_best: SavedBest, trainer: Trainer, start: StartingPoint) -> float | None:
    """Return the best checkpoint's score, and validate it again if the validation has changed."""
    best, progress = saved_best.checkpoint, trainer.progress
    if saved_best.score is not None:
        if progress.best is None:
            progress.best, progress.best_update = saved_best.score, best.progress.num_updates
        return saved_best.score
    if progress.best is not None and progress.best_update in (None, best.progress.num_updates):
        return progress.best
    log.info(f"validation has changed since {BEST} was saved, so that is scored again")
    forget_scores(progress)
    trainer.engine.load(best.weights_to_use(BEST))
    trainer.rescore_best(best.progress.num_updates)
    _load_state(trainer.engine, start, trainer.task, progress)
    return progress.best


def _fit_epoch_position(progress: Progress, loader: Loader) -> None:
    """Keep the share of the epoch that is done, if the data or the batch size has changed."""
    batches = loader.count_batches(progress.epoch)
    if progress.batches_per_epoch not in (0, batches):
        log.warning(f"an epoch had {progress.batches_per_epoch:,} batches, and now has {batches:,}")
        progress.batches_done = progress.batches_done * batches // progress.batches_per_epoch
    if progress.settled and progress.batches_done >= batches:
        progress.epoch, progress.batches_done = progress.epoch + 1, 0
    progress.batches_per_epoch = loader.count_batches(progress.epoch)


def _load_state(engine: Engine, start: StartingPoint, task: Task, progress: Progress) -> None:
    """Load the starting point's weights, and its optimiser state if that fits this run."""
    checkpoint, tensors = start.checkpoint, start.tensors_for(task)
    before, now = (config.optimization.optimizer for config in (checkpoint.config, task.config))
    if before != now:
        # Two optimisers may have state of one name and shape, but never of one meaning.
        engine.load(replace(checkpoint, tensors=tensors).without_optimizer)
        if progress.optimizer_steps:
            log.warning(
                f"{start.path} has the state of --optimizer {before}, so {now} starts afresh"
            )
        progress.optimizer_steps = 0
    elif not engine.load(tensors):
        progress.optimizer_steps = 0
        if progress.num_updates:
            log.warning(f"{start.path} has no optimiser state, so the optimiser starts afresh")


def _with_chosen_split(config: Config, choice: SplitChoice, plan: Plan) -> Config:
    """Return the config with an automatic split written out, so that it repeats this very run."""
    if not choice.request:
        return config
    named = config.pipeline.devices
    devices = [named[index] for index in choice.devices] if named else plan.devices
    pipeline = replace(
        config.pipeline, balance=choice.balance, devices=devices, chunks=choice.chunks
    )
    return replace(config, pipeline=pipeline)
