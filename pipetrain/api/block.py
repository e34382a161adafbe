"""How a user describes a model: ordinary modules, and the names of the values between them."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch import nn

from pipetrain.errors import UserError, did_you_mean

Names = str | Sequence[str]


class Block:
    """A module, or a function without arguments that builds one, and how it is wired.

    The module is called with the values named in `reads`. With one name in `writes`, that name
    gets whatever the module returns; with several, the module returns a tuple of as many.

    Args:
        name: The prefix of its keys in a state dict. By default, its position.
        shares: Paths of its parameters, each with a tie's name. One tie is one weight.
        shapes: For the launcher's native backend: the shape of each write, from the number of
            sentences and the padded source and target lengths.
    """

    def __init__(
        self,
        module: nn.Module | Callable[[], nn.Module],
        *,
        reads: Names = "x",
        writes: Names = "x",
        name: str | None = None,
        shares: Mapping[str, str] | None = None,
        shapes: Callable[[int, int, int], Sequence[Sequence[int]]] | None = None,
    ) -> None:
        if not callable(module):
            raise UserError(
                f"a block needs a module or a function that builds one, not {_a(module)}."
            )
        if name is not None and (not isinstance(name, str) or not name or "." in name):
            raise UserError(f"a block is named {name!r}. Use some text without dots.")
        self.module, self.name, self.shapes = module, name or "", shapes
        self.reads, self.writes = as_names(reads, "reads"), as_names(writes, "writes")
        self.shares = dict(shares or {})
        if not self.writes or len(set(self.writes)) < len(self.writes):
            raise UserError(f"a block writes {self.writes}. Give one name or more, each once.")

    def build(self) -> nn.Module:
        try:
            module = self.module if isinstance(self.module, nn.Module) else self.module()
        except Exception as error:
            error.add_note(f"in building block {self.name}")
            raise
        if not isinstance(module, nn.Module):
            raise UserError(f"block {self.name} built {_a(module)}; expected an nn.Module.")
        known = dict(module.named_parameters(remove_duplicate=False))
        for path in self.shares.keys() - known.keys():
            raise UserError(
                f"block {self.name} shares {path!r}, but has no such parameter."
                + did_you_mean(path, known)
            )
        return module


Model = nn.Sequential | Iterable[Block | nn.Module]


def as_names(names: Names, what: str) -> tuple[str, ...]:
    found = tuple(names) if isinstance(names, tuple | list) else (names,)
    if not all(isinstance(name, str) for name in found):
        raise UserError(f"{what} is {names!r}; expected a name or a tuple of names.")
    return tuple(map(str, found))


def as_blocks(model: Model, inputs: Sequence[str]) -> list[Block]:
    """Named blocks whose wiring is sound. Nothing is built."""
    items: Iterable[tuple[str, object]]
    if isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward:
        items = model._modules.items()  # `named_children` would leave out a reused layer.
    elif isinstance(model, list | tuple | nn.ModuleList):
        items = ((str(index), item) for index, item in enumerate(model))
    else:
        raise UserError(
            f"the model is {_a(model)}, whose order of layers is not known. "
            "Give a plain nn.Sequential, or a list of modules and pipetrain.Block."
        )
    blocks = []
    for name, item in items:
        if not isinstance(item, Block | nn.Module):
            raise UserError(
                f"item {name} of the model is {_a(item)}; expected a module or a pipetrain.Block. "
                "A function that builds a module goes inside a Block."
            )
        block = copy.copy(item) if isinstance(item, Block) else Block(item)
        block.name = block.name or name
        blocks.append(block)
    if not blocks:
        raise UserError("the model has no blocks. Give it at least one.")
    name, count = Counter(block.name for block in blocks).most_common(1)[0]
    if count > 1:
        raise UserError(f"{count} blocks are named {name!r}. Give each a name of its own.")
    check_wiring(blocks, inputs)
    return blocks


def check_wiring(blocks: Sequence[Block], inputs: Sequence[str]) -> None:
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
    """Whether one of these blocks reads the value that the name has before them."""
    first = next((block for block in later if name in block.reads + block.writes), None)
    return first is not None and name in first.reads


def _a(thing: object) -> str:
    return f"an object of type {type(thing).__name__}"
