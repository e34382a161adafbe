"""Setting a run up: folder, starting point, data, split and engine, in the order they can fail."""

import logging
import socket
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pipetrain.backends import load_backend
from pipetrain.backends.placing import Placement
from pipetrain.checkpoints.folder import BEST, separate_hard_links
from pipetrain.checkpoints.lock import claim
from pipetrain.checkpoints.progress import Progress
from pipetrain.data.corpora.report import report
from pipetrain.data.finetuning import for_finetuning
from pipetrain.data.tokenizers.interface import asked_tokens
from pipetrain.data.training_data import TrainingData, open_training_data
from pipetrain.errors import UserError
from pipetrain.evaluation.scores import prepare_to_score
from pipetrain.loading.batches import Loader
from pipetrain.models.task import Task, check_balance
from pipetrain.planning.choice import SplitChoice
from pipetrain.planning.plan import Plan, make_plan
from pipetrain.reporting.records import Records, log_of
from pipetrain.reporting.reporter import FolderReporter, Reporter
from pipetrain.reporting.run_log import RunLog, append_failure, held_log, opened_by_failure
from pipetrain.runtime.engine import Engine
from pipetrain.runtime.team import Team, leader_first
from pipetrain.schema import Config
from pipetrain.training.balancing import advise_on_chunks, choose_split, stage_table
from pipetrain.training.first_weights import trained_rows
from pipetrain.training.incumbent import Incumbent, find_incumbent, forget_scores, scores_alike
from pipetrain.training.learning_rates import plan_updates
from pipetrain.training.ownership import identify
from pipetrain.training.precision import advise_on_precision
from pipetrain.training.resume import NEW_TOKENS_ADVICE, Start, find_start
from pipetrain.training.stopping import Stopped, StopRequest
from pipetrain.training.text_settings import with_text_settings
from pipetrain.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Order:
    """What the command line asks of a run."""

    config: Config
    given: Collection[str]
    """The keys that the command sets."""
    as_fairseq: bool
    """The command is one that fairseq-train takes, and means what it means there."""
    announce: Callable[[], None]
    """Logs where the other keys came from."""
    to_yaml: Callable[[Config], str]


def train(order: Order, placement: Placement, notes: Sequence[logging.LogRecord] = ()) -> int:
    """Every process of a team runs this. Returns the exit status. `notes` were logged before."""
    with held_log(notes) as held:
        try:
            return _train(order, placement, held)
        except Exception as error:
            if held.target or not isinstance(error, UserError):
                append_failure(log_of(Path(order.config.checkpoint.save_dir)), error)
            raise


def _train(order: Order, placement: Placement, held: RunLog) -> int:
    config, to_yaml = order.config, order.to_yaml
    folder, backend = Path(config.checkpoint.save_dir), load_backend(placement.backend)
    with ExitStack() as stack:
        log.info(f"backend: {placement.backend}, because {placement.reason}")
        team = stack.enter_context(backend.join(config.pipeline.timeout))
        team.decide(lambda: stack.enter_context(claim(folder)))
        if team.is_leader:
            stack.enter_context(opened_by_failure(held, log_of(folder)))

        config = team.decide(lambda: order.config)  # Only the leader has measured the corpus.
        start = team.decide(partial(find_start, config, order.given, order.as_fairseq))
        config = start.config if start else config
        check_balance(config, len(placement.places))
        data = leader_first(team, partial(_open_data, config, start, team.is_leader))
        if not start or start.is_new_run:
            config = with_text_settings(config, order.given, data, order.as_fairseq)
        team.decide(order.announce)
        task = Task(config, data.tokenizer)
        if start:
            rows = team.decide(partial(trained_rows, start.checkpoint, task, start.is_new_run))
            task = replace(task, trained_rows=rows)
        pin = placement.backend == "streams" and any(p.kind == "cuda" for p in placement.places)
        loader = Loader(data.mixture, task, training=True, pin=pin)
        valid = [
            (Loader(v.split, Task(config, v.tokenizer), training=False, pin=pin), v.decides)
            for v in data.valid
        ]
        if config.validation.eval_bleu:
            for valid_set in data.valid:
                prepare_to_score(valid_set.split, valid_set.tokenizer, config.generation)
        _describe_mixture(loader)
        _check_alike(team, loader)
        own, appends = (start.own, start.appends) if start else (None, False)
        progress = start.checkpoint.progress if start else Progress()
        deciding = [one.split for one in data.valid if one.decides]
        earlier = replace(progress)
        progress = team.decide(partial(identify, progress, own, config, loader, deciding))
        _fit_position(progress, loader)
        plan_updates(config, progress)
        incumbent = None
        if start and deciding:
            checksum = progress.valid_checksum
            if not scores_alike(start.checkpoint.config, earlier, config, checksum):
                forget_scores(progress)
            if own and not (config.checkpoint.reset_meters or config.checkpoint.reset_optimizer):
                incumbent = team.decide(partial(find_incumbent, config, checksum))

        blocks, offered = task.blocks(), placement.places
        choice = progress.split = team.decide(
            lambda: choose_split(task, offered, loader, progress.split)
        )
        plan = make_plan(blocks, choice.balance, [offered[index] for index in choice.devices])
        job = task.job(plan, will_load=start is not None)
        engine = stack.enter_context(closing(backend.start(job, team)))
        if start:
            _load(engine, start, task, progress)
        log.info(
            f"{len(plan.stages)} stage(s) on {len(plan.places)} lane(s), {choice.chunks} chunk(s), "
            f"{progress.batches_per_epoch:,} batches an epoch:\n"
            + stage_table(plan, blocks, engine.parameter_counts())
        )
        advise_on_chunks(choice.chunks, loader.tokens_per_batch)
        advise_on_precision(config, plan.places)

        team.decide(partial(separate_hard_links, folder))
        stop, reporter = stack.enter_context(StopRequest(team)), Reporter()
        if team.is_leader:
            text = to_yaml(_as_chosen(config, choice, plan))
            stored = to_yaml(own.config) if own and own.tokenizer else None
            records = Records.find(folder, text, stored)
            records.begin(text, stored)
            held.open(records.log)
            if appends and records.metrics.exists():
                progress.metrics_bytes = records.metrics.stat().st_size
            reporter = stack.enter_context(closing(FolderReporter(config, progress, records, text)))
        trainer = Trainer(
            task, engine, team, stop, reporter, progress, loader, valid, choice.chunks
        )
        if start and incumbent:
            try:
                trainer.score_to_beat = _score_of(incumbent, trainer, start)
            except Stopped as stopped:  # The checkpoint is as it was.
                return 128 + stopped.signal
        del start, incumbent  # They keep files open, whose room on the disk a save should free.
        return trainer.run()


def _score_of(incumbent: Incumbent, trainer: Trainer, start: Start) -> float | None:
    """Score the best checkpoint again if the validation has changed since the run last did."""
    best, progress = incumbent.checkpoint, trainer.progress
    if incumbent.score is not None:
        if progress.best is None:
            progress.best, progress.best_update = incumbent.score, best.progress.num_updates
        return incumbent.score
    if progress.best is not None and progress.best_update in (None, best.progress.num_updates):
        return progress.best
    log.info(f"validation has changed since {BEST} was saved, so that is scored again")
    forget_scores(progress)
    trainer.engine.load(best.weights_to_use(BEST))
    trainer.score_again(best.progress.num_updates)
    _load(trainer.engine, start, trainer.task, progress)
    return progress.best


def _open_data(config: Config, start: Start | None, describe: bool) -> TrainingData:
    data, model = config.data, config.model
    if asked_tokens(data) and not (start and start.checkpoint.tokenizer):
        raise UserError(f"--add-tokens needs a model with its own tokeniser. {NEW_TOKENS_ADVICE}")
    validates = not config.validation.disable_validation
    tokenizer = start.checkpoint.tokenizer if start else None
    if start and start.is_new_run:
        tokenizer = for_finetuning(tokenizer, data)
    found = open_training_data(data, validates, tokenizer)
    if start:
        start.check_vocabulary(found.tokenizer)
    elif model.lora_rank or model.pretrained:
        raise UserError(
            "adapters and pretrained families start from a model. Add --finetune-from-model."
        )
    for corpus in found.corpora if describe else ():
        limits = model.max_source_positions, model.max_target_positions
        report(corpus, data.train_subset, *limits, data.truncate_source)
    return found


def _describe_mixture(loader: Loader) -> None:
    if len(parts := loader.mixture.parts) > 1:
        counts = loader.shares(1)
        each = (
            f"{part.name} {count:,} ({count / counts.sum():.1%}, {count / len(part):.3g} passes)"
            for part, count in zip(parts, counts, strict=True)
        )
        log.info(f"pairs in the first epoch: {', '.join(each)}")


def _check_alike(team: Team, loader: Loader) -> None:
    """Hosts with files of their own would otherwise train on without a sign, or hang."""
    own = f"{len(loader.batches_of(1)):,} batches of {loader.tokens_per_batch:,.3f} target tokens"
    leaders = team.decide(lambda: own)
    if own != leaders:
        raise UserError(
            f"rank 0 finds {leaders}, but a rank on {socket.gethostname()} finds {own}.\n"
            "  Every host needs the same DATA and flags."
        )


def _fit_position(progress: Progress, loader: Loader) -> None:
    """Keep the share of the epoch that is done, if the data or the batch size has changed."""
    batches = len(loader.batches_of(progress.epoch))
    if progress.batches_per_epoch not in (0, batches):
        log.warning(f"an epoch had {progress.batches_per_epoch:,} batches, and now has {batches:,}")
        progress.batches_done = progress.batches_done * batches // progress.batches_per_epoch
    if progress.settled and progress.batches_done >= batches:
        progress.epoch, progress.batches_done = progress.epoch + 1, 0
    progress.batches_per_epoch = len(loader.batches_of(progress.epoch))


def _load(engine: Engine, start: Start, task: Task, progress: Progress) -> None:
    checkpoint, tensors = start.checkpoint, start.tensors_for(task)
    before, now = (config.optimization.optimizer for config in (checkpoint.config, task.config))
    if before != now:
        # Two optimisers may have slots of one name and shape, but never of one meaning.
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


def _as_chosen(config: Config, choice: SplitChoice, plan: Plan) -> Config:
    """With an automatic choice written out, so that the config repeats this very run."""
    if not choice.request:
        return config
    named = config.pipeline.devices
    devices = [named[index] for index in choice.devices] if named else plan.devices
    pipeline = replace(
        config.pipeline, balance=choice.balance, devices=devices, chunks=choice.chunks
    )
    return replace(config, pipeline=pipeline)
