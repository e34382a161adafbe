"""Choosing a run's balance and chunk count, and showing the result."""

import logging
from collections.abc import Sequence
from textwrap import indent

from pipetrain.loading.batches import Loader
from pipetrain.models.task import Task
from pipetrain.planning.blocks import Block, describe_blocks
from pipetrain.planning.choice import SplitChoice, format_split_flags, given_balance, given_chunks
from pipetrain.planning.placement import Place
from pipetrain.planning.plan import Plan
from pipetrain.profiling.forecast import forecast
from pipetrain.schema import Config
from pipetrain.system.text_table import format_table

log = logging.getLogger(__name__)

_FEW_TOKENS = 32


def choose_split(
    task: Task, places: Sequence[Place], loader: Loader, earlier: SplitChoice | None = None
) -> SplitChoice:
    """Return the split that the flags give, or else the planner's.

    A resumed run keeps its `earlier` choice while the planner's inputs are the same.
    """
    config, blocks = task.config, task.blocks()
    pipeline = config.pipeline
    balance, chunks = given_balance(pipeline, blocks, places), given_chunks(config, places)
    if balance and chunks:
        if pipeline.memory_cap:
            _plan_within_memory(task, places, loader)
        return SplitChoice(balance, list(range(len(places))), chunks)

    request = _planner_inputs(config, places)
    if earlier and earlier.request == request:
        choice, verb = earlier, "keeping"
    else:
        plan, chunks = _plan_within_memory(task, places, loader)
        devices = [places.index(plan.places[lane]) for lane in plan.lane_of]
        choice, verb = SplitChoice(plan.balance, devices, chunks, request), "chose"
    chosen = [places[index] for index in choice.devices]
    log.info(f"{verb} {format_split_flags(choice.balance, chosen, choice.chunks)}")
    return choice


def _plan_within_memory(task: Task, places: Sequence[Place], loader: Loader) -> tuple[Plan, int]:
    """Profile the model, and return the best plan with its chunk count. Refuse if none fits."""
    best = forecast(task.config, task.blocks(), places, loader.sample(), make_blocks=task.blocks)
    best.check_memory()
    log.info(
        f"{best.wps:,.0f} wps with a bubble of {best.prediction.bubble:.0%}. {best.assumption}"
    )
    return best.prediction.plan, best.chunks


def _planner_inputs(config: Config, places: Sequence[Place]) -> str:
    """Return, as text, the settings whose change may make an earlier choice slow or too large."""
    pipeline, data, common = config.pipeline, config.data, config.common
    split = pipeline.balance, pipeline.chunks, pipeline.memory_cap, *map(str, places)
    work = pipeline.schedule, pipeline.checkpoint, data.max_tokens, data.batch_size
    growth = filter(None, [data.augment_case, data.subword_dropout])
    return repr((*split, *work, common.fp16 or common.bf16, *growth))


def advise_on_chunks(chunks: int, tokens_per_batch: float) -> None:
    """Warn if the chunks are so small that they are mostly overhead."""
    if chunks > 1 and tokens_per_batch / chunks < _FEW_TOKENS:
        log.warning(
            f"a batch has about {tokens_per_batch:.0f} target tokens for {chunks} chunks, so each "
            "chunk is mostly overhead. Fewer --pipeline-chunks would be faster."
        )


def stage_table(plan: Plan, blocks: Sequence[Block], parameters: Sequence[int]) -> str:
    """Return a table with each stage's device, parameter count and blocks."""
    rows = [
        (
            stage,
            plan.devices[stage],
            f"{parameters[stage]:,}",
            describe_blocks(blocks[indices.start : indices.stop]),
        )
        for stage, indices in enumerate(plan.stages)
    ]
    return indent(format_table(("stage", "place", "parameters", "blocks"), "><><", rows), "  ")
