"""Keeping chunks and recomputation out of the state that a forward pass changes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from pipetrain.runtime.values import tensors_in


@contextmanager
def scratch_buffers(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Give the modules copies of their buffers, so that changes within the `with` are dropped."""
    saved = [(module, dict(module._buffers)) for module in modules if module._buffers]
    try:
        for module, buffers in saved:
            module._buffers.update(
                {name: t.clone() for name, t in buffers.items() if t is not None}
            )
        yield
    finally:
        for module, buffers in saved:
            module._buffers.update(buffers)


class Moments(NamedTuple):
    """Holds each channel's mean and variance from one call of a batch norm on one chunk."""

    mean: Tensor
    variance: Tensor
    size: int


class BatchNormStatistics:
    """Collects what a block's batch norms see in the chunks of a mini-batch, for one update."""

    def __init__(self) -> None:
        # Keyed also by the call's number, since each use of a reused layer updates it.
        self._moments: dict[tuple[nn.Module, int], list[Moments]] = {}

    @contextmanager
    def deferred(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """Make batch norms record their moments here, and leave their running statistics alone."""
        norms = [
            module
            for module in modules
            if isinstance(module, _BatchNorm) and module.training and module.track_running_stats
        ]
        with ExitStack() as undo:
            for norm in norms:
                if "forward" in vars(norm):
                    undo.callback(setattr, norm, "forward", norm.forward)
                else:
                    undo.callback(delattr, norm, "forward")
                vars(norm)["forward"] = partial(self._measure, norm, norm.forward, count())
            yield

    def _measure(
        self, norm: _BatchNorm, forward: Callable, calls: Iterator[int], *args: Any, **kwargs: Any
    ) -> Any:
        """Call a batch norm's `forward`, and record the moments of its input."""
        # With a momentum of 1, the layer's own kernel gives the chunk's moments at no extra cost.
        momentum, norm.momentum = norm.momentum, 1.0
        try:
            with scratch_buffers([norm]):
                output = forward(*args, **kwargs)
                assert norm.running_mean is not None and norm.running_var is not None
                size = tensors_in((args, kwargs))[0].numel() // norm.num_features
                moments = Moments(norm.running_mean, norm.running_var, size)
        finally:
            norm.momentum = momentum
        self._moments.setdefault((norm, next(calls)), []).append(moments)
        return output

    @torch.no_grad()
    def commit(self, original: Callable[[nn.Module], Any]) -> None:
        """Update each norm as one call on all chunks would. `original` maps a copy to its norm."""
        for (layer, _), chunks in self._moments.items():
            norm, size = original(layer), sum(chunk.size for chunk in chunks)
            means = torch.stack([chunk.mean for chunk in chunks])
            variances = torch.stack([chunk.variance for chunk in chunks])
            sizes = means.new_tensor([[chunk.size] for chunk in chunks], dtype=torch.float64)
            mean = (sizes * means).sum(0) / size
            squares = (sizes - 1) * variances + sizes * (means - mean).square()
            norm.num_batches_tracked += 1
            rate = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            norm.running_mean.lerp_(mean.to(norm.running_mean), rate)
            norm.running_var.lerp_((squares.sum(0) / (size - 1)).to(norm.running_var), rate)
