"""What the pipeline flags settle of a split, and what is chosen for the rest."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipetrain.planning.blocks import Block
from pipetrain.planning.placement import Place, default_chunks
from pipetrain.planning.plan import format_list
from pipetrain.schema import Config, PipelineConfig

# With fewer tokens than this, a chunk costs more in overhead than it saves of the bubble.
_LEAST_TOKENS = {"cpu": 64, "cuda": 512}
_SENTENCE_TOKENS = 32


@dataclass(frozen=True)
class SplitChoice:
    """A split as a checkpoint remembers it."""

    balance: list[int]
    devices: list[int]
    """Each stage's index into the places that were offered."""
    chunks: int
    request: str = ""
    """What an automatic choice was made for; a resumed run keeps it while this is the same."""


def given_balance(
    pipeline: PipelineConfig, blocks: Sequence[Block], places: Sequence[Place]
) -> list[int] | None:
    """Return the balance that the flags fix, or None if the planner is to choose it."""
    if isinstance(pipeline.balance, list):
        return pipeline.balance
    return [len(blocks)] if len(places) == 1 else None


def batch_tokens(config: Config) -> int:
    """Estimate the tokens on each side of a full batch, before any data is read."""
    data = config.data
    return min(filter(None, [data.max_tokens, (data.batch_size or 0) * _SENTENCE_TOKENS]))


def default_chunks_for_batch(config: Config, places: Sequence[Place]) -> int:
    """Return the default chunk count: fewer for a small batch, but one for each lane at least."""
    lanes, least = len(set(places)), min(_LEAST_TOKENS[place.kind] for place in places)
    return max(lanes, min(default_chunks(lanes), batch_tokens(config) // least))


def given_chunks(config: Config, places: Sequence[Place]) -> int | None:
    """Return the chunk count that the flags fix, or None if the planner is to choose it.

    By default, the planner chooses the chunks whenever it chooses the balance.
    """
    pipeline = config.pipeline
    if pipeline.chunks is None and (isinstance(pipeline.balance, list) or len(places) == 1):
        return default_chunks_for_batch(config, places)
    return pipeline.chunks if isinstance(pipeline.chunks, int) else None


def format_split_flags(balance: Sequence[int], places: Sequence[object], chunks: int) -> str:
    """Return the command-line flags that ask for this split."""
    return (
        f"--pipeline-balance '{format_list(balance)}' --pipeline-devices '{format_list(places)}' "
        f"--pipeline-chunks {chunks}"
    )
