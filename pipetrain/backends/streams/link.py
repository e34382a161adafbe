"""Hands values between the lanes of one process.

    sender's compute stream     work ─┐ ready
    copy streams                      └─ copy ─┐ copied
    receiver's compute stream                  └─ work

Copies have streams of their own, so neither lane's compute waits for a copy that it does not need.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipetrain.backends.streams.devices import Devices, Stream
from pipetrain.planning.placement import Place
from pipetrain.runtime.link import Link, Mailbox
from pipetrain.runtime.values import map_tensors, tensors_in


@dataclass
class LaneEnd:
    """A lane as others reach it: its place, its compute stream and its mailbox."""

    place: Place
    compute: Stream
    mailbox: Mailbox = field(default_factory=Mailbox)


class StreamLink(Link):
    """Copies values between lanes, with CUDA events that order the copy between their work."""

    def __init__(self, devices: Devices, ends: Sequence[LaneEnd], lane: int) -> None:
        self._devices, self._ends, self._local = devices, ends, ends[lane]
        self.mailbox = self._local.mailbox
        self._copy_streams: dict[int, tuple[Stream, Stream]] = {}

    def put(self, lane: int, key: Hashable, value: Any) -> None:
        devices, sender, receiver = self._devices, self._local, self._ends[lane]
        if receiver is sender or (sender.compute is None and receiver.compute is None):
            receiver.mailbox.put(key, (value, None))
            return
        leaving, arriving = self._streams_to(lane)
        devices.wait(leaving, devices.record(sender.compute))
        # Between two GPUs, torch copies on the source's current stream and makes the target's wait.
        with devices.use(leaving), devices.use(arriving):
            copy = map_tensors(lambda tensor: devices.copy(tensor, receiver.place), value)
        for tensor in tensors_in(value):
            devices.record_stream(tensor, leaving)
        receiver.mailbox.put(key, (copy, devices.record(arriving)))

    def unpack(self, message: Any) -> Any:
        value, copied = message
        if copied is not None:
            self._devices.wait(self._local.compute, copied)
            for tensor in tensors_in(value):
                self._devices.record_stream(tensor, self._local.compute)
        return value

    def _streams_to(self, lane: int) -> tuple[Stream, Stream]:
        """Return the copy streams at both ends, or one stream twice if only one GPU is involved."""
        if lane not in self._copy_streams:
            ends = [end for end in (self._local, self._ends[lane]) if end.compute is not None]
            places = {end.place.device: end.place for end in ends}
            streams = [self._devices.new_stream(place) for place in places.values()]
            self._copy_streams[lane] = streams[0], streams[-1]
        return self._copy_streams[lane]
