"""Making torch's own random operators draw from a call's seed.

Lanes are threads and share the global generator, so saving and restoring its state cannot make a
recomputation repeat its dropout masks: another lane draws in between.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from pipetrain.errors import UserError
from pipetrain.runtime.context import Context
from pipetrain.runtime.values import tensors_in

_NEVER_RANDOM = {
    f"torch.nn.modules.{name}"
    for name in (
        *("batchnorm", "container", "conv", "flatten", "instancenorm", "linear"),
        *("normalization", "padding", "pixelshuffle", "sparse", "upsampling"),
    )
}
_global_generator_lock = threading.Lock()


def may_be_random(modules: Sequence[nn.Module]) -> bool:
    """Return False only if every layer is known to draw no random numbers, and has no hooks."""
    return any(
        not _is_deterministic(type(module).__module__, type(module).__name__)
        or module._forward_hooks
        or module._forward_pre_hooks
        for module in modules
    )


def _is_deterministic(package: str, name: str) -> bool:
    """Return whether the class `name` in this Python module is a torch layer that never draws."""
    if package in ("torch.nn.modules.activation", "torch.nn.modules.pooling"):
        return not name.startswith(("RReLU", "MultiheadAttention", "Fractional"))
    return package in _NEVER_RANDOM


def refuse_unrepeatable(modules: Sequence[nn.Module], block: str) -> None:
    """Refuse to recompute an RNN with dropout on cuDNN, which draws from a state of its own."""
    for module in modules:
        drops = isinstance(module, nn.RNNBase) and module.dropout and module.num_layers > 1
        if (
            drops
            and module.training
            and torch.backends.cudnn.is_acceptable(next(module.parameters()))
        ):
            raise UserError(
                f"block {block} has a layer {type(module).__name__} with dropout, whose masks "
                "cuDNN cannot repeat, so recomputing it would give wrong gradients. Use one-layer "
                "modules with nn.Dropout between them, set torch.backends.cudnn.enabled = False, "
                "or do not recompute."
            )


@contextmanager
def seeded_operators(context: Context) -> Iterator[None]:
    """Seed every random operator that this thread runs within the `with` from the context."""
    # `with mode` also saves and restores flags of the whole process, which threads leave wrong.
    _push_mode(_SeedingMode(context))
    try:
        yield
    finally:
        _pop_mode()


class _SeedingMode(TorchDispatchMode):
    """Intercepts torch's operators, and gives each random one the context's next seed."""

    supports_higher_order_operators = True

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        names = _random_arguments(func)
        if names is None:
            return func(*args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        no_dropout = "dropout_p" in names and not given.get("dropout_p")
        if no_dropout or given.get("generator") is not None:
            return func(*args, **kwargs)

        tensors = tensors_in(args)
        device = torch.device(given.get("device") or (tensors[0].device if tensors else "cpu"))
        if device.type not in ("cpu", "cuda"):
            return func(*args, **kwargs)
        seed = self._context.next_seed()
        if "generator" in names:
            return func(**given | {"generator": torch.Generator(device).manual_seed(seed)})
        shared = _global_generator(device)
        with _global_generator_lock:
            state = shared.get_state()
            shared.manual_seed(seed)
            try:
                return func(*args, **kwargs)
            finally:
                shared.set_state(state)


@cache
def _random_arguments(operator: Any) -> tuple[str, ...] | None:
    """Return the names of an operator's arguments, or None if it draws no random numbers."""
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
        return None
    return tuple(argument.name for argument in operator._schema.arguments)


def _global_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]
