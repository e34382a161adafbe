"""What only GPUs show: cuDNN's state, values on two devices, and who holds memory."""

import copy
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pipetrain import Block, Pipeline
from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.schema import GenerationConfig
from tests.api.models import WIDTH, Apply, assert_same_step, batch, gradients, linear
from tests.gpu.layouts import gpu_job, two_gpus
from tests.tiny import search, sentences
from tests.toy import TOY

pytestmark = pytest.mark.gpu


@pytest.mark.real_gpu("the simulator has no cuDNN")
def test_a_recomputed_lstm_with_dropout_is_refused_on_cudnn_and_right_without():
    def step(recompute):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LSTM(WIDTH, WIDTH, 2, dropout=0.5), Apply(lambda r: r[0]))
        pipeline = Pipeline(model.double(), [1, 1], devices=[0, 0], chunks=2, recompute=recompute)
        return pipeline.train_step(*batch(8), F.mse_loss), gradients(pipeline)

    with pytest.raises(ValueError, match="cuDNN"):
        step("always")
    with torch.backends.cudnn.flags(enabled=False):
        torch.testing.assert_close(step("always"), step("never"))


def test_a_block_without_weights_reads_from_two_devices():
    blocks = [
        Block(nn.LazyLinear(WIDTH, dtype=torch.float64), writes="y"),
        Block(linear()),
        Block(Apply(torch.add), reads=("x", "y")),
    ]
    pipeline, x = Pipeline(blocks, [1, 1, 1], devices=[0, "cpu", 0]), batch(4)[0]
    output = pipeline(x)
    expected = blocks[0].module(x.cuda()) + blocks[1].module(x).cuda()
    torch.testing.assert_close(output, expected.detach())


def test_a_complex_value_crosses_devices():
    model = nn.Sequential(linear(), Apply(torch.fft.fft), Apply(torch.abs), linear())
    unsplit = copy.deepcopy(model)
    assert_same_step(Pipeline(model, [1, 1, 2], devices=["cpu", 0, "cpu"]), unsplit, *batch(8))


@pytest.mark.real_gpu("the simulator caches no freed memory")
def test_decoding_gives_its_memory_back():
    sources = sentences(np.random.default_rng(0), [9] * 64)
    with closing(StreamsEngine(gpu_job(places=["0"] * 4))) as engine:
        search(engine, sources[:1], [4])
        before = torch.cuda.memory_reserved()
        torch.cuda.reset_peak_memory_stats()
        search(engine, sources, [400] * 64, GenerationConfig(min_len=400))
        assert (
            torch.cuda.memory_reserved() - before < (torch.cuda.max_memory_reserved() - before) / 2
        )


CONTEXTS = """
import sys, torch
from pipetrain.cli.main import main
assert main(sys.argv[1:]) == 0
print([gpu for gpu in range(2) if torch._C._cuda_hasPrimaryContext(gpu)])
"""


@two_gpus
@pytest.mark.real_gpu("the simulator has no contexts")
def test_the_driver_of_rpc_profiles_without_keeping_a_context(toy, tmp_path):
    flags = [*TOY, "--pipeline-devices", "a/0,b/1", "--max-update", 1, "--save-dir", tmp_path]
    command = [sys.executable, "-c", CONTEXTS, "train", toy, *flags, "common.cpu=false"]
    assert subprocess.check_output(list(map(str, command)), text=True) == "[]\n"
