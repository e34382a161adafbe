"""What lanes are given to do, and what they report."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pipetrain.planning.blocks import Block
from pipetrain.planning.plan import Plan
from pipetrain.runtime.clock import LaneReport
from pipetrain.runtime.cores import usable_cores
from pipetrain.runtime.jit import can_compile
from pipetrain.runtime.optimizer import Optimizer
from pipetrain.schema import CommonConfig


def compute_dtype(common: CommonConfig) -> torch.dtype | None:
    return torch.bfloat16 if common.bf16 else torch.float16 if common.fp16 else None


def set_up_kernels(tf32: bool) -> None:
    """For a process that is the launcher's own; a user's script keeps its settings."""
    # torch prefers it on recent GPUs, but it compiles for each new shape, and few shapes repeat.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # The CPU's bf16 kernels are cached by shape too. A thousand of them pin gigabytes of heap.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
    if not can_compile():  # oneDNN compiles too, and fails instead of doing without.
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    if tf32:
        torch.set_float32_matmul_precision("high")


class Chunk(NamedTuple):
    """A micro-batch. Every stage has it; only what blocks write travels."""

    data: Any
    """Anything with a `to(device, non_blocking=...)` method."""
    seed: int = 0


Batch = Sequence[Chunk]


@dataclass(frozen=True)
class Job:
    """What an engine is built from. It can be pickled."""

    make_blocks: Callable[[], Sequence[Block]]
    plan: Plan
    optimizer: Optimizer
    seed: int = 1
    starts_empty: bool = False
    """The weights will be loaded, so none are drawn."""
    thread_safe: bool = False
    """A module may serve several threads at once."""
    uses_average: bool = False
    """Evaluation and decoding take the weights' moving averages, where the optimiser keeps any."""
    schedule: str = "1f1b"
    recompute: str = "never"
    dtype: torch.dtype | None = None
    """The lower precision to compute in. Weights and their gradients keep their own."""
    tf32: bool = False
    replicas: int = 1
    timeout: float = 600.0
    traced_updates: int = 0
    """Lanes report every span of their work in so many updates, from the first."""
    cores: int = field(default_factory=usable_cores)
    """Of all the lanes on this host together."""


@dataclass(frozen=True)
class Totals:
    """What one lane, or all of them, found in the batches of one update."""

    results: Mapping[str, float]
    """Each value that the last block writes, summed over chunks."""
    squared_norm: float
    """Of the summed gradient, with a tied weight counted once."""
    lanes: tuple[LaneReport, ...] = field(default=(), compare=False)

    @staticmethod
    def of(parts: Sequence["Totals"]) -> "Totals":
        results: dict[str, float] = {}
        for part in parts:
            for name, value in part.results.items():
                results[name] = results.get(name, 0.0) + value
        lanes = tuple(lane for part in parts for lane in part.lanes)
        return Totals(results, sum(part.squared_norm for part in parts), lanes)
