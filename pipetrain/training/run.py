"""Setting a run up: folder, starting point, data, split and engine, in the order they can fail."""

import logging
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from pipetrain.backends import load_backend
from pipetrain.data.corpus import open_corpus
from pipetrain.data.report import report
from pipetrain.data.split import Corpus
from pipetrain.errors import UserError
from pipetrain.planning.plan import Plan, make_plan
from pipetrain.runtime.engine import Engine, Team
from pipetrain.schema import Config
from pipetrain.training.atomic import replacing
from pipetrain.training.folder import claim
from pipetrain.training.loader import Loader
from pipetrain.training.places import Placement
from pipetrain.training.progress import Progress
from pipetrain.training.reporting import FolderReporter, Reporter, held_log
from pipetrain.training.resume import Start, find_start
from pipetrain.training.split import SplitChoice, advise_on_chunks, choose_split, stage_table
from pipetrain.training.stopping import StopRequest
from pipetrain.training.task import Task
from pipetrain.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(config: Config, placement: Placement, to_yaml: Callable[[Config], str]) -> int:
    """Every process of a team runs this. Returns the exit status."""
    folder, backend = Path(config.checkpoint.save_dir), load_backend(placement.backend)
    with ExitStack() as stack:
        held = stack.enter_context(held_log())
        log.info(f"backend: {placement.backend}, because {placement.reason}")
        team = stack.enter_context(backend.join(config.pipeline.timeout))
        team.decide(lambda: stack.enter_context(claim(folder)))

        # The leader goes first, so that it alone prepares the data and reports what is wrong.
        opened: list[tuple[Start | None, Corpus]] = []
        team.decide(lambda: opened.append(_open(config, describe=True)))
        start, corpus = opened.pop() if opened else _open(config, describe=False)
        task = Task(config, corpus.codec)
        pin = placement.backend == "streams" and any(p.kind == "cuda" for p in placement.places)
        data, valid = config.data, None
        loader = Loader(corpus.splits[data.train_subset], config, training=True, pin=pin)
        if not config.validation.disable_validation:
            valid = Loader(corpus.splits[data.valid_subset], config, training=False, pin=pin)
        progress = start.checkpoint.progress if start else Progress()
        _check_alike(team, folder, progress, loader)
        _fit_position(progress, len(loader.batches))

        blocks, offered = task.make_blocks(), placement.places
        choice = progress.split = team.decide(
            lambda: choose_split(config, blocks, offered, loader, progress.split)
        )
        plan = make_plan(blocks, choice.balance, [offered[index] for index in choice.devices])
        engine = stack.enter_context(closing(backend.start(task.job(plan), team)))
        if start:
            _load(engine, start)
            del start  # It keeps the whole checkpoint mapped.
        log.info(
            f"{len(plan.stages)} stage(s) on {len(plan.places)} lane(s), {choice.chunks} chunk(s), "
            f"{len(loader.batches):,} batches an epoch:\n"
            + stage_table(plan, blocks, engine.parameter_counts())
        )
        advise_on_chunks(choice.chunks, loader.tokens_per_batch)

        stop, reporter = stack.enter_context(StopRequest(team)), Reporter()
        if team.is_leader:
            reporter = stack.enter_context(closing(FolderReporter(config, progress, held)))
            with replacing(folder / "config.yaml") as file:
                file.write_text(to_yaml(_as_chosen(config, choice, plan)), encoding="utf-8")
        return Trainer(
            task, engine, team, stop, reporter, progress, loader, valid, choice.chunks
        ).run()


def _open(config: Config, describe: bool) -> tuple[Start | None, Corpus]:
    data, model = config.data, config.model
    start = find_start(config)
    splits = [data.train_subset] + [data.valid_subset] * (not config.validation.disable_validation)
    corpus = open_corpus(data, splits, start.checkpoint.codec if start else None)
    if start:
        start.check_vocabulary(corpus.codec, config)
    if describe:
        report(corpus, data.train_subset, model.max_source_positions, model.max_target_positions)
    return start, corpus


def _check_alike(team: Team, folder: Path, progress: Progress, loader: Loader) -> None:
    """Hosts with files of their own would otherwise train on without a sign, or hang."""
    own = (
        f"{len(loader.batches):,} batches of {loader.tokens_per_batch:,.3f} target tokens "
        f"and a run at update {progress.num_updates}"
    )
    leaders = team.decide(lambda: own)
    if own != leaders:
        raise UserError(
            f"rank 0 finds {leaders}, but a rank on {socket.gethostname()} finds {own}.\n"
            f"  Every host needs the same DATA and flags, and {folder} on a shared file system."
        )


def _fit_position(progress: Progress, batches: int) -> None:
    """Keep the share of the epoch that is done, if the data or the batch size has changed."""
    if progress.batches_per_epoch not in (0, batches):
        log.warning(f"an epoch had {progress.batches_per_epoch:,} batches, and now has {batches:,}")
        progress.batches_done = progress.batches_done * batches // progress.batches_per_epoch
    if progress.settled and progress.batches_done >= batches:
        progress.epoch, progress.batches_done = progress.epoch + 1, 0
    progress.batches_per_epoch = batches


def _load(engine: Engine, start: Start) -> None:
    checkpoint = start.checkpoint
    engine.load(checkpoint.tensors)
    if not any(key.startswith("exp_avg/") for key in checkpoint.tensors):
        checkpoint.progress.adam_steps = 0
        if checkpoint.progress.num_updates:
            log.warning(f"{start.path} has no optimiser state, so Adam starts afresh")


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
