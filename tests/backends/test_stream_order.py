"""The real engine on fake GPUs: its streams are ordered, and it needs every wait that it has."""

import ast
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from pipetrain.backends import streams
from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.planning.placement import fit_places
from tests.backends.fake_streams import FakeDevices, FakeGpu
from tests.tiny import (
    as_batch,
    assert_matches_oracle,
    load,
    make_job,
    model_config,
    modules_of,
    random_pairs,
    search,
    state_of,
    step,
)

CONFIG = model_config(layers=1, share_all_embeddings=True)
# The stages: source embedding and encoder; its norm; target embedding and decoder; output.
BALANCE = [2, 1, 2, 1]
SETUPS = {
    "two GPUs": (2, ["0", "1", "0", "1"], {}),
    "three GPUs, recomputing": (3, ["0", "0", "1", "2"], {"recompute": "always"}),
    "lanes that share a GPU": (1, ["0", "1", "2", "0"], {"schedule": "gpipe"}),
    "a GPU owns the tied weight": (2, ["0", "cpu", "1", "cpu"], {"recompute": "except_last"}),
    "the CPU owns the tied weight": (1, ["cpu", "cpu:1", "0", "1"], {}),
}


@pytest.fixture(autouse=True)
def pinning_does_nothing(monkeypatch):
    """torch pins only where there is a real GPU."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)


def call_sites():
    """Return each `devices.wait(...)` and `devices.record_stream(...)` in the backend's source."""
    return [
        (str(path), node.lineno)
        for path in sorted(Path(streams.__file__).parent.glob("*.py"))
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).endswith(("devices.wait", "devices.record_stream"))
    ]


def faults_of(setup, devices):
    """Train, evaluate, decode and load on fake GPUs, and stop at the first phase with faults."""
    gpus, places, options = SETUPS[setup]
    # A GPU lane has one thread.
    job = make_job(CONFIG, BALANCE, places, thread_safe=False, **options)
    fitted = fit_places(job.plan.places, gpus=gpus, cpu=False, share=True)
    plan = replace(job.plan, places=tuple(map(FakeGpu.instead_of, fitted)))
    pairs = random_pairs(np.random.default_rng(0), 6)
    with closing(StreamsEngine(replace(job, plan=plan), devices)) as engine:
        for phase in (
            lambda: assert_matches_oracle(engine, CONFIG, [pairs], chunks=3),
            lambda: read_weights(engine, devices, plan),
            lambda: engine.step(step(2)),
            lambda: engine.evaluate([as_batch(pairs, 2)]),
            lambda: search(engine, pairs[0], [3, 0, 2, 3, 1, 2], batch=3),
            lambda: load(engine, state_of(engine)),
            lambda: engine.accumulate([as_batch(pairs, 1)]),
        ):
            phase()
            if devices.faults:
                break
        return list(devices.faults)


def read_weights(engine, devices, plan):
    """Read the weights on this thread's own streams, as the optimizer of a `Pipeline` does."""
    modules = modules_of(engine)
    engine._threads.synchronize_caller()
    for place, worker in zip(plan.places, engine.workers, strict=True):
        with devices.use(devices.current(place)), torch.no_grad():
            for name in worker.weights.modules:
                for weight in modules[name].parameters():
                    weight.sum()


@pytest.mark.parametrize("setup", SETUPS)
def test_all_work_is_ordered_and_no_memory_is_reused_early(setup):
    devices = FakeDevices()
    assert faults_of(setup, devices) == []
    assert devices.callers == set(call_sites())


@pytest.mark.parametrize("site", call_sites(), ids=lambda site: f"{Path(site[0]).stem}:{site[1]}")
@pytest.mark.parametrize("setup", ["two GPUs", "lanes that share a GPU"])
def test_removing_any_one_wait_or_record_stream_is_noticed(setup, site):
    assert faults_of(setup, FakeDevices(without=site))
