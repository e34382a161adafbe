"""What the pipeline flags settle of a split, and what is chosen for the rest."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipetrain.planning.blocks import Block
from pipetrain.planning.placement import Place, default_chunks
from pipetrain.planning.plan import as_flag
from pipetrain.schema import PipelineConfig


@dataclass(frozen=True)
class SplitChoice:
    balance: list[int]
    devices: list[int]
    """For each stage, an index into the places that were offered."""
    chunks: int
    request: str = ""
    """What an automatic choice was made for; a resumed run keeps it while this is the same."""


def given_balance(
    pipeline: PipelineConfig, blocks: Sequence[Block], places: Sequence[Place]
) -> list[int] | None:
    """None if it is the planner's to choose."""
    if isinstance(pipeline.balance, list):
        return pipeline.balance
    return [len(blocks)] if len(places) == 1 else None


def given_chunks(pipeline: PipelineConfig, places: Sequence[Place]) -> int | None:
    """None if they are the planner's to choose, as they are by default when the balance is."""
    if pipeline.chunks is None and (isinstance(pipeline.balance, list) or len(places) == 1):
        return default_chunks(len(set(places)))
    return pipeline.chunks if isinstance(pipeline.chunks, int) else None


def as_flags(balance: Sequence[int], places: Sequence[object], chunks: int) -> str:
    return (
        f"--pipeline-balance '{as_flag(balance)}' --pipeline-devices '{as_flag(places)}' "
        f"--pipeline-chunks {chunks}"
    )
