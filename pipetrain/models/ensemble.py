"""Several models as one list of blocks, which decodes but does not train.

The members run side by side: each block of the first has the others' that are as far through their
own model beside it. A stage therefore holds a like part of every member, and never a whole one.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import nn

from pipetrain.planning.blocks import Block
from pipetrain.runtime.context import Context
from pipetrain.runtime.decoding import Logits
from pipetrain.runtime.tensors import TensorSource

MakeBlocks = Callable[[], Sequence[Block]]


class Stacked(nn.Module):
    """The last block. Its logits are [members, rows, vocab]."""

    def start(self, context: Context) -> None:
        pass

    def step(self, context: Context, *members: Logits) -> Logits:
        return lambda rows: torch.stack([logits(rows) for logits in members])


def ensemble_blocks(members: Sequence[MakeBlocks]) -> list[Block]:
    return [block for group in _groups(members) for block in group]


def ensemble_balance(members: Sequence[MakeBlocks], balance: Sequence[int]) -> list[int]:
    """From a balance of the first member's blocks."""
    sizes = [len(group) for group in _groups(members)]
    return [sum(sizes[first:end]) for first, end in pairwise(accumulate(balance, initial=0))]


def ensemble_weights(members: Sequence[TensorSource]) -> TensorSource:
    origins = {
        f"model/{_own(number, key.removeprefix('model/'))}": (weights, key)
        for number, weights in enumerate(members, 1)
        for key in weights.specs
    }
    specs = {name: weights.specs[key] for name, (weights, key) in origins.items()}
    return TensorSource(specs, lambda name: origins[name][0].pieces(origins[name][1]))


def _groups(members: Sequence[MakeBlocks]) -> list[list[Block]]:
    """One for each block of the first member. The last has every member's last block."""
    models = [_renamed(make(), number) for number, make in enumerate(members, 1)]
    groups: list[list[Block]] = [[] for _ in models[0]]
    for blocks in models:
        stretch = (len(groups) - 1) / max(1, len(blocks) - 1)
        for index, block in enumerate(blocks):
            groups[-1 - round((len(blocks) - 1 - index) * stretch)].append(block)
    last = Block(Stacked, reads=[blocks[-1].writes[0] for blocks in models], name="ensemble")
    groups[-1].append(last._replace(per_token=True, cost=0.0))
    return groups


def _renamed(blocks: Sequence[Block], number: int) -> list[Block]:
    """Members share no name of a block, a value or a tie."""
    return [
        block._replace(
            name=_own(number, block.name),
            reads=tuple(_own(number, name) for name in block.reads),
            writes=tuple(_own(number, name) for name in block.writes),
            shares={path: _own(number, tie) for path, tie in block.shares.items()},
        )
        for block in [*blocks[:-1], blocks[-1]._replace(writes=("logits",))]
    ]


def _own(number: int, name: str) -> str:
    return f"member{number}/{name}"
