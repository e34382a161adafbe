"""GPUs played by the CPU, with a check that all work on a tensor is ordered.

Work runs at once, so results are right whatever the engine forgets. torch's sanitizer is told on
which stream each operator would have run, and knows only the order that events give.
"""

import itertools
import sys
import threading
import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch.cuda._sanitizer import EventHandler
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from pipetrain.backends.streams.devices import Devices
from pipetrain.planning.placement import Place
from pipetrain.runtime.values import tensors_in

HOST = 0
"""To the sanitizer the CPU is one more stream, for which all others always wait."""


class FakeGpu(Place):
    """A CPU to all code but FakeDevices."""

    @staticmethod
    def instead_of(place):
        if place.kind == "cpu":
            return place
        return FakeGpu("cpu", place.index, gpu=torch.device(place.device).index)

    @property
    def device(self):
        return f"cpu:{self.gpu}"


@dataclass(eq=False)
class FakeStream:
    devices: "FakeDevices"
    device: str
    number: int

    def record_event(self):
        event = FakeEvent(self.devices, next(self.devices.numbers))
        self.devices.tell("event_record", event.number, self.number)
        return event

    def wait_event(self, event):
        self.devices.tell("event_wait", event.number, self.number)


@dataclass
class FakeEvent:
    devices: "FakeDevices"
    number: int

    def synchronize(self):
        self.devices.tell("event_synchronization", self.number)


@dataclass
class _Memory:
    number: int
    owner: FakeStream | None
    """The stream that allocated it, and that may reuse it the moment it is freed."""
    kept_for: set = field(default_factory=set)
    last_use: dict = field(default_factory=dict)


class _Thread(threading.local):
    def __init__(self):
        self.streams = []
        self.copying = False


class FakeDevices(Devices):
    """Lists races in `faults`. A `wait` or `record_stream` at the line `without` does nothing."""

    def __init__(self, without=None):
        self.faults, self.callers = [], set()
        self.numbers = itertools.count(HOST + 1)
        self._without = without
        self._sanitizer, self._lock, self._thread = EventHandler(), threading.RLock(), _Thread()
        self._memory, self._defaults = {}, {}

    def new_stream(self, place):
        return self._make_stream(place.device) if isinstance(place, FakeGpu) else None

    def current(self, place):
        return self._current(place.device) if isinstance(place, FakeGpu) else None

    @contextmanager
    def use(self, stream):
        with ExitStack() as stack:
            if not self._thread.streams:
                # `with` would also set flags of the whole process, which threads leave wrong.
                _push_mode(_Operators(self._launch))
                stack.callback(_pop_mode)
            self._thread.streams.append(stream)
            stack.callback(self._thread.streams.pop)
            yield

    def wait(self, stream, event):
        if self._is_heard():
            super().wait(stream, event)

    def record_stream(self, tensor, stream):
        if self._is_heard():
            self._memory_of(tensor).kept_for.add(stream)

    def copy(self, tensor, place):
        """Copy as torch does: on the source's current stream, fenced against the target's."""
        owner = self._memory_of(tensor).owner
        target = self.current(place)
        runner = self._current(owner.device) if owner else target
        with self.use(target):
            copy = torch.empty_like(tensor)
        if target:
            runner.wait_event(target.record_event())
        self._thread.copying = True
        with self.use(runner):
            copy.copy_(tensor)
        self._thread.copying = False
        if target:
            target.wait_event(runner.record_event())
        return copy

    def tell(self, happening, *args):
        """Pass an event on to the sanitizer's handler of that name."""
        with self._lock:
            return getattr(self._sanitizer, f"_handle_{happening}")(*args)

    def _is_heard(self):
        """Note which line of the backend called, and return whether its call takes effect."""
        caller = sys._getframe(2)
        site = caller.f_code.co_filename, caller.f_lineno
        self.callers.add(site)
        return site != self._without

    def _make_stream(self, device):
        stream = FakeStream(self, device, next(self.numbers))
        self.tell("stream_creation", stream.number)
        return stream

    def _current(self, device):
        for stream in reversed(self._thread.streams):
            if stream and stream.device == device:
                return stream
        with self._lock:
            if device not in self._defaults:
                self._defaults[device] = self._make_stream(device)
            return self._defaults[device]

    def _memory_of(self, tensor, owner=None):
        storage = tensor.untyped_storage()
        with self._lock:
            if id(storage) not in self._memory:
                self._memory[id(storage)] = _Memory(next(self.numbers), owner)
                weakref.finalize(storage, self._free, id(storage))
            return self._memory[id(storage)]

    def _free(self, key):
        """Record a fault if another stream may still be using a storage that is freed."""
        with self._lock:
            memory, ordered = self._memory.pop(key), self._sanitizer.syncs.is_ordered_after
            for stream, (moment, operator) in memory.last_use.items():
                safe = not memory.owner or stream in memory.kept_for
                if not (safe or ordered(memory.owner.number, moment, stream.number)):
                    self.faults.append(f"memory may be reused while {operator} still needs it")

    def _launch(self, operator, reads, writes, made):
        """Tell the sanitizer of an operator, and record its races and uses of other devices."""
        stream = self._thread.streams[-1]
        number = stream.number if stream else HOST
        with self._lock:
            read = [self._memory_of(tensor) for tensor in reads]
            written = [self._memory_of(tensor) for tensor in writes]
            fresh = [self._memory_of(tensor, stream) for tensor in made]
            if "empty" in str(operator):
                return
            used = {memory.number: memory for memory in read + written + fresh}
            changed = {memory.number for memory in written + fresh}
            names = {key: [] for key in used}
            races = self.tell(
                "kernel_launch", number, used.keys() - changed, changed, set(), operator, names
            )
            self.faults += [f"{operator} races {race.previous_access.operator}" for race in races]
            for memory in used.values():
                here = stream and memory.owner and memory.owner.device == stream.device
                if memory.owner and not here and not self._thread.copying:
                    self.faults.append(f"{operator} uses a tensor of another device")
                if stream:
                    memory.last_use[stream] = self._sanitizer.seq_num, operator
            if not stream:
                self.tell("stream_synchronization", HOST)


class _Operators(TorchDispatchMode):
    """Reports what each operator of this thread reads, writes and makes."""

    def __init__(self, launch):
        super().__init__()
        self._launch = launch

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        if operator.is_view:
            return result
        declared = operator._schema.arguments
        given = {**dict(zip((a.name for a in declared), args, strict=False)), **kwargs}
        writes = [given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]
        reads = tensors_in(given)
        known = {id(tensor.untyped_storage()) for tensor in reads}
        made = [t for t in tensors_in(result) if id(t.untyped_storage()) not in known]
        self._launch(operator, reads, tensors_in(writes), made)
        return result
