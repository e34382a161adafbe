"""Hands tensors from GPU to GPU over NCCL. Only their descriptions go over gloo.

NCCL has no tags, and a send holds up all later ones until its receive has begun. Two lanes that
sent to each other at will would wait for ever. So one lane, the sequencer, puts all transfers of
the replica in one order:

    sender     ── asks ─┐               ┌─ sends ────┐
    sequencer           └─ tells both ──┤            │ NCCL
    receiver                            └─ receives ─┘

Each lane starts its transfers in that order, one at a time, on one stream and one communicator. The
earliest unfinished transfer is thus the next at both its ends, and it needs only work that was
queued before it. That holds even where a call blocks the host, or a GPU runs its streams in turn.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from threading import Lock, Thread
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from pipetrain.backends.native import wire
from pipetrain.backends.native.link import RankLink
from pipetrain.backends.streams.devices import Devices, Event, Stream
from pipetrain.planning.placement import Place


class Transfer(NamedTuple):
    """A message whose tensors have yet to go from one lane to another."""

    sender: int
    receiver: int
    message: bytearray


class _Arrival(NamedTuple):
    """A value in the mailbox, whose tensors are filled once the event has passed."""

    value: Any
    tensors: Sequence[Tensor]
    filled: Event


class GpuLink(RankLink):
    """A link on which the host never waits for a tensor."""

    def __init__(
        self,
        group: Any,
        gpu_group: Any,
        place: Place,
        sequencer: int,
        devices: Devices | None = None,
    ) -> None:
        """Both groups have the replica's lanes. All must have used `gpu_group` in a collective."""
        super().__init__(group, place.device)
        self._gpu_group, self._place, self._sequencer = gpu_group, place, sequencer
        self._devices = devices or Devices()
        self._stream = self._devices.new_stream(place)
        self._outgoing: deque[tuple[list[Tensor], Event]] = deque()
        """The tensors of the transfers that this lane has asked for, each with when it is ready."""
        self._asking, self._ordering = Lock(), Lock()

    def unpack(self, message: Any) -> Any:
        if isinstance(message, _Arrival):
            self._devices.wait(self._compute, message.filled)
            for tensor in message.tensors:
                self._devices.record_stream(tensor, self._compute)
            message = message.value
        return super().unpack(message)

    @contextmanager
    def listen(self) -> Iterator[None]:
        """Listen, and keep the transfers apart from NCCL's work before and after the block."""
        devices = self._devices
        devices.wait(self._stream, devices.record(self._compute))
        with super().listen():
            yield
        devices.wait(self._compute, devices.record(self._stream))

    @property
    def _compute(self) -> Stream:
        """The stream of the calling thread's own work."""
        return self._devices.current(self._place)

    def _send(self, lane: int, key: Hashable, value: Any) -> None:
        message, tensors = wire.encode((key, value), self._is_on_device, user_types=True)
        if not tensors:
            super()._send(lane, key, value)
            return
        tensors = [tensor.to(self._device) for tensor in tensors]
        transfer = Transfer(self._lane, lane, message)
        with self._asking:
            self._outgoing.append((tensors, self._devices.record(self._compute)))
            if self._lane == self._sequencer:
                self._order(transfer)
            else:
                self.channel.send(self._sequencer, transfer)

    def _deliver(self, message: Any) -> None:
        if not isinstance(message, Transfer):
            super()._deliver(message)
        elif self._lane == self._sequencer:
            self._order(message)
        else:
            self._start(message)

    def _end_listening(self, threads: list[Thread]) -> None:
        """End as any link does, but have the sequencer serve until the others have sent all."""
        if self._lane == self._sequencer:
            for thread in threads:
                thread.join()
        super()._end_listening(threads)

    def _order(self, transfer: Transfer) -> None:
        """Make this the replica's next transfer. Only the sequencer calls this."""
        ends = transfer.sender, transfer.receiver
        with self._ordering:
            for lane in ends:
                if lane != self._lane:
                    self.channel.send(lane, transfer)
            if self._lane in ends:  # Last, since this may block until the other end has started.
                self._start(transfer)

    def _start(self, transfer: Transfer) -> None:
        """Queue this lane's end of a transfer on the stream."""
        devices = self._devices
        with devices.use(self._stream):
            if transfer.sender == self._lane:
                tensors, ready = self._outgoing.popleft()
                devices.wait(self._stream, ready)
                self._exchange(dist.isend, tensors, transfer.receiver)
                for tensor in tensors:
                    devices.record_stream(tensor, self._stream)
            else:
                (key, value), tensors = wire.decode(transfer.message, self._device, user_types=True)
                self._exchange(dist.irecv, tensors, transfer.sender)
                self.mailbox.put(key, _Arrival(value, tensors, devices.record(self._stream)))

    def _exchange(self, operation: Callable, tensors: Sequence[Tensor], peer: int) -> None:
        """Send or receive tensors. Under NCCL it is the stream that waits, and not the host."""
        # A batch uses the group's own communicator. A single call would make one for the pair.
        batch = [
            dist.P2POp(operation, wire.as_bytes(tensor), group=self._gpu_group, group_peer=peer)
            for tensor in tensors
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    def _is_on_device(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._place.kind
