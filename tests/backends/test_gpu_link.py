"""The link between GPUs, with threads as ranks, fake streams and the least forgiving NCCL."""

import ast
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pipetrain.backends.native import channel, gpu_link
from pipetrain.backends.native.gpu_link import GpuLink
from pipetrain.backends.native.launcher import run_ranks
from tests.backends.fake_streams import FakeDevices, FakeGpu

PATIENCE = 30


class QueueGloo:
    """Stands in for gloo, whose groups need processes."""

    def __init__(self, lanes):
        self._queues = {(a, b): SimpleQueue() for a in range(lanes) for b in range(lanes)}

    def isend(self, tensor, group, group_dst):
        self._queues[group.rank(), group_dst].put(tensor)
        return SimpleNamespace(wait=lambda: None)

    def recv(self, tensor, group, group_src):
        tensor.copy_(self._queues[group_src, group.rank()].get(timeout=PATIENCE))


class BlockingNccl:
    """A call returns only when its peer makes the matching one, and a rank makes one at a time."""

    isend, irecv = "send", "receive"

    def __init__(self, lanes):
        self.transfers = 0
        self._busy = [threading.Lock() for _ in range(lanes)]
        pairs = [(a, b) for a in range(lanes) for b in range(lanes)]
        self._meetings, self._copies = {pair: threading.Barrier(2) for pair in pairs}, {}

    def P2POp(self, operation, tensor, group, group_peer):
        return SimpleNamespace(kind=operation, tensor=tensor, lane=group, peer=group_peer)

    def batch_isend_irecv(self, batch):
        lane, peer, sends = batch[0].lane, batch[0].peer, batch[0].kind == self.isend
        assert self._busy[lane].acquire(blocking=False), "two threads use one communicator"
        pair = (lane, peer) if sends else (peer, lane)
        if sends:
            self._copies[pair] = [operation.tensor.clone().tolist() for operation in batch]
        self._meetings[pair].wait(PATIENCE)
        if not sends:
            self.transfers += 1
            for operation, content in zip(batch, self._copies.pop(pair), strict=True):
                assert len(content) == len(operation.tensor)
                operation.tensor.copy_(torch.tensor(content, dtype=torch.uint8))
        self._meetings[pair].wait(PATIENCE)
        self._busy[lane].release()
        return []


def exchange(lanes, sequencer, count, devices, monkeypatch):
    """Have each lane send `count` messages to every other at random times, and check them all."""
    nccl = BlockingNccl(lanes)
    monkeypatch.setattr(gpu_link, "dist", nccl)
    monkeypatch.setattr(channel, "dist", QueueGloo(lanes))

    def serve(lane):
        place, rng = FakeGpu("cpu", lane, gpu=lane), random.Random(lane)
        group = SimpleNamespace(rank=lambda: lane, size=lambda: lanes)
        link = GpuLink(group, lane, place, sequencer, devices)
        link._device = "cpu"  # All fake GPUs share it, and `unpack` would otherwise copy.
        others = [(peer, n) for peer in range(lanes) if peer != lane for n in range(count)]
        with devices.use(devices.current(place)), link.listen():
            for peer, n in rng.sample(others, len(others)):
                tensors = torch.full([n], 10.0 * lane + peer), torch.ones(n, 2, dtype=torch.bool)
                link.put(peer, (lane, n), (*tensors, np.arange(n)))
                time.sleep(rng.choice([0, 0, 0.002]))
            for peer, n in rng.sample(others, len(others)):
                x, mask, array = link.take((peer, n))
                assert x.clone().tolist() == [10 * peer + lane] * n and array.tolist() == [
                    *range(n)
                ]
                assert mask.shape == (n, 2) and mask.all()
        link.close()

    with ThreadPoolExecutor(lanes) as threads:
        list(threads.map(serve, range(lanes)))
    assert nccl.transfers == lanes * (lanes - 1) * (count - 1)  # Empty tensors need none.


@pytest.mark.parametrize(("lanes", "sequencer"), [(2, 0), (2, 1), (4, 2)])
def test_lanes_that_all_send_to_each_other_never_wait_in_a_circle(lanes, sequencer, monkeypatch):
    devices = FakeDevices()
    exchange(lanes, sequencer, 6, devices, monkeypatch)
    assert devices.faults == []


def call_sites():
    """Return the waits and `record_stream`s that a transfer needs, without those of `listen`."""
    functions = ast.walk(ast.parse(Path(gpu_link.__file__).read_text()))
    return [
        (gpu_link.__file__, node.lineno)
        for function in functions
        if isinstance(function, ast.FunctionDef) and function.name != "listen"
        for node in ast.walk(function)
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).endswith(("devices.wait", "devices.record_stream"))
    ]


@pytest.mark.parametrize("site", call_sites(), ids=lambda site: site[1])
def test_removing_any_one_wait_or_record_stream_is_noticed(site, monkeypatch):
    devices = FakeDevices(without=site)
    exchange(2, 0, 4, devices, monkeypatch)
    assert devices.faults


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.slow
def test_ranks_decode_as_one_lane_does_and_no_link_waits_for_a_gpu(monkeypatch, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)
    assert run_ranks([sys.executable, "-m", "tests.backends.decoding_ranks"], 3, 600) == 0
