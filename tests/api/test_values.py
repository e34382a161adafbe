"""Values of any type give the unsplit model's result, or an error that names them."""

import copy
from collections import OrderedDict
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pipetrain import Block, Pipeline
from pipetrain.models.custom.user_blocks import as_blocks
from pipetrain.models.custom.wrapper import wire_blocks
from tests.api.models import EXACT, WIDTH, Apply, assert_same_step, batch, lanes, linear


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@dataclass(frozen=True, slots=True)
class Pair:
    a: object
    b: object


@dataclass
class Derived:
    a: torch.Tensor

    def __post_init__(self):
        self.b = self.a.cos()


class Attributes(OrderedDict):
    a = property(lambda self: self["a"])
    b = property(lambda self: self["b"])


class Opaque:
    def __init__(self, a):
        self.a = a


def product(value):
    return value.a * value.b


TRAVELLERS = {
    "complex": (torch.fft.fft, lambda z: z.mul_(1j).real),
    "conjugate": (lambda x: torch.fft.fft(x).conj(), torch.imag),
    "frozen dataclass": (lambda x: Pair(x.sin(), x), product),
    "derived field": (Derived, product),
    "namespace": (lambda x: SimpleNamespace(a=x, b=x.sin()), product),
    "dict subclass": (lambda x: Attributes(a=x, b=x.sin()), product),
    "nested": (lambda x: [Pair({"k": Pair(x, 2)}, x > 0)], lambda v: product(v[0].a["k"]) * v[0].b),
    "mask in an object": (lambda x: (x, Opaque(x > 0)), lambda v: v[0] * v[1].a),
}


@pytest.mark.parametrize("recompute", ["never", "always"])
@pytest.mark.parametrize("name", TRAVELLERS)
def test_a_value_crosses_a_border_with_its_gradient(name, recompute):
    model = nn.Sequential(linear(), *map(Apply, TRAVELLERS[name]), linear())
    unsplit = copy.deepcopy(model)
    pipeline = Pipeline(model, [2, 2], devices=lanes(0, 1), chunks=3, recompute=recompute)
    assert_same_step(pipeline, unsplit, *batch(7))


@pytest.mark.parametrize("recompute", ["never", "always"])
@pytest.mark.parametrize(
    ("kind", "pack", "unpack"),
    [
        ("Opaque", lambda x: [Opaque({"x": x})], lambda v: v[0].a["x"]),
        ("Normal", lambda x: torch.distributions.Normal(x, 1), lambda normal: normal.mean),
        ("function", lambda x: lambda: x, lambda function: function()),
        ("set", lambda x: {x}, lambda v: next(iter(v))),
    ],
)
def test_a_tensor_out_of_reach_is_refused_only_at_a_border(kind, pack, unpack, recompute):
    model = nn.Sequential(linear(), Apply(pack), Apply(unpack), linear())
    unsplit = copy.deepcopy(model)
    assert_same_step(Pipeline(model, [3, 1], recompute=recompute), unsplit, *batch(4))
    with pytest.raises(ValueError, match=f"'x' goes to another stage.* type {kind} "):
        Pipeline(model, [2, 2], recompute=recompute).train_step(*batch(4), F.mse_loss)


def test_inputs_and_targets_in_a_dataclass_are_cut():
    model, (x, y) = nn.Sequential(Apply(product), linear()), batch(5)
    unsplit, pipeline = copy.deepcopy(model), Pipeline(model, [1, 1], chunks=2)
    assert_same_step(
        pipeline, unsplit, Pair(x, y), Pair(y, 2), lambda o, t: (o * product(t)).mean()
    )
    with pytest.raises(ValueError, match="type Opaque with a tensor of 5 rows"):
        pipeline.train_step(Opaque(x), y, F.mse_loss)


def recurrent(layers):
    lstm = nn.LSTM(1, 2, layers, batch_first=True).double()
    return lambda x: lstm(x[:, :, None])


OUTPUTS = {
    "dataclass": lambda: lambda x: Pair(x, Pair(x.sum(1), None)),
    "numbers": lambda: lambda x: x.argmax(1).tolist(),
    "lists of numbers": lambda: lambda x: x.T.argsort(0).tolist(),
    "a tensor for each row": lambda: lambda x: x.unbind(),
    "a tensor for each layer": lambda: lambda x: [x, x.sin()],
    "one layer's state": lambda: recurrent(1),
    "two layers' state": lambda: recurrent(2),
    "flattened": lambda: torch.flatten,
    "selected": lambda: lambda x: x[x > 0],
    "constants": lambda: lambda x: (x, torch.eye(2, 3), torch.ones(()), 3),
    "array": lambda: lambda x: x.T.numpy(),
}


@pytest.mark.parametrize(("rows", "chunks"), [(8, 4), (3, 3), (7, 3), (12, 2), (4, 1)])
@pytest.mark.parametrize("name", OUTPUTS)
@torch.no_grad()
def test_an_output_is_joined_where_it_has_its_rows(name, rows, chunks):
    """In chunks of 1, 2 and 6 rows, other dimensions have that size too."""
    model, x = nn.Sequential(linear(), Apply(OUTPUTS[name]())), batch(rows)[0]
    actual, expected = Pipeline(model, [1, 1], chunks=chunks)(x), model(x)
    assert type(actual) is type(expected)
    if name == "dataclass":
        actual, expected = ((each.a, each.b.a, each.b.b) for each in (actual, expected))
    assert_close(actual, expected, **EXACT)


@pytest.mark.parametrize("rows", [6, 7])
@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: (x, x.mean()), r"output\[1\] has shape \[\]"),
        (lambda x: Pair(x, x.sum(0)), r"output\.b has shape \[6\]"),
        (lambda x: {"rows": len(x)}, r"output\['rows'\] is an object of type int"),
        (lambda x: x @ x.T, r"output has shape .*\[2, 2\]"),
        (Opaque, "output is an object of type Opaque"),
    ],
)
def test_an_output_that_chunks_cannot_give_is_refused(function, named, rows):
    with pytest.raises(ValueError, match=named):
        Pipeline([Apply(function)], chunks=3)(batch(rows)[0])


def test_finding_the_rows_leaves_no_trace():
    def run(last):
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(WIDTH).double(), nn.Dropout(), Apply(last))
        return Pipeline(model, chunks=2)(batch(4)[0]), model.state_dict(), torch.get_rng_state()

    actual, expected = run(lambda x: torch.stack([x, x])), run(lambda x: x)
    assert_close((actual[0][0], *actual[1:]), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
def test_a_hook_that_would_not_run_is_refused(kind):
    def doubling(*_):
        pass

    model, register = nn.Sequential(linear(), linear()), f"register_{kind}_hook"
    pipeline = Pipeline(model, [1, 1])
    with getattr(model, register)(doubling):
        for call in (lambda: Pipeline(model), lambda: pipeline(batch(2)[0])):
            with pytest.raises(ValueError, match="Sequential has the hook doubling"):
                call()
    with getattr(pipeline, register)(doubling), pytest.raises(ValueError, match="hook doubling"):
        pipeline.train_step(*batch(2), F.mse_loss)
    model.forward = torch.sin
    with pytest.raises(ValueError, match="order of layers is not known"):
        Pipeline(model)


def test_a_block_without_weights_gets_its_values_on_its_own_device():
    blocks = as_blocks([Block(Apply(torch.add), reads=("x", "skip"))], ("x", "skip"))
    values = {"x": torch.ones(2), "skip": torch.ones(2, device="meta")}
    wire_blocks(blocks)[0].run(blocks[0].module, values, "meta")
    assert values["x"].is_meta


def test_recomputing_cudnns_dropout_is_refused(monkeypatch):
    def step(recompute="always", **options):
        model = nn.Sequential(nn.GRU(WIDTH, WIDTH, 2, **options).double(), Apply(lambda r: r[0]))
        return Pipeline(model, [1, 1], recompute=recompute).train_step(*batch(4), F.mse_loss)

    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda weight: True)
    monkeypatch.setattr(nn.GRU, "flatten_parameters", lambda module: None)
    assert step().isfinite() and step("never", dropout=0.5).isfinite()
    with pytest.raises(ValueError, match=r"block 0 has .*GRU with dropout.*cudnn\.enabled"):
        step(dropout=0.5)
