import threading
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.errors import UserError
from pipetrain.optimizers.adam import Adam
from pipetrain.planning.blocks import Block
from pipetrain.planning.placement import Place
from pipetrain.planning.search import SearchGoal, best_balance
from pipetrain.planning.simulation import Prediction
from pipetrain.profiling import bench
from pipetrain.profiling.bench import Bench
from pipetrain.profiling.block_costs import Sample, profile_blocks
from pipetrain.profiling.profiler import Profiler, choose_balance
from pipetrain.runtime.job import Chunk
from pipetrain.runtime.memory import TensorMemory
from tests.tiny import (
    OPTIMIZER,
    as_batch,
    make_job,
    model_config,
    random_pairs,
    step,
)

TWO = [Place("cpu", 0), Place("cpu", 1)]
CHUNKS = [Chunk(torch.ones(8, 4))] * 8


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(bench, "_SECONDS", 0.0)


class Step(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, context, *reads):
        return self.inner(*reads or [context.data])


def sequence(*layers):
    return [
        Block(partial(Step, layer), reads="x" if i else (), name=str(i))
        for i, layer in enumerate(layers)
    ]


def test_the_balance_follows_time_or_memory(monkeypatch):
    clock = threading.local()
    monkeypatch.setattr(bench, "perf_counter", lambda: getattr(clock, "now", 0.0))

    class Takes(nn.Module):
        def __init__(self, seconds, weights=1):
            super().__init__()
            self.seconds, self.weight = seconds, nn.Parameter(torch.ones(weights))

        def forward(self, x):
            clock.now = getattr(clock, "now", 0.0) + self.seconds
            return x * self.weight[0]

    blocks = sequence(Takes(3), Takes(1), Takes(1, 10_000), Takes(1, 10_000))
    assert choose_balance(blocks, CHUNKS, TWO, schedule="gpipe") == [1, 3]
    profiler = Profiler(blocks, TWO)
    work = profiler.measure(Sample(CHUNKS[:1], CHUNKS[0]), len(CHUNKS))
    for goal in SearchGoal(by_memory=True), SearchGoal(profiler.limits(250_000)):
        assert best_balance(work, TWO, goal).plan.balance == [3, 1]
    tight = SearchGoal(profiler.limits(100_000))
    with pytest.raises(UserError, match="over the cap"):
        tight.check(best_balance(work, TWO, tight))


def test_existing_modules_and_the_generator_are_left_as_found():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout())
    model.eval()[0].weight.grad = torch.ones(4, 4)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    generator, threads = torch.get_rng_state(), torch.get_num_threads()

    assert sum(choose_balance(sequence(*model), CHUNKS, TWO, recompute="always")) == 4
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert model[0].weight.grad.equal(torch.ones(4, 4)) and model[0].bias.grad is None
    assert not any(module.training for module in model.modules())
    assert torch.get_rng_state().equal(generator) and torch.get_num_threads() == threads


def test_sizes_of_nested_values_and_frozen_weights():
    blocks = sequence(
        nn.Linear(4, 16, bias=False),
        lambda x: (x.exp(), [x.argmax(1), None]),
        lambda pair: pair[0] + 1,
        nn.Linear(16, 2, bias=False).requires_grad_(False),
    )
    costs = profile_blocks(blocks, Sample(CHUNKS[:1], CHUNKS[0]), Bench(TWO[0]), Adam())
    assert [cost.writes for cost in costs] == [[512], [512 + 64], [512], [64]]
    assert [cost.kept for cost in costs] == [512, 512 + 64, 512, 64]
    assert [(c.resident, c.trained) for c in costs] == [(4 * 256, 256), (0, 0), (0, 0), (128, 0)]


def test_one_block_of_each_kind_is_built():
    built = []

    def build(block):
        built.append(block.name)
        return block.build()

    blocks = [b._replace(module=partial(build, b)) for b in make_job(model_config(3)).make_blocks()]
    chunks = as_batch(random_pairs(np.random.default_rng(0), 8), 2)
    assert len(profile_blocks(blocks, Sample(chunks[:1], chunks[1]), Bench(TWO[0]), Adam())) == 10
    assert [name for name in built if "." in name] == ["encoder.0", "decoder.0"]


def test_a_failing_block_is_named():
    with pytest.raises(RuntimeError) as failure:
        choose_balance(sequence(nn.Linear(4, 4), nn.Linear(5, 4)), CHUNKS, TWO)
    assert "block 1 on cpu:0" in failure.value.__notes__[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            {"schedule": s, "recompute": r}
            for s in ("gpipe", "zero_bubble")
            for r in ("never", "always")
        ),
    ],
)
def test_predicted_memory_is_that_of_a_real_update(options):
    job = make_job(model_config(share_all_embeddings=True, dropout=0.1), [4, 4], [0, 1], **options)
    batch = as_batch(random_pairs(np.random.default_rng(0), 32), 1) * 4
    work = Profiler(job.make_blocks(), TWO, optimizer=OPTIMIZER, **options).measure(
        Sample(batch[:1], batch[0]), 4
    )

    def measure(lane):
        worker = engine.workers[lane]
        with TensorMemory() as memory:
            for number in (1, 2):
                worker.accumulate([batch], 1.0)
                worker.step(step(number))
        return memory.peak + sum(tensor.nbytes for tensor in worker.weights.tensors.values())

    with closing(StreamsEngine(job)) as engine:
        engine.evaluate([batch])  # Makes the tables of positions.
        with TensorMemory():  # Leaving restores torch's global flags, which the lanes race over.
            measured = engine._threads.run(measure)
    assert Prediction(work, job.plan).peak_bytes == pytest.approx(measured, rel=0.2)
