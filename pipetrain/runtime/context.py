"""What a block's module is told about the call that it is in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pipetrain.planning.blocks import derive_seed

_STRIDE = 0x9E3779B97F4A7C15  # From the golden ratio, so that a step changes all of a seed's bits.


@dataclass
class Backward:
    """The one backward pass that will follow a stage's forward pass."""

    loss_weight: float = 1.0
    """Gradients are those of the loss times this."""
    roots: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Values with their gradients, from a block that has differentiated its loss itself."""
    deferred: list[Callable[[], object]] | None = None
    """Where weights' gradients wait for a pass of their own; None to take them at once."""

    def for_weights(self, work: Callable[[], object]) -> None:
        if self.deferred is None:
            work()
        else:
            self.deferred.append(work)

    def run_deferred(self) -> None:
        """Each piece's tensors are freed as soon as it is done."""
        with torch.no_grad():
            while self.deferred:
                self.deferred.pop(0)()

    def run(self, roots: list[tuple[Tensor, Tensor]]) -> None:
        wanted = [root for root in [*roots, *self.roots] if root[0].requires_grad]
        self.roots.clear()
        if wanted:
            torch.autograd.backward([root[0] for root in wanted], [root[1] for root in wanted])


@dataclass
class Context:
    data: Any = None
    """The chunk's data, on this block's device."""
    seed: int = 0
    """Of the chunk and the block, so that a recomputation or another split draws the same."""
    recomputing: bool = False
    """This call repeats an earlier one, and must not repeat its side effects."""
    backward: Backward = field(default_factory=Backward)
    dtype: torch.dtype | None = None
    casts: dict[Tensor, Tensor] = field(default_factory=dict)
    caches: dict[Any, Any] = field(default_factory=dict)
    """In decoding, what each module keeps from token to token of one batch."""
    draws: int = 0
    tape: Any = None
    """Where a built-in layer records its backward pass, while one is wanted."""

    def next_seed(self) -> int:
        """A seed for each place in the block that draws random numbers."""
        self.draws += 1
        return (self.seed + self.draws * _STRIDE) % (1 << 63)

    def for_block(self, name: str) -> "Context":
        own = object.__new__(Context)  # A tenth of the time that `replace` takes.
        vars(own).update(vars(self), seed=derive_seed(self.seed, name))
        return own

    def cast(self, weight: Any) -> Any:
        """The weight in the precision to compute in; converted once for all chunks of a step."""
        if self.dtype is None or weight is None:
            return weight
        if weight not in self.casts:
            self.casts[weight] = weight.detach().to(self.dtype)
        return self.casts[weight]
