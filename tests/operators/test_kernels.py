"""What only the CPU kernels can get wrong: rounding, tiles, threads and odd numbers."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pipetrain.kernels import candidates, compiler, few_rows, matmul
from pipetrain.kernels.arrays import vector_loop
from pipetrain.kernels.compiler import Kernel
from pipetrain.kernels.functions import exp, tanh
from pipetrain.objectives.cross_entropy import SmoothedCrossEntropy
from pipetrain.runtime.cores import set_thread_count


@pytest.fixture(autouse=True)
def _many_tasks(monkeypatch):
    monkeypatch.setattr(compiler, "_GRAIN_SIZE", 50)
    torch.manual_seed(0)


@Kernel
def _apply(task, x, out, size, function):
    for at in vector_loop(size):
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


def test_tanh_is_exact_to_a_few_units_of_the_last_place():
    x = torch.cat([torch.linspace(-12, 12, 100_003), torch.logspace(-30, 30, 999)])
    assert_close(applied(tanh, x).double(), x.double().tanh(), rtol=2**-21, atol=0)
    odd = applied(tanh, torch.tensor([0, math.inf, -math.inf, math.nan]))
    assert_close(odd, torch.tensor([0, 1, -1, math.nan]), rtol=0, atol=0, equal_nan=True)


def test_any_float_is_rounded_to_bfloat16_as_torch_does():
    bits = torch.randint(-(2**31), 2**31, (100_003,)).int()
    x = torch.cat([bits, bits & ~0x7FFF, torch.tensor([-1, 2**31 - 1]).int()]).view(torch.float32)
    assert_close(applied(_same, x, torch.bfloat16), x.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tile", [(6, 1), (12, 2)], ids=["AVX2", "AVX-512"])
@pytest.mark.parametrize("use", ["forward", "backward", "weights"])
def test_products_of_any_size_on_any_number_of_threads(use, tile, monkeypatch):
    monkeypatch.setattr(matmul, "tile_shape", lambda: tile)
    rng, sizes = np.random.default_rng(0), [1, 5, 16, 47, 49, 256, 257, 530]

    def multiply(threads, left, right, start):
        set_thread_count(threads)
        room = torch.full((start.numel() + 99,), math.nan)
        out = room[: start.numel()].view_as(start)
        if use == "forward":
            matmul.matmul(out, left, right.T.contiguous(), start[0], transpose_right=True)
        elif use == "backward":
            matmul.matmul(out, left, right)
        else:
            matmul.matmul(
                out.copy_(start), left.T.contiguous(), right, transpose_left=True, accumulate=True
            )
        assert room[start.numel() :].isnan().all()
        return out

    threads = torch.get_num_threads()
    with ThreadPoolExecutor(1) as thread:
        for rows, depth, columns in rng.choice(sizes, (25, 3)).tolist():
            left, right, start = (
                torch.randn(s) for s in [(rows, depth), (depth, columns), (rows, columns)]
            )
            one, three = (thread.submit(multiply, n, left, right, start).result() for n in (1, 3))
            added = {"forward": start[0], "backward": 0, "weights": start}[use]
            assert_close(one.double(), left.double() @ right.double() + added, rtol=1e-5, atol=1e-4)
            assert one.equal(three)
    set_thread_count(threads)


@pytest.mark.parametrize("tile", [(6, 1), (12, 2)], ids=["AVX2", "AVX-512"])
def test_products_of_few_rows_on_any_number_of_threads(tile, monkeypatch):
    monkeypatch.setattr(few_rows, "tile_shape", lambda: tile)
    rng, threads = np.random.default_rng(0), torch.get_num_threads()

    def multiply(threads, *arguments):
        set_thread_count(threads)
        return few_rows.linear(*arguments)

    with ThreadPoolExecutor(1) as thread:
        for rows in (1, 3, 4, 5, 8, 9, 16, 17, 32, 33, 50, 64):
            for depth, outputs in rng.choice([1, 5, 24, 47, 256, 257, 530], (3, 2)).tolist():
                x, weight, bias = map(torch.randn, [(rows, depth), (outputs, depth), outputs])
                one, three = (thread.submit(multiply, n, x, weight, bias).result() for n in (1, 3))
                expected = x.double() @ weight.double().T + bias
                assert_close(one.double(), expected, rtol=1e-5, atol=1e-4)
                assert one.equal(three)
    set_thread_count(threads)


@pytest.mark.parametrize("odd", [math.nan, math.inf])
def test_a_logit_that_is_not_finite_shows_in_the_loss(odd):
    logits = torch.randn(1, 3, 40)
    logits[0, 1, 37] = odd
    sums = SmoothedCrossEntropy(0).sums_and_grad(logits, torch.zeros(1, 3).long(), 1.0)
    assert not sums.isfinite().any()


@pytest.mark.parametrize("seed", range(12))
def test_log_probabilities_and_their_best_sums(seed):
    torch.manual_seed(seed)
    width, vocab = seed % 3 + 1, [5, 16, 83, 1000][seed % 4]
    logits, scores = 9 * torch.randn(4, width, vocab), torch.randn(4, width)
    logits[1, :, 2:], logits[2, -1, 3] = -torch.inf, torch.nan
    log_probs, count = candidates.log_softmax(logits.clone()), min(10, width * vocab)
    torch.testing.assert_close(log_probs, logits.log_softmax(2), equal_nan=True)
    best, places = candidates.top_candidates(log_probs, scores, count)
    expected = (log_probs + scores[..., None]).flatten(1).topk(count)
    torch.testing.assert_close(best, expected.values, rtol=0, atol=0, equal_nan=True)
    assert places[best.isfinite()].equal(expected.indices[best.isfinite()])


@pytest.mark.parametrize("seed", range(12))
def test_one_pass_from_logits_to_the_best_sums_gives_the_bits_of_two(seed):
    torch.manual_seed(seed)
    width, vocab = seed % 3 + 1, [5, 128, 183, 1000][seed % 4]
    logits, scores = (3 * torch.randn(5, width, vocab)).round(), torch.randn(5, width)  # Many tie.
    logits[1, :, 2:], logits[2, -1, 3], scores[3, -1] = -torch.inf, torch.nan, -torch.inf
    banned, count = logits[0, 0].topk(seed // 4).indices, min(10, width * vocab)
    log_probs = candidates.log_softmax(logits.clone()).index_fill_(2, banned, -torch.inf)
    expected, expected_places = candidates.top_candidates(log_probs, scores, count)
    best, places = candidates.top_continuations(logits, scores, banned, count)
    others = [0, 1, 3, 4]
    assert best[others].equal(expected[others]) and places[others].equal(expected_places[others])
    assert best[2, 0].isnan()
