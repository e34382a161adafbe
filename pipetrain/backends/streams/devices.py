"""Every stream operation that the engine uses, in one class that a test can replace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pipetrain.planning.placement import Place

Stream = Any
"""None stands for the CPU, where work is complete when its call returns."""
Event = Any


class Devices:
    """CUDA's streams and events, with None standing for a CPU's."""

    def new_stream(self, place: Place) -> Stream:
        """Create a CUDA stream on the place's GPU, or return None for a CPU."""
        return torch.cuda.Stream(place.device) if place.kind == "cuda" else None

    def current(self, place: Place) -> Stream:
        """Return the stream on which this thread's work for the place goes."""
        return torch.cuda.current_stream(place.device) if place.kind == "cuda" else None

    @contextmanager
    def use(self, stream: Stream) -> Iterator[None]:
        """Make the stream, and its device, current in this thread."""
        if stream is None:
            yield
            return
        # On leaving, `stream` alone would start CUDA on GPU 0, which may be someone else's.
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            yield

    def record(self, stream: Stream) -> Event:
        """Return an event that marks the end of the stream's work so far."""
        return None if stream is None else stream.record_event()

    def wait(self, stream: Stream, event: Event) -> None:
        """Order the stream's later work after the event."""
        if event is None:
            return
        if stream is None:
            event.synchronize()
        else:
            stream.wait_event(event)

    def record_stream(self, tensor: Tensor, stream: Stream) -> None:
        """Stop the allocator from reusing the tensor's memory while the stream still needs it."""
        if tensor.is_cuda:
            tensor.record_stream(stream)

    def copy(self, tensor: Tensor, place: Place) -> Tensor:
        """Start copying a tensor to a place, on the current stream."""
        # Lanes that share a GPU copy too, so that one GPU tests the path that several take.
        return tensor.to(place.device, non_blocking=True, copy=True)
