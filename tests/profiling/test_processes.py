"""A process that profiles leaves nothing on the GPUs of others."""

import multiprocessing

import numpy as np
import pytest
import torch

from pipetrain.planning.costs import BlockCost
from pipetrain.planning.placement import parse_place
from pipetrain.profiling import overheads
from pipetrain.profiling.block_costs import Sample
from pipetrain.profiling.child_process import profile_in_subprocess
from pipetrain.profiling.profiler import Profiler
from tests.tiny import as_batch, make_job, model_config, random_pairs


@pytest.mark.parametrize(("processes", "expected"), [(0, {1, 2, 3}), (3, {1})])
def test_a_rank_measures_on_its_own_gpu(processes, expected, monkeypatch):
    touched = set()

    def costs(profiler, sample, bench):
        touched.add(bench.place.device)
        return [BlockCost(1.0, 1.0)] * len(profiler.blocks)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: f"model {device}")
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", touched.add)
    monkeypatch.setattr(Profiler, "_costs", costs)
    monkeypatch.setattr(
        overheads, "_time_update", lambda bench, *_: touched.add(bench.place.device) or 0.0
    )
    monkeypatch.setattr(overheads, "_time_copy", lambda bench, device: touched.add(device) or 0.0)
    blocks, places = make_job(model_config(1)).make_blocks(), list(map(parse_place, "123"))
    Profiler(blocks, places, processes=processes).measure(None, 4)
    assert touched - {"cpu"} == {f"cuda:{index}" for index in expected}


def test_a_process_apart_finds_the_same_sizes_and_ends():
    job = make_job(model_config(1))
    (chunk,) = as_batch(random_pairs(np.random.default_rng(0), 4), 1)
    profiler, sample = Profiler(job.make_blocks(), job.plan.places), Sample([chunk], chunk)
    with profile_in_subprocess(profiler, job.make_blocks, tf32=False) as measure:
        work = measure(sample, 2)
        assert multiprocessing.active_children()
    assert not multiprocessing.active_children()
    expected = profiler.measure(sample, 2)
    assert work.blocks is expected.blocks
    for ours, theirs in zip(*(w.costs[job.plan.places[0]] for w in (work, expected)), strict=True):
        assert (ours.resident, ours.kept) == (theirs.resident, theirs.kept) and ours.forward > 0
