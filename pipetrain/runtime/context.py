"""What a block's module is told about the call that it is in."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pipetrain.planning.blocks import derive_seed
from pipetrain.runtime.quantized import QuantizedMatrix

T = TypeVar("T")

_SEED_STRIDE = 0x9E3779B97F4A7C15  # From the golden ratio, so that a step changes all the bits.

_block_seed = lru_cache(1024)(derive_seed)  # Each step of decoding asks for the same ones.


@dataclass
class Backward:
    """The one backward pass that will follow a stage's forward pass."""

    loss_weight: float = 1.0
    """Gradients are those of the loss times this."""
    deferred: list[Callable[[], object]] | None = None
    """Work on weights' gradients that waits for a pass of its own. None does such work at once."""
    _additions: dict[Tensor, Tensor] | None = None

    def run(self, roots: list[tuple[Tensor, Tensor]]) -> None:
        """Backpropagate from pairs of an output and its gradient."""
        roots = [(output, grad) for output, grad in roots if output.requires_grad]
        if roots:
            with self._adding_together():
                torch.autograd.backward(
                    [output for output, _ in roots], [grad for _, grad in roots]
                )

    def run_or_defer(self, work: Callable[[], object]) -> None:
        """Compute a weight's gradient now, or leave it to `run_deferred`."""
        if self.deferred is None:
            work()
        else:
            self.deferred.append(work)

    def run_deferred(self) -> None:
        """Compute the weights' gradients that have waited, and free each one's tensors in turn."""
        with torch.no_grad(), self._adding_together():
            while self.deferred:
                self.deferred.pop(0)()

    def add_at_end(self, grad: Tensor, addend: Tensor) -> None:
        """Add to a small gradient by the end of this pass, in one launch with all the others."""
        if self._additions is None or grad in self._additions:
            grad.add_(addend)
        else:
            self._additions[grad] = addend

    @contextmanager
    def _adding_together(self) -> Iterator[None]:
        additions = self._additions = {}
        try:
            yield
        finally:
            self._additions = None
        if additions:
            torch._foreach_add_(list(additions), list(additions.values()))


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
    shared: dict[Hashable, Any] | None = None
    """What the blocks of one stage have in common during one pass. See `once`."""
    seeds_used: int = 0

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return `make()`, which only the first block to ask for `key` in this pass calls."""
        if self.shared is None:
            return make()
        if key not in self.shared:
            self.shared[key] = make()
        return self.shared[key]

    def next_seed(self) -> int:
        """Return a new seed for each place in the block that draws random numbers."""
        self.seeds_used += 1
        return (self.seed + self.seeds_used * _SEED_STRIDE) % (1 << 63)

    def for_pass(self) -> "Context":
        """Return a copy for one pass through a stage's blocks."""
        return self._copy(shared={})

    def for_block(self, name: str) -> "Context":
        """Return a copy with the seed of the block of this name."""
        return self._copy(seed=_block_seed(self.seed, name))

    def _copy(self, **changes: Any) -> "Context":
        copy = object.__new__(Context)  # A tenth of the time that `replace` takes.
        vars(copy).update(vars(self), **changes)
        return copy

    def cast(self, tensor: Any) -> Any:
        """Return a tensor, or None, in the precision in which to multiply.

        A quantised matrix stays as it is, for each product to read.
        """
        if self.dtype is None or tensor is None or type(tensor) is QuantizedMatrix:
            return tensor
        if type(tensor) is not nn.Parameter or (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor.to(self.dtype)
        if (cast := self.casts.get(tensor)) is None:
            cast = self.casts[tensor] = tensor.detach().to(self.dtype)
        return cast

    def cast_together(self, weights: Iterable[Tensor]) -> None:
        """Convert the weights that `cast` will be asked for, which a GPU does in one launch."""
        missing = [w for w in weights if w.dtype != self.dtype and w not in self.casts]
        if missing:
            with torch.no_grad():
                casts = [torch.empty_like(weight, dtype=self.dtype) for weight in missing]
                torch._foreach_copy_(casts, missing)
            self.casts.update(zip(missing, casts, strict=True))
