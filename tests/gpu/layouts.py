"""Ways to lay a tiny model out on GPUs."""

from dataclasses import replace

import pytest
import torch

from pipetrain.planning.placement import fit_places
from tests.tiny import make_job, model_config

TIED = model_config(share_all_embeddings=True)
BALANCE = [2, 2, 3, 1]
SHARED = ["0", "1", "2", "0"]

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
layouts = pytest.mark.parametrize(
    ("gpus", "places"),
    [
        pytest.param(1, SHARED, id="lanes-share-a-gpu"),
        pytest.param(1, ["0", "cpu", "0", "cpu"], id="gpu-then-cpu"),
        pytest.param(1, ["cpu", "0", "1", "cpu:1"], id="cpu-then-gpu"),
        pytest.param(2, ["0", "1", "0", "1"], id="two-gpus", marks=two_gpus),
        pytest.param(2, ["1", "0", "2", "3"], id="lanes-share-two-gpus", marks=two_gpus),
    ],
)


def gpu_job(config=TIED, gpus=1, places=SHARED, balance=BALANCE, **options):
    """Return a job whose lanes beyond the first `gpus` share those GPUs."""
    job = make_job(config, balance, places, **options)
    fitted = fit_places(job.plan.places, gpus=gpus, cpu=False, share=True)
    return replace(job, plan=replace(job.plan, places=tuple(fitted)))
