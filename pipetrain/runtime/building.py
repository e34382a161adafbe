"""Making blocks' modules, and tying their weights."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from pipetrain.errors import UserError
from pipetrain.planning.blocks import Block, derive_seed
from pipetrain.planning.plan import Plan

T = TypeVar("T")

_global_generator = threading.Lock()


def seeded(make: Callable[[], T], seed: int, name: str) -> T:
    """Its random numbers depend only on the seed and the name."""
    with _global_generator, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, name))
        return make()


def build_modules(blocks: Iterable[Block], seed: int, device: str) -> dict[str, nn.Module]:
    """With first weights, which are drawn on the CPU so that no device changes them."""
    return tied((block, seeded(block.build, seed, block.name).to(device)) for block in blocks)


def outline_modules(blocks: Iterable[Block]) -> dict[str, nn.Module]:
    """On the meta device: all the shapes, and no memory."""
    with torch.device("meta"):
        return tied((block, block.build()) for block in blocks)


def empty_modules(blocks: Iterable[Block], device: str) -> dict[str, nn.Module]:
    """With weights that have yet to be filled."""
    modules = outline_modules(blocks)
    # `to_empty` would undo the ties.
    for weight in nn.ModuleList(modules.values()).parameters():
        real = torch.empty(weight.shape, dtype=weight.dtype, device=device)
        torch.utils.swap_tensors(weight, nn.Parameter(real, weight.requires_grad))
    return modules


def tied(built: Iterable[tuple[Block, nn.Module]]) -> dict[str, nn.Module]:
    """Modules by name, in which each tie is one Parameter: that of its first block."""
    modules = {}
    firsts: dict[str, nn.Parameter] = {}
    for block, module in built:
        modules[block.name] = module
        for path, tie in block.shares.items():
            own = module.get_parameter(path)
            if firsts.setdefault(tie, own).shape != own.shape:
                raise UserError(
                    f"{block.name}.{path} has shape {list(own.shape)}, but its tie {tie!r} has "
                    f"{list(firsts[tie].shape)}. Only weights of one shape can be shared."
                )
            parent, _, name = path.rpartition(".")
            setattr(module.get_submodule(parent), name, firsts[tie])
    return modules


def named_tensors(modules: Mapping[str, nn.Module], plan: Plan) -> dict[str, Tensor]:
    """Parameters and buffers by the names that checkpoints use."""
    first_name = {name: tie.parameters[0] for tie in plan.ties for name in tie.parameters}
    return {
        first_name.get(name, name): tensor
        for block, module in modules.items()
        for name, tensor in module.state_dict(prefix=f"{block}.", keep_vars=True).items()
    }
