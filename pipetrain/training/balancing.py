"""Settling the balance and the chunks, and showing the result."""

import logging
from collections.abc import Sequence
from textwrap import indent

from pipetrain.loading.batches import Loader
from pipetrain.models.task import Task
from pipetrain.planning.blocks import Block, describe
from pipetrain.planning.choice import SplitChoice, as_flags, given_balance, given_chunks
from pipetrain.planning.placement import Place, default_chunks
from pipetrain.planning.plan import Plan
from pipetrain.profiling.forecast import forecast
from pipetrain.schema import Config
from pipetrain.system.text_table import aligned

log = logging.getLogger(__name__)

_FEW_TOKENS = 32


def choose_split(
    task: Task, places: Sequence[Place], loader: Loader, earlier: SplitChoice | None = None
) -> SplitChoice:
    config, blocks = task.config, task.blocks()
    pipeline = config.pipeline
    balance, chunks = given_balance(pipeline, blocks, places), given_chunks(config, places)
    most = default_chunks(len(set(places)))
    if chunks and pipeline.chunks is None and earlier and earlier.chunks == most:
        chunks = most  # A run that began with these keeps them, since they decide its dropout.
    if balance and chunks:
        if pipeline.memory_cap:
            _forecast(task, places, loader)
        return SplitChoice(balance, list(range(len(places))), chunks)

    request = _request(config, places)
    if earlier and earlier.request == request:
        choice, verb = earlier, "keeping"
    else:
        plan, chunks = _forecast(task, places, loader)
        devices = [places.index(plan.places[lane]) for lane in plan.lane_of]
        choice, verb = SplitChoice(plan.balance, devices, chunks, request), "chose"
    chosen = [places[index] for index in choice.devices]
    log.info(f"{verb} {as_flags(choice.balance, chosen, choice.chunks)}")
    return choice


def _forecast(task: Task, places: Sequence[Place], loader: Loader) -> tuple[Plan, int]:
    """Refuses what does not fit in memory."""
    found = forecast(task.config, task.blocks(), places, loader.sample(), make_blocks=task.blocks)
    found.check_memory()
    log.info(
        f"{found.wps:,.0f} wps with a bubble of {found.prediction.bubble:.0%}. {found.assumption}"
    )
    return found.prediction.plan, found.chunks


def _request(config: Config, places: Sequence[Place]) -> str:
    """With a change in any of this, an earlier choice may be slow or may not fit."""
    pipeline, data, common = config.pipeline, config.data, config.common
    asked = pipeline.balance, pipeline.chunks, pipeline.memory_cap, *map(str, places)
    work = pipeline.schedule, pipeline.checkpoint, data.max_tokens, data.batch_size
    return repr((*asked, *work, common.fp16 or common.bf16))


def advise_on_chunks(chunks: int, tokens_per_batch: float) -> None:
    if chunks > 1 and tokens_per_batch / chunks < _FEW_TOKENS:
        log.warning(
            f"a batch has about {tokens_per_batch:.0f} target tokens for {chunks} chunks, so each "
            "chunk is mostly overhead. Fewer --pipeline-chunks would be faster."
        )


def stage_table(plan: Plan, blocks: Sequence[Block], parameters: Sequence[int]) -> str:
    rows = [
        (
            stage,
            plan.devices[stage],
            f"{parameters[stage]:,}",
            describe(blocks[own.start : own.stop]),
        )
        for stage, own in enumerate(plan.stages)
    ]
    return indent(aligned(("stage", "place", "parameters", "blocks"), "><><", rows), "  ")
