"""What the pipeline flags settle of a split, and what is chosen for the rest."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipetrain.planning.blocks import Block
from pipetrain.planning.placement import Place, default_chunks
from pipetrain.planning.plan import as_flag
from pipetrain.schema import Config, PipelineConfig

# With fewer tokens than this, a chunk costs more in overhead than it saves of the bubble.
_LEAST_TOKENS = {"cpu": 64, "cuda": 512}
_SENTENCE_TOKENS = 32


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


def batch_tokens(config: Config) -> int:
    """About how many a full batch has on each side, known before any data is read."""
    data = config.data
    return min(filter(None, [data.max_tokens, (data.batch_size or 0) * _SENTENCE_TOKENS]))


def usual_chunks(config: Config, places: Sequence[Place]) -> int:
    """Fewer for a small batch, but always one for each lane."""
    lanes, least = len(set(places)), min(_LEAST_TOKENS[place.kind] for place in places)
    return max(lanes, min(default_chunks(lanes), batch_tokens(config) // least))


def given_chunks(config: Config, places: Sequence[Place]) -> int | None:
    """None if they are the planner's to choose, as they are by default when the balance is."""
    pipeline = config.pipeline
    if pipeline.chunks is None and (isinstance(pipeline.balance, list) or len(places) == 1):
        return usual_chunks(config, places)
    return pipeline.chunks if isinstance(pipeline.chunks, int) else None


def as_flags(balance: Sequence[int], places: Sequence[object], chunks: int) -> str:
    return (
        f"--pipeline-balance '{as_flag(balance)}' --pipeline-devices '{as_flag(places)}' "
        f"--pipeline-chunks {chunks}"
    )
