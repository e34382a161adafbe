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


class EnsembleOutput(nn.Module):
    """Ends an ensemble: stacks the members' logits as [members, rows, vocab]."""

    def step(self, context: Context, *members: Logits) -> Logits:
        return lambda rows: torch.stack([logits(rows) for logits in members])

    prefill = step


def ensemble_blocks(members: Sequence[MakeBlocks]) -> list[Block]:
    """Return all members' blocks, interleaved and renamed, with the output block last."""
    return [block for group in _align_blocks(members) for block in group]


def ensemble_balance(members: Sequence[MakeBlocks], balance: Sequence[int]) -> list[int]:
    """Convert a balance of the first member's blocks to one of the ensemble's."""
    sizes = [len(group) for group in _align_blocks(members)]
    return [sum(sizes[first:end]) for first, end in pairwise(accumulate(balance, initial=0))]


def ensemble_weights(members: Sequence[TensorSource]) -> TensorSource:
    """Return all members' weights under the names that `ensemble_blocks` gives them."""
    origins = {
        f"model/{_member_name(number, key.removeprefix('model/'))}": (weights, key)
        for number, weights in enumerate(members, 1)
        for key in weights.specs
    }
    specs = {name: weights.specs[key] for name, (weights, key) in origins.items()}
    return TensorSource(specs, lambda name: origins[name][0].pieces(origins[name][1]))


def _align_blocks(members: Sequence[MakeBlocks]) -> list[list[Block]]:
    """Group each block of the first member with the others' blocks at the same relative depth."""
    models = [_prefix_blocks(make(), number) for number, make in enumerate(members, 1)]
    groups: list[list[Block]] = [[] for _ in models[0]]
    for blocks in models:
        stretch = (len(groups) - 1) / max(1, len(blocks) - 1)
        for index, block in enumerate(blocks):
            groups[-1 - round((len(blocks) - 1 - index) * stretch)].append(block)
    last = Block(EnsembleOutput, reads=[blocks[-1].writes[0] for blocks in models], name="ensemble")
    groups[-1].append(last._replace(per_token=True, cost=0.0))
    return groups


def _prefix_blocks(blocks: Sequence[Block], number: int) -> list[Block]:
    """Prefix a member's blocks, values and ties with its number, so that members share none."""
    return [
        block._replace(
            name=_member_name(number, block.name),
            reads=tuple(_member_name(number, name) for name in block.reads),
            writes=tuple(_member_name(number, name) for name in block.writes),
            shares={path: _member_name(number, tie) for path, tie in block.shares.items()},
        )
        for block in [*blocks[:-1], blocks[-1]._replace(writes=("logits",))]
    ]


def _member_name(number: int, name: str) -> str:
    return f"member{number}/{name}"
