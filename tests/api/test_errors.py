"""Mistakes are refused by name, and a failed step leaves the pipeline usable."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pipetrain import Block, Pipeline
from tests.api.models import WIDTH, Apply, assert_same_step, batch, lanes, linear


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def never():
    raise AssertionError("the wiring is checked before anything is built")


TWO = [nn.Tanh(), nn.Tanh()]
TIE = {"weight": "tie"}
REFUSED = {
    "reads 'skip', which no block before": lambda: Pipeline(
        [Block(never, reads=("x", "skip")), Block(never, writes="skip")]
    ),
    "Did you mean skip": lambda: Pipeline([Block(never, writes="skip"), Block(never, reads="skp")]),
    "writes 'skip', which is never read": lambda: Pipeline(
        [Block(never, writes=("x", "skip")), Block(never)]
    ),
    "block 0 writes 'y', which is never read": lambda: Pipeline(
        [Block(never, writes="y"), Block(never, writes="y"), Block(never, reads="y")]
    ),
    "2 blocks are named 'a'": lambda: Pipeline([Block(never, name="a")] * 2),
    "without dots": lambda: Block(never, name="a.b"),
    "each once": lambda: Block(never, writes=("x", "x")),
    "expected a name": lambda: Block(never, reads=3),
    "no blocks": lambda: Pipeline([]),
    "type Residual": lambda: Pipeline(Residual(nn.Tanh())),
    "goes inside a Block": lambda: Pipeline([linear]),
    "built an object of type int": lambda: Pipeline([Block(int)]),
    "Did you mean weight": lambda: Pipeline([Block(linear, shares={"wieght": "tie"})]),
    "weights of one shape": lambda: Pipeline(
        [Block(linear, shares=TIE), Block(nn.Linear(WIDTH, 1), shares=TIE)]
    ),
    "covers 3 blocks, but the model has 2": lambda: Pipeline(TWO, [1, 2]),
    "all above 0": lambda: Pipeline(TWO, [2, 0]),
    "2 stages, but devices has 1": lambda: Pipeline(TWO, [1, 1], devices=["cpu"]),
    "only 2 block": lambda: Pipeline(TWO, devices=lanes(0, 1, 2)),
    "devices has 'worker/cpu'": lambda: Pipeline(TWO, devices=["worker/cpu"]),
    "expected a list with one device": lambda: Pipeline(TWO, devices="cpu"),
    "sample=": lambda: Pipeline(TWO, "auto", devices=lanes(0, 1)),
    "chunks is 0": lambda: Pipeline(TWO, chunks=0),
    "schedule is 'forward'": lambda: Pipeline(TWO, schedule="forward"),
    "recompute is True": lambda: Pipeline(TWO, recompute=True),
    "cannot be moved": lambda: Pipeline(TWO).to("meta"),
    "tensors of 2 and 3 rows": lambda: Pipeline(TWO).train_step(
        torch.ones(2), torch.ones(3), F.mse_loss
    ),
    "tensors of 0 rows": lambda: Pipeline(TWO)(torch.ones(0, 3)),
    "one tuple of 2": lambda: Pipeline(TWO, inputs=("x", "y"))(torch.ones(2)),
    "reduction is 'none'": lambda: Pipeline(TWO).train_step(
        *batch(2), nn.MSELoss(reduction="none")
    ),
    "tensor of one number": lambda: Pipeline(TWO).train_step(*batch(2), torch.sub),
    "returned 1 value": lambda: Pipeline([Block(nn.Tanh(), writes=("a", "b"))])(torch.ones(2)),
    "changes 'x' in place": lambda: Pipeline(
        [Block(nn.ReLU(inplace=True), writes="y"), Block(Apply(torch.add), reads=("x", "y"))]
    )(torch.ones(2)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_mistake_is_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()


class Faulty(nn.Module):
    error = phase = None

    def forward(self, x):
        if self.phase == "forward":
            self.fail()
        x = x.clone()
        if self.phase == "backward":
            x.register_hook(self.fail)
        return x

    def fail(self, *_):
        raise self.error


@pytest.mark.parametrize("error", [KeyError, torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_lanes_error_surfaces_and_the_next_step_is_right(phase, error):
    torch.manual_seed(0)
    model = nn.Sequential(linear(), nn.BatchNorm1d(WIDTH).double(), Faulty(), linear())
    unsplit, pipeline = copy.deepcopy(model), Pipeline(model, [2, 1, 1], devices=lanes(0, 1, 2))
    model[2].phase, model[2].error = phase, error("broken")
    with pytest.raises(error, match="broken") as caught:
        pipeline.train_step(*batch(24), F.mse_loss)
    if error is not KeyboardInterrupt:
        assert "stage 1 (2) on cpu:1" in caught.value.__notes__[0]
        assert f"the {phase} pass" in caught.value.__notes__[0]
    assert_close(pipeline.state_dict(), unsplit.state_dict(), rtol=0, atol=0)
    model[2].phase = None
    pipeline.zero_grad()
    assert_same_step(pipeline.eval(), unsplit.eval(), *batch(5))


def test_importing_the_package_imports_no_torch():
    code = "import sys, pipetrain; print(hasattr(pipetrain, 'Lane') or 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
