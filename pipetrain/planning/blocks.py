"""A model is a list of blocks that pass named values."""

import copy
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import groupby
from typing import Any, Self

from pipetrain.errors import UserError, did_you_mean

Names = str | Sequence[str]
Shape = tuple[int, ...]


class Block:
    """A module, or a function without arguments that builds one, and how it is wired.

    The module is called with the values named in `reads`, each from the latest block that wrote
    that name. With one name in `writes`, that name gets whatever the module returns; with several,
    the module returns a tuple of as many.

    Args:
        name: The prefix of its keys in a state dict. By default, its position.
        shares: Paths of its parameters, each with a tie's name. One tie is one weight.
        shapes: For the launcher's native backend: the shape of each write, from the number of
            sentences and the padded source and target lengths.
    """

    # The rest is for pipetrain's own use, and is set with `_replace`. In a lane, a module takes a
    # Context before its reads, and `shapes` takes a chunk's data; `adapt` makes a user's do so.
    kind = ""
    """Blocks of one kind cost the same, so only one of them is profiled."""
    variant: Hashable = None
    """Tells apart blocks of one kind that differ in cost."""
    cost = 1.0
    """Rough time beside the other blocks, which orders the work of stages that share a lane."""
    frozen = False
    """Whether the block has no weight that is trained."""
    per_token = False
    """Whether decoding runs the block for each new token, and not once for each sentence."""
    cached = 0
    """The elements that the block caches for each token while it decodes."""

    def __init__(
        self,
        module: Callable[..., Any],
        *,
        reads: Names = "x",
        writes: Names = "x",
        name: str | None = None,
        shares: Mapping[str, str] | None = None,
        shapes: Callable[..., Sequence[Sequence[int]]] | None = None,
    ) -> None:
        if not callable(module):
            given = describe_type(module)
            raise UserError(f"a block needs a module or a function that builds one, not {given}.")
        if name is not None and (not isinstance(name, str) or not name or "." in name):
            raise UserError(f"a block is named {name!r}. Use some text without dots.")
        self.module, self.name, self.shapes = module, name or "", shapes
        self.reads, self.writes = as_names(reads, "reads"), as_names(writes, "writes")
        self.shares = dict(shares or {})
        if not self.writes or len(set(self.writes)) < len(self.writes):
            raise UserError(f"a block writes {self.writes}. Give one name or more, each once.")

    def build(self) -> Any:
        """Return the block's module, calling its function if it was given one."""
        try:
            module: Any = self.module if _is_module(self.module) else self.module()
        except Exception as error:
            error.add_note(f"in building block {self.name}")
            raise
        if not _is_module(module):
            raise UserError(
                f"block {self.name} built {describe_type(module)}; expected an nn.Module."
            )
        known = dict(module.named_parameters(remove_duplicate=False))
        for path in self.shares:
            if path not in known:
                raise UserError(
                    f"block {self.name} shares {path!r}, but has no such parameter."
                    + did_you_mean(path, known)
                )
        return module

    def _replace(self, **changes: Any) -> Self:
        """Return a copy with these attributes changed."""
        block = copy.copy(self)
        vars(block).update(changes)
        return block


def _is_module(thing: object) -> bool:
    """Recognise an nn.Module without importing torch, which plans do not need."""
    return hasattr(type(thing), "named_parameters")


def as_names(names: Names, what: str) -> tuple[str, ...]:
    """Return one name or several as a tuple. `what` is the argument to name in an error."""
    listed = tuple(names) if isinstance(names, tuple | list) else (names,)
    if not all(isinstance(name, str) for name in listed):
        raise UserError(f"{what} is {names!r}; expected a name or a tuple of names.")
    return tuple(map(str, listed))


def describe_type(thing: object) -> str:
    """Return words such as `an object of type int`, for an error message."""
    return f"an object of type {type(thing).__name__}"


def describe_blocks(blocks: Sequence[Block]) -> str:
    """Summarise blocks, as in `source embedding, 6 encoder layers, encoder norm`."""
    runs = [(kind, len(list(run))) for kind, run in groupby(b.kind or b.name for b in blocks)]
    return ", ".join(kind if count == 1 else f"{count} {kind}s" for kind, count in runs)


def derive_seed(*parts: int | str) -> int:
    """Return a seed that depends on these parts alone, and not on the split or order of work."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
