"""Builds blocks' modules, and ties their shared weights."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from pipetrain.errors import UserError
from pipetrain.planning.blocks import Block, derive_seed
from pipetrain.planning.plan import Plan

T = TypeVar("T")

_generator_lock = threading.Lock()


def call_with_seed(make: Callable[[], T], seed: int, name: str) -> T:
    """Call `make` with torch's CPU generator seeded from `seed` and `name`, and restore it."""
    with _generator_lock, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, name))
        return make()


def build_modules(blocks: Iterable[Block], seed: int, device: str) -> dict[str, nn.Module]:
    """Build modules with initial weights, drawn on the CPU so that no device changes them."""
    return tie_weights(
        (block, call_with_seed(block.build, seed, block.name).to(device)) for block in blocks
    )


def build_meta_modules(blocks: Iterable[Block]) -> dict[str, nn.Module]:
    """Build modules on the meta device, where weights have shapes and take no memory."""
    with torch.device("meta"):
        return tie_weights((block, block.build()) for block in blocks)


def allocate_modules(blocks: Iterable[Block], device: str) -> dict[str, nn.Module]:
    """Build modules with uninitialised weights, for a checkpoint to fill."""
    modules = build_meta_modules(blocks)
    allocate_parameters(nn.ModuleList(modules.values()), partial(torch.empty, device=device))
    return modules


def allocate_parameters(module: nn.Module, make: Callable[..., Tensor]) -> None:
    """Give each weight of an outline the tensor `make(shape, dtype=...)`, and keep its ties."""
    for weight in module.parameters():
        real = make(weight.shape, dtype=weight.dtype)
        torch.utils.swap_tensors(weight, nn.Parameter(real, weight.requires_grad))


def tie_weights(built: Iterable[tuple[Block, nn.Module]]) -> dict[str, nn.Module]:
    """Make each tie one Parameter, that of its first block, and return the modules by name."""
    modules = {}
    shared: dict[str, nn.Parameter] = {}
    for block, module in built:
        modules[block.name] = module
        for path, tie in block.shares.items():
            weight = module.get_parameter(path)
            if shared.setdefault(tie, weight).shape != weight.shape:
                raise UserError(
                    f"{block.name}.{path} has shape {list(weight.shape)}, but its tie {tie!r} has "
                    f"{list(shared[tie].shape)}. Only weights of one shape can be shared."
                )
            parent, _, name = path.rpartition(".")
            setattr(module.get_submodule(parent), name, shared[tie])
    return modules


@contextmanager
def cached_child_lookups(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Make parameters and submodules plain attributes for the `with` block, which must keep them.

    torch finds one only after Python has failed to, and a step of decoding asks for hundreds.
    """
    parts = [part for module in modules for part in module.modules()]
    cached = [
        (vars(part), dict(part._parameters.items()) | dict(part._modules.items())) for part in parts
    ]
    try:
        for attributes, children in cached:
            attributes.update(children)
        yield
    finally:
        for attributes, children in cached:
            for name in children:
                attributes.pop(name, None)


def named_tensors(modules: Mapping[str, nn.Module], plan: Plan) -> dict[str, Tensor]:
    """Return the parameters and buffers by the names that checkpoints use."""
    first_name = {name: tie.parameters[0] for tie in plan.ties for name in tie.parameters}
    return {
        first_name.get(name, name): tensor
        for block, module in modules.items()
        for name, tensor in module.state_dict(prefix=f"{block}.", keep_vars=True).items()
    }
