"""What lanes are given to do, and what they report."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pipetrain.planning.blocks import Block
from pipetrain.planning.plan import Plan
from pipetrain.runtime.clock import LaneReport
from pipetrain.runtime.cores import usable_cores
from pipetrain.runtime.jit import can_compile
from pipetrain.runtime.optimizer import Optimizer, RowRules
from pipetrain.schema import CommonConfig

_switching = threading.Lock()


def compute_dtype(common: CommonConfig) -> torch.dtype | None:
    """Return the 16-bit type that the flags ask for, or None for full precision."""
    return torch.bfloat16 if common.bf16 else torch.float16 if common.fp16 else None


def configure_torch(tf32: bool) -> None:
    """Set torch's process-wide switches. A user's script that uses `Pipeline` keeps its own."""
    # torch prefers cuDNN's attention on recent GPUs, but it compiles anew for almost every batch.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # From 2.13, torch hands a few CUDA operators to Triton, which fails without a C compiler.
    if python_native := getattr(torch.backends, "python_native", None):
        with _switching:  # It rewrites torch's dispatch table, and lanes start at the same time.
            if python_native.triton.enabled:
                python_native.triton.enabled = False
    # The CPU's bf16 kernels are cached by shape too. A thousand of them pin gigabytes of heap.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
    if not can_compile():  # oneDNN compiles too, and fails instead of doing without.
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    if tf32:
        torch.set_float32_matmul_precision("high")


class Chunk(NamedTuple):
    """A micro-batch. Every stage is given it; only what blocks write travels between stages."""

    data: Any
    """Anything with a `to(device, non_blocking=...)` method."""
    seed: int = 0


Batch = Sequence[Chunk]
DeviceCheck = Callable[[str, torch.dtype | None], Sequence[str]]
"""Fits the blocks' operators to a device and a precision, and returns lines for the log."""


@dataclass(frozen=True)
class Job:
    """All that an engine is built from. Picklable."""

    make_blocks: Callable[[], Sequence[Block]]
    plan: Plan
    optimizer: Optimizer
    seed: int = 1
    row_rules: Mapping[str, RowRules] = field(default_factory=dict)
    """The rows that learn faster or are tied, by the name of their weight."""
    starts_empty: bool = False
    """The weights will be loaded, so none are drawn."""
    thread_safe: bool = False
    """A module may serve several threads at once."""
    uses_average: bool = False
    """Evaluation and decoding take the weights' moving averages, if the optimizer keeps any."""
    schedule: str = "1f1b"
    recompute: str = "never"
    dtype: torch.dtype | None = None
    """The lower precision to compute in. Weights and their gradients keep their own."""
    tf32: bool = False
    check_device: DeviceCheck | None = None
    replicas: int = 1
    timeout: float = 600.0
    traced_updates: int = 0
    """Lanes report every span of their work in this many updates, from the first."""
    cores: int = field(default_factory=usable_cores)
    """The cores that all the lanes on this host have between them."""


@dataclass(frozen=True)
class Totals:
    """The sums of one lane, or of all lanes, over the batches of one update."""

    results: Mapping[str, float]
    """Each value that the last block writes, summed over chunks."""
    squared_norm: float
    """The squared norm of the summed gradient, with a tied weight counted once."""
    lanes: tuple[LaneReport, ...] = field(default=(), compare=False)

    @staticmethod
    def combine(parts: Sequence["Totals"]) -> "Totals":
        """Add up the totals of several lanes."""
        results: dict[str, float] = {}
        for part in parts:
            for name, value in part.results.items():
                results[name] = results.get(name, 0.0) + value
        lanes = tuple(lane for part in parts for lane in part.lanes)
        return Totals(results, sum(part.squared_norm for part in parts), lanes)
