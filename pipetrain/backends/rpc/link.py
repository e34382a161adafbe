"""Hands values straight to the mailbox of a lane, in this worker or another."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed import rpc

from pipetrain.backends.rpc.network import NO_TIMEOUT
from pipetrain.runtime.link import Link, Mailbox
from pipetrain.runtime.values import map_tensors

_mailboxes: dict[int, Mailbox] = {}
"""The mailbox of each lane in this process."""


class RpcLink(Link):
    """Sends values through host memory. Lanes use default streams, so torch orders the copies."""

    def __init__(self, ranks: Sequence[int], lane: int, device: str) -> None:
        self._ranks, self._device = ranks, device
        self.mailbox = _mailboxes[lane] = Mailbox()

    def put(self, lane: int, key: Hashable, value: Any) -> None:
        if lane in _mailboxes:
            _deliver(lane, key, value)
        else:
            message = lane, key, map_tensors(Tensor.cpu, value)
            rpc.rpc_async(self._ranks[lane], _deliver, message, timeout=NO_TIMEOUT)

    def unpack(self, message: Any) -> Any:
        return map_tensors(lambda tensor: tensor.to(self._device), message)


def _deliver(lane: int, key: Hashable, value: Any) -> None:
    """Put a value in a lane's mailbox. This runs in the receiver's process."""
    _mailboxes[lane].put(key, value)
