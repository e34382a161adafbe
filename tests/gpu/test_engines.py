"""The engines on GPUs, against the unsplit model on the CPU."""

import os
import subprocess
import sys
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from pipetrain.backends.rpc.engine import RpcEngine
from pipetrain.backends.streams.devices import Devices
from pipetrain.backends.streams.engine import StreamsEngine
from tests.gpu.layouts import SHARED, TIED, gpu_job, layouts, two_gpus
from tests.oracle import Oracle
from tests.tiny import (
    SMOOTHING,
    as_batch,
    assert_matches_oracle,
    curve,
    gradients_of,
    load,
    make_job,
    model_config,
    modules_of,
    random_pairs,
    search,
    state_of,
    step,
)

pytestmark = pytest.mark.gpu
slow = pytest.mark.slow
real_streams = pytest.mark.real_gpu("simulated streams cannot race")

DROPOUTS = {"dropout": 0.3, "attention_dropout": 0.2, "activation_dropout": 0.1}
CYCLES = 20_000_000  # About 10 ms, in which the host gets well ahead of the device.


def start(job, devices=None):
    return closing(StreamsEngine(job, devices))


def assert_right_as_shapes_change(engine):
    """New data each time, so that memory read too early never holds the right values."""
    rng = np.random.default_rng(0)
    for count, longest, chunks in [(7, 5, 3), (3, 41, 2), (24, 9, 8), (24, 9, 8)]:
        assert_matches_oracle(engine, TIED, [random_pairs(rng, count, longest)], chunks)
        valid = random_pairs(rng, 11)
        loss, _ = Oracle(TIED, state_of(engine)).loss(*valid, SMOOTHING)
        assert engine.evaluate([as_batch(valid, 6)])["loss"] == pytest.approx(loss, rel=1e-5)


@slow
@layouts
@pytest.mark.parametrize(
    ("schedule", "recompute"), [("1f1b", "never"), ("gpipe", "always"), ("zero_bubble", "never")]
)
def test_any_layout_gives_the_unsplit_gradients(gpus, places, schedule, recompute):
    with start(gpu_job(TIED, gpus, places, schedule=schedule, recompute=recompute)) as engine:
        assert_right_as_shapes_change(engine)


def assert_same_translations(engine, reference):
    sources, limits = random_pairs(np.random.default_rng(0), 12)[0], [3, 11, 6] * 4
    actual, expected = (search(each, sources, limits, batch=3) for each in (engine, reference))
    assert actual == [(h.tokens, pytest.approx(h.score, rel=1e-3)) for h in expected]


@layouts
def test_translations_are_those_of_the_cpu(gpus, places):
    with start(gpu_job(TIED, gpus, places)) as engine, start(make_job(TIED)) as reference:
        assert_same_translations(engine, reference)


@slow
@layouts
def test_updates_follow_those_of_the_cpu(gpus, places):
    with start(gpu_job(TIED, gpus, places)) as engine, start(make_job(TIED)) as reference:
        assert curve(engine) == pytest.approx(curve(reference), rel=1e-4)


class SlowCopies(Devices):
    def copy(self, tensor, place):
        with torch.cuda.device(tensor.device if tensor.is_cuda else place.device):
            torch.cuda._sleep(CYCLES)
        return super().copy(tensor, place)


@real_streams
@layouts
def test_slow_copies_change_nothing(gpus, places):
    with start(gpu_job(TIED, gpus, places), SlowCopies()) as engine:
        assert_right_as_shapes_change(engine)


@real_streams
@layouts
@pytest.mark.parametrize("block", ["encoder.0", "encoder.1", "decoder.0"])
def test_a_slow_stage_changes_nothing(gpus, places, block):
    def delay(tensor):
        if tensor.is_cuda:
            torch.cuda._sleep(CYCLES)

    def delay_backward(module, args, output):
        if output.requires_grad:
            output.register_hook(delay)

    with start(gpu_job(TIED, gpus, places)) as engine:
        module = modules_of(engine)[block]
        module.register_forward_pre_hook(lambda _, args: delay(args[1]))
        module.register_forward_hook(delay_backward)
        assert_right_as_shapes_change(engine)


@real_streams
def test_a_step_waits_for_the_callers_reading_of_the_weights():
    with start(gpu_job()) as engine:
        curve(engine, updates=1)
        engine._threads.synchronize_caller()
        weight = modules_of(engine)["decoder.0"].attention.qkv.weight.detach()
        before, late = weight.cpu(), torch.empty_like(weight)
        torch.cuda._sleep(20 * CYCLES)
        late.copy_(weight)
        engine.step(step(2))
        torch.cuda.synchronize()
        assert torch.equal(late.cpu(), before) and not torch.equal(weight.cpu(), before)


def run_sanitized(root, *args):
    return subprocess.run(
        [sys.executable, "-m", "tests.gpu.sanitized", *map(str, args)],
        cwd=root,
        env={**os.environ, "TORCH_CUDA_SANITIZER": "1"},
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )


@real_streams
@layouts
def test_the_sanitizer_finds_no_race(gpus, places, pytestconfig):
    done = run_sanitized(pytestconfig.rootpath, "careful", gpus, *places)
    assert done.returncode == 0, done.stderr


@real_streams
def test_the_sanitizer_finds_a_race_without_the_waits(pytestconfig):
    done = run_sanitized(pytestconfig.rootpath, "careless", 1, *SHARED)
    assert done.returncode != 0 and "data race" in done.stderr, done.stderr


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("attention_dropout", [0.0, 2**-16], ids=["fused", "explicit"])
def test_lower_precision_is_near_full_precision_but_not_it(dtype, attention_dropout):
    if dtype is torch.bfloat16 and not torch.cuda.is_bf16_supported():
        pytest.skip("this GPU has no bfloat16")
    config = model_config(share_all_embeddings=True, attention_dropout=attention_dropout)
    batches = [as_batch(random_pairs(np.random.default_rng(0), 12), 3)]
    with start(gpu_job(config)) as full, start(gpu_job(config, dtype=dtype)) as lower:
        exact, rough = full.accumulate(batches), lower.accumulate(batches, loss_weight=8.0)
        expected, actual = gradients_of(full), gradients_of(lower)
    assert rough.results != exact.results
    assert rough.results == pytest.approx(exact.results, rel=1e-2)
    error = sum((actual[name] / 8 - expected[name]).square().sum() for name in expected)
    assert error < 0.15**2 * exact.squared_norm


def test_an_overflow_in_float16_shows_in_the_norm():
    with start(gpu_job(dtype=torch.float16)) as engine:
        batches = [as_batch(random_pairs(np.random.default_rng(0), 6), 2)]
        assert not np.isfinite(engine.accumulate(batches, loss_weight=2.0**30).squared_norm)
        assert np.isfinite(engine.accumulate(batches).squared_norm)


@slow
@pytest.mark.parametrize("recompute", ["never", "except_last", "always"])
def test_with_dropout_any_split_and_recomputation_give_the_same_curve(recompute):
    config = model_config(share_all_embeddings=True, **DROPOUTS)
    with (
        start(make_job(TIED, devices=["0"])) as plain,
        start(make_job(config, devices=["0"])) as whole,
        start(gpu_job(config, recompute=recompute)) as split,
    ):
        expected = curve(whole)
        assert curve(split) == pytest.approx(expected, rel=1e-4)
        assert curve(plain) != pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("gpus", [1, pytest.param(2, marks=two_gpus)])
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_each_lane_waits_for_its_gpu_once_in_an_update(gpus, dtype):
    config = model_config(share_all_embeddings=True, **DROPOUTS)
    job = gpu_job(config, gpus, dtype=dtype, recompute="except_last")
    batch = as_batch(random_pairs(np.random.default_rng(0), 12), 4)
    for chunk in batch:
        chunk.data.pin_memory()
    with start(job) as engine:
        curve(engine, updates=1)  # The first update sends the table of positions.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                engine.accumulate([batch])
                engine.step(step(2))
            finally:
                torch.cuda.set_sync_debug_mode("default")
    waits = [w for w in caught if "called a synchronizing" in str(w.message)]
    assert [Path(wait.filename).name for wait in waits] == ["worker.py"] * len(job.plan.places)


@slow
@pytest.mark.parametrize("gpus", [1, pytest.param(2, marks=two_gpus)])
def test_rpc_workers_with_gpu_and_cpu_lanes(gpus):
    job = gpu_job(TIED, gpus, ["a/cuda:0", "a/cuda:1", "b/cpu", "b/cuda:1"])
    with closing(RpcEngine(job)) as engine, start(make_job(TIED)) as reference:
        first = state_of(engine)
        assert_right_as_shapes_change(engine)
        load(engine, first)
        assert curve(engine) == pytest.approx(curve(reference), rel=1e-4)
        assert_same_translations(engine, reference)
