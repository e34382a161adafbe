"""What a block's module is told about the call that it is in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pipetrain.planning.blocks import derive_seed

_SEED_STRIDE = 0x9E3779B97F4A7C15  # From the golden ratio, so that a step changes all the bits.


@dataclass
class Backward:
    """The one backward pass that will follow a stage's forward pass."""

    loss_weight: float = 1.0
    """Gradients are those of the loss times this."""
    deferred: list[Callable[[], object]] | None = None
    """Work on weights' gradients that waits for a pass of its own. None does such work at once."""

    def run(self, roots: list[tuple[Tensor, Tensor]]) -> None:
        """Backpropagate from pairs of an output and its gradient."""
        roots = [(output, grad) for output, grad in roots if output.requires_grad]
        if roots:
            torch.autograd.backward([output for output, _ in roots], [grad for _, grad in roots])

    def run_or_defer(self, work: Callable[[], object]) -> None:
        """Compute a weight's gradient now, or leave it to `run_deferred`."""
        if self.deferred is None:
            work()
        else:
            self.deferred.append(work)

    def run_deferred(self) -> None:
        """Compute the weights' gradients that have waited, and free each one's tensors in turn."""
        with torch.no_grad():
            while self.deferred:
                self.deferred.pop(0)()


@dataclass
class Context:
    """The first argument of every block and layer."""

    data: Any = None
    """The chunk's data, on this block's device."""
    seed: int = 0
    """The seed of the chunk and the block, so that a recomputation or another split draws alike."""
    recomputing: bool = False
    """Whether this call repeats an earlier one, and so must not repeat its side effects."""
    backward: Backward = field(default_factory=Backward)
    dtype: torch.dtype | None = None
    """The lower precision in which to multiply, if any."""
    casts: dict[Tensor, Tensor] = field(default_factory=dict)
    """Each weight in that precision, converted once for all chunks of an update."""
    is_decoding: bool = False
    caches: dict[Any, Any] = field(default_factory=dict)
    """In decoding, what each module keeps from token to token of one batch."""
    seeds_used: int = 0

    def next_seed(self) -> int:
        """Return a new seed for each place in the block that draws random numbers."""
        self.seeds_used += 1
        return (self.seed + self.seeds_used * _SEED_STRIDE) % (1 << 63)

    def for_block(self, name: str) -> "Context":
        """Return a copy with the seed of the block of this name."""
        copy = object.__new__(Context)  # A tenth of the time that `replace` takes.
        vars(copy).update(vars(self), seed=derive_seed(self.seed, name))
        return copy

    def cast(self, tensor: Any) -> Any:
        """Return a tensor, or None, in the precision in which to multiply."""
        if self.dtype is None or tensor is None:
            return tensor
        if type(tensor) is not nn.Parameter or (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor.to(self.dtype)
        if (cast := self.casts.get(tensor)) is None:
            cast = self.casts[tensor] = tensor.detach().to(self.dtype)
        return cast
