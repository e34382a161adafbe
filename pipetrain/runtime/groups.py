"""Groups of lanes that all-reduce a tensor, known by names that can be sent and saved."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from pipetrain.planning.plan import Tie
from pipetrain.runtime.link import Link

_PIECE_BYTES = 16 << 20


class Group(Protocol):
    """Lanes that sum a tensor together."""

    def sum_(self, tensor: Tensor) -> None:
        """Leave the same sum, to the bit, in every member's tensor."""


def tie_group(tie: Tie) -> str:
    """Return the name of the group that sums a tied weight's gradient."""
    return f"tie/{tie.name}"


class Groups:
    """One process's or lane's view of the groups that it belongs to."""

    def __init__(self) -> None:
        self._groups: dict[str, Group] = {}

    def declare(self, name: str, make: Callable[[], Group]) -> Group:
        """Return the group of this name, calling `make` only if there is none yet."""
        if name not in self._groups:
            self._groups[name] = make()
        return self._groups[name]

    def __getitem__(self, name: str) -> Group:
        if name not in self._groups:
            known = ", ".join(sorted(self._groups)) or "none"
            raise LookupError(f"no group is named {name!r}; the known groups are: {known}")
        return self._groups[name]


class LinkGroup:
    """Sums over a link: the first member adds up, in a fixed order, and sends the sum back."""

    def __init__(self, name: str, lanes: Sequence[int], lane: int, link: Link) -> None:
        self._name, self._lanes, self._lane, self._link = name, lanes, lane, link

    def sum_(self, tensor: Tensor) -> None:
        # The first member holds a copy from each of the others, and embeddings are large.
        for piece in torch.atleast_1d(tensor).chunk(1 + tensor.nbytes // _PIECE_BYTES):
            self._sum_piece(piece)

    def _sum_piece(self, tensor: Tensor) -> None:
        """Sum one piece through the first member."""
        first, *others = self._lanes
        if self._lane != first:
            self._link.put(first, (self._name, self._lane), tensor)
            tensor.copy_(self._link.take((self._name, first)))
            return
        for lane in others:
            tensor.add_(self._link.take((self._name, lane)))
        total = tensor.clone()
        for lane in others:
            self._link.put(lane, (self._name, first), total)
