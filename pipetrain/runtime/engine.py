"""All that a trainer knows of a backend."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from pipetrain.planning.blocks import Block
from pipetrain.planning.plan import Plan
from pipetrain.runtime.clock import LaneReport

T = TypeVar("T")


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
    seed: int = 1
    schedule: str = "1f1b"
    recompute: str = "never"
    dtype: torch.dtype | None = None
    """The lower precision to compute in. Weights and their gradients keep their own."""
    tf32: bool = False
    replicas: int = 1
    timeout: float = 600.0
    traced_updates: int = 0
    """Lanes report every span of their work in so many updates, from the first."""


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


@dataclass(frozen=True)
class AdamStep:
    number: int
    """Counted from 1; it sets the bias correction."""
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    divisor: float
    """Gradients are divided by this first: tokens, loss scale and clipping in one number."""


class Engine(Protocol):
    """A model on its lanes. Where several processes run the trainer, all make the same calls.

    State is keyed `model/NAME`, `exp_avg/NAME` and `exp_avg_sq/NAME`, where NAME is a block's name
    and a tensor's name in it. A tied weight appears once, under its first name.
    """

    def accumulate(self, batches: Sequence[Batch], loss_scale: float = 1.0) -> Totals:
        """Replace the gradients by those of the summed loss of all replicas' `batches`."""

    def step(self, adam: AdamStep) -> None: ...

    def evaluate(self, batches: Sequence[Batch]) -> Mapping[str, float]:
        """The summed results, without dropout or gradients."""

    def state(self, optimizer: bool = True) -> dict[str, Tensor]:
        """On the CPU, valid until the next step. Empty in all processes but the leader."""

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Take every weight, and Adam's moments if `state` has them. Each lane reads its own."""

    def modules(self) -> dict[str, nn.Module]:
        """Every block's module by name, to run until the next step. Only the leader gets them."""

    def parameter_counts(self) -> list[int]:
        """Of each stage."""

    def close(self) -> None: ...


class Team(Protocol):
    """The processes that run the same command. The leader alone writes and decides."""

    is_leader: bool

    def decide(self, function: Callable[[], T]) -> T:
        """Run `function` in the leader, and give every process its result or its error."""

    def highest(self, value: int) -> int:
        """The largest value that any process passed."""


class Solo:
    """The team of a backend in which one process runs the command."""

    is_leader = True

    def decide(self, function: Callable[[], T]) -> T:
        return function()

    def highest(self, value: int) -> int:
        return value
