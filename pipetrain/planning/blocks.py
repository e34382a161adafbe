"""A model as the engine sees it: a list of blocks that pass named values."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Block:
    """A module that is not built until a lane needs it.

    The module is called as `module(context, *reads)` and returns its one write, or a tuple of
    them. A read gets the value from the latest block that wrote that name. What the last block
    writes is the model's result, and training differentiates the first of those values.
    """

    name: str
    build: Callable[[], Any]
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    shares: Mapping[str, str] = field(default_factory=dict)
    """Parameters of this block, each with a tie's name. One tie is one weight."""
    kind: str = ""
    """Blocks of one kind cost the same, so only one of them is profiled."""
    cost: float = 1.0
    """Rough time beside the other blocks. It orders the work of stages that share a lane."""
    shapes: Callable[[Any], Sequence[Shape]] | None = None
    """The shape of each write, from a chunk's data, for backends that size buffers ahead."""


def describe(blocks: Sequence[Block]) -> str:
    """For example `source embedding, 6 encoder layers, encoder norm`."""
    runs = [(kind, len(list(run))) for kind, run in groupby(b.kind or b.name for b in blocks)]
    return ", ".join(kind if count == 1 else f"{count} {kind}s" for kind, count in runs)


def derive_seed(*parts: int | str) -> int:
    """A seed that depends on these parts alone, and so not on the split or the order of work."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
