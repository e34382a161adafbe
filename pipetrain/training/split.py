"""Settling the balance and the chunks, and showing the result."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from pipetrain.planning.blocks import Block, describe
from pipetrain.planning.placement import Place
from pipetrain.planning.plan import Plan, as_flag
from pipetrain.schema import Config
from pipetrain.training.loader import Loader

log = logging.getLogger(__name__)

_CHUNKS_PER_LANE = 4
_FEW_TOKENS = 32


@dataclass(frozen=True)
class SplitChoice:
    balance: list[int]
    devices: list[int]
    """For each stage, an index into the places that were offered."""
    chunks: int
    request: str = ""
    """What an automatic choice was made for; a resumed run keeps it while this is the same."""


def default_chunks(lanes: int) -> int:
    return 1 if lanes == 1 else _CHUNKS_PER_LANE * lanes


def choose_split(
    config: Config,
    blocks: Sequence[Block],
    places: Sequence[Place],
    loader: Loader,
    earlier: SplitChoice | None = None,
) -> SplitChoice:
    pipeline, lanes = config.pipeline, len(set(places))
    balance = pipeline.balance if isinstance(pipeline.balance, list) else None
    if balance is None and len(places) == 1:
        balance = [len(blocks)]
    if balance is not None and pipeline.chunks != "auto" and not pipeline.memory_cap:
        chunks = pipeline.chunks or default_chunks(lanes)
        return SplitChoice(balance, list(range(len(places))), chunks)

    asked = pipeline.balance, pipeline.chunks, pipeline.memory_cap, list(map(str, places))
    if earlier and earlier.request == repr(asked):
        choice, verb = earlier, "keeping"
    else:
        from pipetrain.training.autosplit import choose

        balance, chosen, chunks = choose(config, blocks, places, balance, loader.sample())
        choice = SplitChoice(balance, [places.index(p) for p in chosen], chunks, repr(asked))
        verb = "chose"
    log.info(
        f"{verb} --pipeline-balance {as_flag(choice.balance)} "
        f"--pipeline-devices {as_flag([places[index] for index in choice.devices])} "
        f"--pipeline-chunks {choice.chunks}"
    )
    return choice


def advise_on_chunks(chunks: int, tokens_per_batch: float) -> None:
    if chunks > 1 and tokens_per_batch / chunks < _FEW_TOKENS:
        log.warning(
            f"a batch has about {tokens_per_batch:.0f} target tokens for {chunks} chunks, so each "
            "chunk is mostly overhead. Fewer --pipeline-chunks would be faster."
        )


def stage_table(plan: Plan, blocks: Sequence[Block], parameters: Sequence[int]) -> str:
    rows = [("stage", "place", "parameters", "blocks")]
    for stage, own in enumerate(plan.stages):
        names = describe([blocks[index] for index in own])
        rows.append((str(stage), plan.devices[stage], f"{parameters[stage]:,}", names))
    a, b, c = (max(len(row[column]) for row in rows) for column in range(3))
    return "\n".join(f"  {row[0]:>{a}}  {row[1]:<{b}}  {row[2]:>{c}}  {row[3]}" for row in rows)
