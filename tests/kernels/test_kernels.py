"""Each kernel beside torch's operators in float64, at sizes that leave every kind of remainder."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pipetrain.kernels import compiler, products, stepping
from pipetrain.kernels.arrays import across
from pipetrain.kernels.compiler import Kernel
from pipetrain.kernels.maths import exp
from pipetrain.kernels.sums import add_rows_to, add_to
from pipetrain.objectives.objective import NO_LABEL, Objective
from pipetrain.objectives.rdrop import RDrop
from pipetrain.objectives.smoothed import SmoothedCrossEntropy
from pipetrain.runtime.cores import use_threads

PRECISIONS = [torch.float32, torch.bfloat16]


@pytest.fixture(autouse=True)
def _many_parts(monkeypatch):
    monkeypatch.setattr(compiler, "_PART", 50)
    torch.manual_seed(0)


@Kernel
def _apply(part, x, out, size, function):
    for at in across(size):
        out[at] = function(x[at])


def _same(x):
    return x


def applied(function, x, dtype=torch.float32):
    out = torch.full((len(x) + 16,), 7, dtype=dtype)
    _apply(1, x, out, len(x), function=function)
    assert (out[len(x) :] == 7).all()
    return out[: len(x)]


def test_exp_is_within_a_unit_of_the_last_place():
    x = torch.linspace(-69, 0, 100_003)
    assert_close(applied(exp, x).double(), x.double().exp(), rtol=2**-23, atol=0)
    odd = applied(exp, torch.tensor([0, -70, -1e30, -math.inf, math.nan]))
    assert_close(odd, torch.tensor([1, 0, 0, 0, math.nan]), rtol=0, atol=0, equal_nan=True)


def test_any_float_is_rounded_to_bfloat16_as_torch_does():
    bits = torch.randint(-(2**31), 2**31, (100_003,)).int()
    x = torch.cat([bits, bits & ~0x7FFF, torch.tensor([-1, 2**31 - 1]).int()]).view(torch.float32)
    assert_close(applied(_same, x, torch.bfloat16), x.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (130, 64), (67, 201)])
def test_sums(shape, dtype):
    x, whole, row = torch.randn(shape).to(dtype), torch.randn(shape), torch.randn(shape[1])
    expected = whole + x.float(), (row + x.double().sum(0)).float()
    add_to(whole, x)
    add_rows_to(row, x)
    assert_close((whole, row), expected)


@pytest.mark.parametrize("tile", [(6, 1), (12, 2)], ids=["AVX2", "AVX-512"])
@pytest.mark.parametrize("use", ["forward", "backward", "weights"])
def test_products_of_any_size_on_any_number_of_threads(use, tile, monkeypatch):
    monkeypatch.setattr(products, "_tile", lambda: tile)
    rng, sizes = np.random.default_rng(0), [1, 5, 16, 47, 49, 256, 257, 530]

    def multiply(threads, left, right, start):
        use_threads(threads)
        room = torch.full((start.numel() + 99,), math.nan)
        out = room[: start.numel()].view_as(start)
        if use == "forward":
            products.multiply(out, left, right.T.contiguous(), start[0], flip_right=True)
        elif use == "backward":
            products.multiply(out, left, right)
        else:
            products.multiply(
                out.copy_(start), left.T.contiguous(), right, flip_left=True, adding=True
            )
        assert room[start.numel() :].isnan().all()
        return out

    own = torch.get_num_threads()
    with ThreadPoolExecutor(1) as thread:
        for rows, depth, columns in rng.choice(sizes, (25, 3)).tolist():
            left, right, start = (
                torch.randn(s) for s in [(rows, depth), (depth, columns), (rows, columns)]
            )
            one, three = (thread.submit(multiply, n, left, right, start).result() for n in (1, 3))
            added = {"forward": start[0], "backward": 0, "weights": start}[use]
            assert_close(one.double(), left.double() @ right.double() + added, rtol=1e-5, atol=1e-4)
            assert one.equal(three)
    use_threads(own)


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("vocab", [5, 32, 1003])
@pytest.mark.parametrize(
    "objective",
    [SmoothedCrossEntropy(0), SmoothedCrossEntropy(0.2, True), RDrop(SmoothedCrossEntropy(0.1), 5)],
    ids=["plain", "smoothed", "R-Drop"],
)
def test_losses_and_their_slopes(objective, vocab, dtype):
    logits = (3 * torch.randn(objective.views, 9, vocab) + 50).to(dtype)
    labels = torch.randint(vocab, (9,)).index_fill_(0, torch.tensor(4), NO_LABEL)
    labels = labels.expand(objective.views, -1)
    sums, slopes = Objective.sums_and_slopes(objective, logits.double(), labels, 0.5)

    assert objective.has_kernel(logits)
    before = logits.clone()
    found, nothing = objective.sums_and_slopes(logits, labels, None)
    assert nothing is None and logits.equal(before)
    assert_close(found, sums, rtol=1e-6, atol=0)
    assert_close(objective.sums_and_slopes(logits, labels, 0.5), (found, slopes.to(dtype)))


@pytest.mark.parametrize("odd", [math.nan, math.inf])
def test_a_logit_that_is_not_finite_shows_in_the_loss(odd):
    logits = torch.randn(1, 3, 40)
    logits[0, 1, 37] = odd
    sums, _ = SmoothedCrossEntropy(0).sums_and_slopes(logits, torch.zeros(1, 3).long(), 1.0)
    assert not sums.isfinite().any()


@pytest.mark.parametrize("seed", range(12))
def test_log_probabilities_and_their_best_sums(seed):
    torch.manual_seed(seed)
    width, vocab = seed % 3 + 1, [5, 16, 83, 1000][seed % 4]
    logits, scores = 9 * torch.randn(4, width, vocab), torch.randn(4, width)
    logits[1, :, 2:], logits[2, -1, 3] = -torch.inf, torch.nan
    log_probs, count = stepping.log_softmax(logits.clone()), min(10, width * vocab)
    torch.testing.assert_close(log_probs, logits.log_softmax(2), equal_nan=True)
    best, places = stepping.best_sums(log_probs, scores, count)
    expected = (log_probs + scores[..., None]).flatten(1).topk(count)
    torch.testing.assert_close(best, expected.values, rtol=0, atol=0, equal_nan=True)
    assert places[best.isfinite()].equal(expected.indices[best.isfinite()])
