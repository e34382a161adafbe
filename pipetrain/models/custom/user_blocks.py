"""Checking a user's list of modules and blocks."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from pipetrain.errors import UserError, did_you_mean
from pipetrain.planning.blocks import Block, describe_type

UserModel = nn.Sequential | Iterable[Block | nn.Module]


def as_blocks(model: UserModel, inputs: Sequence[str]) -> list[Block]:
    """Turn a Sequential or a list into named blocks, and check their wiring. Nothing is built."""
    items: Iterable[tuple[str, object]]
    if isinstance(model, nn.Sequential) and _only_runs_its_layers(model):
        refuse_hooks(hook_tables(model), "nn.Sequential")
        items = model._modules.items()  # `named_children` would leave out a reused layer.
    elif isinstance(model, list | tuple | nn.ModuleList):
        items = ((str(index), item) for index, item in enumerate(model))
    else:
        raise UserError(
            f"the model is {describe_type(model)}, whose order of layers is not known. "
            "Give a plain nn.Sequential, or a list of modules and pipetrain.Block."
        )
    blocks = []
    for name, item in items:
        if not isinstance(item, Block | nn.Module):
            raise UserError(
                f"item {name} of the model is {describe_type(item)}; expected a module or a "
                "pipetrain.Block. A function that builds a module goes inside a Block."
            )
        block = item if isinstance(item, Block) else Block(item)
        blocks.append(block._replace(name=block.name or name))
    if not blocks:
        raise UserError("the model has no blocks. Give it at least one.")
    name, count = Counter(block.name for block in blocks).most_common(1)[0]
    if count > 1:
        raise UserError(f"{count} blocks are named {name!r}. Give each a name of its own.")
    check_wiring(blocks, inputs)
    return blocks


def _only_runs_its_layers(model: nn.Sequential) -> bool:
    """Return whether the Sequential keeps torch's `forward`, which calls its layers in order."""
    kind, names = type(model), ("forward", "__call__", "__iter__")
    replaced = any(getattr(kind, name) is not getattr(nn.Sequential, name) for name in names)
    return not replaced and "forward" not in vars(model)


def hook_tables(model: object) -> list[Mapping[int, Any]]:
    """Return the tables of the hooks that a call of the whole model would run."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [getattr(model, f"_{kind}_hooks", {}) for kind in kinds]


def refuse_hooks(tables: Iterable[Mapping[int, Any]], owner: str) -> None:
    """Raise if any of these tables holds a hook, since it would never run."""
    if hooks := [hook for table in tables for hook in table.values()]:
        name = getattr(hooks[0], "__name__", hooks[0])
        raise UserError(
            f"the {owner} has the hook {name}, which would never run, "
            "since the layers are called one at a time. Register it on the first or last layer."
        )


def check_wiring(blocks: Sequence[Block], inputs: Sequence[str]) -> None:
    """Raise if a block reads a value that nothing writes, or writes one that nothing reads."""
    known = set(inputs)
    for block in blocks:
        for name in block.reads:
            if name not in known:
                raise UserError(
                    f"block {block.name} reads {name!r}, which no block before it writes. "
                    f"The model's inputs are {', '.join(map(repr, inputs))}."
                    + did_you_mean(name, known)
                )
        known.update(block.writes)
    for index, block in enumerate(blocks[:-1]):
        for name in block.writes:
            if not is_read(name, blocks[index + 1 :]):
                raise UserError(
                    f"block {block.name} writes {name!r}, which is never read. "
                    "Add it to the reads of a later block, before any block writes it again."
                )


def is_read(name: str, later: Sequence[Block]) -> bool:
    """Return whether a later block reads this value before any writes it again."""
    first = next((block for block in later if name in block.reads + block.writes), None)
    return first is not None and name in first.reads
