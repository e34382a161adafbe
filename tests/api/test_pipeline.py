"""Pipeline against the unsplit model."""

import copy
import gc
import pickle
import threading
from collections import OrderedDict
from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pipetrain import Block, Pipeline
from tests.api.models import EXACT, WIDTH, Apply, assert_same_step, batch, gradients, lanes, linear


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Wired(nn.ModuleList):
    """The oracle for blocks: one graph, in one thread."""

    def __init__(self, blocks):
        super().__init__(copy.deepcopy([block.module for block in blocks]))
        self.wires = [(block.reads, block.writes) for block in blocks]

    def forward(self, x):
        values = {"x": x}
        for module, (reads, writes) in zip(self, self.wires, strict=True):
            result = module(*(values[name] for name in reads))
            values.update(zip(writes, result if len(writes) > 1 else [result], strict=True))
        return result


KINDS = ["linear", "reused", "tied", "frozen", "in place", "view", "tuple", "skip", "join"]


def blocks_of(kinds):
    reused, blocks, skips = linear(), [Block(linear())], []
    for index, kind in enumerate(kinds):
        layer = reused if kind == "reused" else linear().requires_grad_(kind != "frozen")
        if kind == "tied":
            layer.weight = reused.weight
        if kind == "in place":
            blocks += [Block(layer), Block(nn.ReLU(inplace=True))]
        elif kind == "view":
            blocks += [Block(layer), Block(nn.Flatten()), Block(nn.ELU(inplace=True))]
        elif kind == "tuple":
            blocks.append(Block(Apply(lambda x: (x.sin(), {"sign": x > 0}, 2))))
            blocks.append(Block(Apply(lambda parts: parts[0] * parts[1]["sign"] * parts[2])))
        elif kind == "skip":
            skips.append(f"skip{index}")
            blocks.append(Block(Apply(lambda x: (x.tanh(), x.cos())), writes=("x", skips[-1])))
        elif kind == "join" and skips:
            blocks.append(Block(Apply(torch.mul), reads=("x", skips[-1])))
        else:
            blocks.append(Block(layer))
    return [*blocks, Block(Apply(lambda *values: sum(values)), reads=("x", *skips))]


@settings(max_examples=60)
@given(st.data())
def test_any_model_and_split_give_the_unsplit_loss_gradients_and_output(data):
    torch.manual_seed(0)
    blocks = blocks_of(data.draw(st.lists(st.sampled_from(KINDS), min_size=2, max_size=8)))
    cuts = sorted(data.draw(st.sets(st.integers(1, len(blocks) - 1), max_size=5)))
    balance = [end - start for start, end in pairwise([0, *cuts, len(blocks)])]
    unsplit = Wired(blocks)
    pipeline = Pipeline(
        blocks,
        balance,
        devices=lanes(*(data.draw(st.integers(0, 2)) for _ in balance)),
        chunks=data.draw(st.integers(1, 5)),
        schedule=data.draw(st.sampled_from(["1f1b", "gpipe"])),
        recompute=data.draw(st.sampled_from(["never", "except_last", "always"])),
    )
    for _ in range(2):  # The second step, of another size, adds to the first.
        x, y = batch(data.draw(st.integers(1, 9)))
        assert_same_step(pipeline, unsplit, x, y)
    assert_close(pipeline(x), unsplit(x), **EXACT)


def test_an_optimiser_takes_the_same_steps_with_a_layer_on_three_lanes():
    shared = linear()
    model = nn.Sequential(shared, nn.Tanh(), shared, nn.Tanh(), shared)
    unsplit, pipeline = copy.deepcopy(model), Pipeline(model, [2, 2, 1], devices=lanes(0, 1, 2))
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.1) for each in (unsplit, pipeline)]
    for _ in range(3):
        assert_same_step(pipeline, unsplit, *batch(7))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(pipeline.state_dict(), unsplit.state_dict(), **EXACT)


def test_a_recurrent_layer_and_a_sparse_embedding_can_be_on_two_lanes():
    embedding, gru = nn.Embedding(9, WIDTH, sparse=True), nn.GRU(WIDTH, WIDTH, batch_first=True)
    first = Apply(lambda result: result[0])
    blocks = [
        *(Block(embedding, writes="y"), Block(gru, reads="y", writes="y")),
        *(Block(first, reads="y", writes="y"), Block(embedding)),
        *(Block(Apply(torch.add), reads=("x", "y")), Block(gru), Block(first)),
    ]
    unsplit = Wired(blocks).double()
    pipeline = Pipeline(blocks, [3, 4], devices=lanes(0, 1), chunks=2).double()
    x, y = torch.randint(9, (5, 3)), torch.randn(5, 3, WIDTH).double()
    F.mse_loss(unsplit(x), y).backward()
    pipeline.train_step(x, y, F.mse_loss)
    for weight, expected in zip(pipeline.parameters(), unsplit.parameters(), strict=True):
        assert_close(weight.grad.to_dense(), expected.grad.to_dense(), **EXACT)


LOSSES = {
    "ignored labels": (F.cross_entropy, {}),
    "weighted": (nn.CrossEntropyLoss(torch.arange(1.0, 7).double(), label_smoothing=0.1), {}),
    "summed": (nn.CrossEntropyLoss(reduction="sum"), {}),
    "partial": (partial(F.cross_entropy, reduction="sum"), {}),
    "partial mean": (partial(F.cross_entropy, ignore_index=-100, label_smoothing=0.2), {}),
    "own sum": (lambda output, y: (output[:, 0] * y).sum(), {"reduction": "sum"}),
    "own mean": (lambda output, y: (output[:, 0] * y).mean(), {}),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_is_that_of_the_whole_batch(name):
    model, (loss, options) = nn.Sequential(linear(), linear()), LOSSES[name]
    labels = torch.tensor([0, -100, 5, -100, -100, 2, 3])  # The second chunk has none that count.
    unsplit, pipeline = copy.deepcopy(model), Pipeline(model, [1, 1], chunks=3)
    assert_same_step(pipeline, unsplit, batch(7)[0], labels, loss, **options)


def test_named_inputs_reach_any_stage_and_get_their_gradients():
    front, (x, y) = linear(), batch(5)
    blocks = [Block(linear(), reads="a"), Block(Apply(torch.mul), reads=("x", "b"))]
    weights = [*front.parameters(), *blocks[0].module.parameters()]
    hidden = front(x)
    expected = torch.autograd.grad(F.mse_loss(blocks[0].module(hidden) * hidden.sin(), y), weights)
    pipeline = Pipeline(blocks, [1, 1], devices=lanes(0, 1), chunks=3, inputs=("a", "b"))
    hidden = front(x)
    pipeline.train_step((hidden, hidden.sin()), y, F.mse_loss)
    assert_close([weight.grad for weight in weights], expected, **EXACT)


def test_an_in_place_first_layer_leaves_the_input_alone():
    model = nn.Sequential(nn.LeakyReLU(0.5, True), linear(), nn.LeakyReLU(0.5, True), linear())
    unsplit, (x, y) = copy.deepcopy(model), batch(4)
    pipeline, before = Pipeline(model, [2, 2], recompute="always"), x.clone()
    assert_same_step(pipeline, unsplit, x, y)
    pipeline(x)
    assert torch.equal(x, before)


def test_a_call_gives_nested_outputs_without_gradients_even_in_inference_mode():
    shared = linear()
    model = nn.Sequential(shared, shared, Apply(lambda x: (x, {"best": x.argmax(1)})))
    pipeline, x = Pipeline(model, [1, 2], devices=lanes(0, 1), chunks=3), batch(7)[0]
    assert not pipeline(x)[0].requires_grad
    with torch.inference_mode():
        assert_close(pipeline(x + 0), model(x), **EXACT)


def test_the_callers_autocast_holds_in_the_lanes():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(6, 4)
    pipeline = Pipeline(model, [1, 1], devices=lanes(0, 1))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(pipeline(x), model(x))
    assert pipeline(x).dtype == torch.float32


def test_the_state_dict_is_the_unsplit_models():
    def build():
        layers = {"chunks": linear(), "norm": nn.BatchNorm1d(WIDTH).double(), "last": linear()}
        return nn.Sequential(OrderedDict(layers, again=layers["chunks"])).eval()

    unsplit, pipeline, x = build(), Pipeline(build(), [1, 3], devices=lanes(0, 1)), batch(3)[0]
    assert list(pipeline.state_dict()) == list(unsplit.state_dict())
    pipeline.load_state_dict(unsplit.state_dict())
    assert not pipeline.training
    assert_close(pipeline(x), unsplit(x), **EXACT)


def test_lazy_blocks_are_built_in_order_and_tied():
    unsplit = nn.Sequential(linear(), nn.Tanh(), linear())
    unsplit[2].weight = unsplit[0].weight
    torch.manual_seed(0)
    tied = Block(linear, shares={"weight": "both"})
    pipeline = Pipeline([tied, Block(nn.Tanh), tied], [2, 1], devices=lanes(0, 1))
    assert_close(pipeline.state_dict(), unsplit.state_dict(), rtol=0, atol=0)
    assert_same_step(pipeline, unsplit, *batch(9))


def test_torchs_lazy_layers_take_their_size_from_the_first_batch():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(WIDTH)).double()
    pipeline = Pipeline(model, [1, 2], devices=lanes(0, 1), chunks=1, recompute="always")
    x, y = batch(5)
    pipeline.train_step(x, y, F.mse_loss)
    assert model[1].num_batches_tracked == 1
    unsplit = copy.deepcopy(model)
    F.mse_loss(unsplit(x), y).backward()
    assert_close(gradients(pipeline), gradients(unsplit), **EXACT)


def test_an_automatic_balance_changes_neither_the_model_nor_its_results():
    model = nn.Sequential(linear(), nn.BatchNorm1d(WIDTH).double().eval(), linear())
    unsplit, (x, y) = copy.deepcopy(model), batch(8)
    pipeline = Pipeline(model, devices=lanes(0, 1), sample=x)
    assert pipeline.balance in ([1, 2], [2, 1])
    assert (pipeline.devices, pipeline.chunks) == (lanes(0, 1), 8)
    assert_close(pipeline.state_dict(), unsplit.state_dict(), rtol=0, atol=0)
    assert_same_step(pipeline, unsplit, x, y)


def test_copies_work_alone_and_threads_end_with_their_pipeline():
    before, x = set(threading.enumerate()), batch(4)[0]
    pipeline = Pipeline([Block(lambda: linear()), linear()], [1, 1], devices=lanes(0, 1))
    expected = pipeline(x)
    copies = [copy.deepcopy(pipeline), pickle.loads(pickle.dumps(pipeline))]
    nn.init.zeros_(next(pipeline.parameters()))
    assert [torch.equal(each(x), expected) for each in [pipeline, *copies]] == [False, True, True]
    del pipeline, copies
    gc.collect()
    assert set(threading.enumerate()) <= before
