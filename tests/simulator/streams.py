"""Streams and events. Work is done when its call returns, so they order nothing."""

import threading
import time
from contextlib import contextmanager

import torch

from tests.simulator import counts, shim


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._enable_timing, self._time = enable_timing, None

    def record(self, stream=None):
        self._time = time.perf_counter()

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        counts.record_host_wait(warns=False)

    def elapsed_time(self, end):
        if not (self._enable_timing and end._enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._time is None or end._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end._time - self._time) * 1000


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", shim.device_index(device))

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def query(self):
        return True

    def synchronize(self):
        counts.record_host_wait()


_DEFAULT_STREAMS = [Stream(index) for index in range(len(shim.USAGES))]


class _ThisThread(threading.local):
    def __init__(self):
        self.streams = list(_DEFAULT_STREAMS)


_this_thread = _ThisThread()


def default_stream(device=None):
    return _DEFAULT_STREAMS[shim.device_index(device)]


def current_stream(device=None):
    return _this_thread.streams[shim.device_index(device)]


def set_stream(stream):
    shim.set_device(stream.device.index)
    _this_thread.streams[stream.device.index] = stream


@contextmanager
def stream(stream):
    if stream is None:
        yield
        return
    previous = current_stream(stream.device), current_stream()
    set_stream(stream)
    try:
        yield
    finally:
        for each in previous:
            set_stream(each)


def record_stream(tensor, stream):
    if not tensor.is_cuda:
        raise NotImplementedError("Could not run 'aten::record_stream' on a CPU tensor")


def synchronize(device=None):
    counts.record_host_wait(warns=False)
