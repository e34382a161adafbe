"""The simulator itself: what it refuses, and what it counts in programs whose costs are known."""

import copy
import io
import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

from tests.simulator.counts import counting

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

BF16 = {"dtype": torch.bfloat16, "device": "cuda"}


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(2, 2),
        lambda x: x @ x.to("cuda:1"),
        lambda x: torch.cat([x, x.cpu()]),
        lambda x: x.cpu()[torch.tensor([0], device="cuda")],
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch._foreach_add_([x], [x.to("cuda:1")]),
    ],
)
def test_tensors_on_different_devices_do_not_mix(mistake):
    with pytest.raises(RuntimeError, match="same device"):
        mistake(torch.ones(2, 2, device="cuda"))


def test_a_scalar_on_the_host_mixes_with_any_device():
    result = torch.ones(2, device="cuda:2") * torch.tensor(3.0)
    assert result.device == torch.device("cuda:2") and result.tolist() == [3, 3]


def test_unwritten_memory_is_nan():
    assert torch.empty(5, **BF16).isnan().all()
    assert torch.ones(5, 3, device="cuda").T.new_empty(4).isnan().all()


def test_a_resized_output_keeps_its_values_and_views_share_memory():
    out = torch.empty(0, device="cuda")
    assert torch.arange(6.0, out=out) is out
    out.view(2, 3)[1].zero_()
    assert out.tolist() == [0, 1, 2, 0, 0, 0]


def test_a_tensor_can_be_copied_and_saved():
    x, file = torch.arange(3.0, device="cuda:1"), io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    for other in (copy.deepcopy(x), torch.load(file)):
        assert torch.equal(other, x) and other.data_ptr() != x.data_ptr()


def test_each_device_has_its_own_generator():
    def draw(device, **generator):
        return torch.empty(64, device=device).bernoulli_(0.5, **generator).tolist()

    torch.cuda.manual_seed_all(3)
    state, first = torch.cuda.get_rng_state(0), draw("cuda:0")
    assert draw("cuda:0") != first and draw("cuda:1") == first
    assert draw("cuda:0", generator=torch.Generator("cuda:0").manual_seed(3)) == first
    torch.cuda.set_rng_state(state, 0)
    assert draw("cuda:0") == first
    with pytest.raises(RuntimeError, match="generator"):
        draw("cuda:0", generator=torch.Generator())


def test_launches_and_bytes():
    x, rows = torch.ones(10, 100, device="cuda"), torch.tensor([1, 2], device="cuda")
    with counting() as counts:
        x.T.exp().mul_(x[0, :10])
        x.index_select(0, rows).half()
        torch.zeros_like(x)
    assert counts.launches == {"exp": 1, "mul_": 1, "index_select": 1, "copy_": 1, "zero_": 1}
    moved = {"exp": 8000, "mul_": 8040, "index_select": 1616, "copy_": 1200, "zero_": 4000}
    assert counts.bytes_moved == moved and not counts.host_waits


@pytest.mark.parametrize(
    ("layer", "launches"),
    [
        (lambda x: F.dropout(x, 0.5), ["native_dropout", "native_dropout_backward"]),
        (lambda x: F.rms_norm(x, [8]), ["_fused_rms_norm", "_fused_rms_norm_backward"]),
        (lambda x: x.log_softmax(1, torch.float32), ["_log_softmax", "_log_softmax_backward_data"]),
    ],
)
def test_cudas_fused_kernels_are_one_launch_each(layer, launches):
    x = torch.ones(4, 8, dtype=torch.float16, device="cuda", requires_grad=True)
    grad = torch.ones_like(layer(x))
    with counting() as counts:
        torch.autograd.grad(layer(x), x, grad)
    assert list(counts.launches.elements()) == launches


@pytest.mark.parametrize("norm", [F.rms_norm, F.layer_norm])
def test_norms_are_those_of_the_cpu(norm):
    def results(x, weight):
        output = norm(x.requires_grad_(), [8], weight.requires_grad_())
        return output, *torch.autograd.grad(output.sin().sum(), (x, weight))

    x, weight = torch.randn(3, 5, 8), torch.randn(8)
    actual, expected = results(x.cuda(), weight.cuda()), results(x, weight)
    torch.testing.assert_close(actual, expected, check_device=False)


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM])
def test_recurrent_layers_are_those_of_the_cpu(kind):
    def results(layer, x):
        output = layer(x)[0]
        return output, *torch.autograd.grad(output.sin().sum(), list(layer.parameters()))

    layer, x = kind(4, 6).double(), torch.randn(3, 2, 4).double()
    expected = results(layer, x)
    torch.testing.assert_close(results(layer.cuda(), x.cuda()), expected, check_device=False)


def test_what_only_the_cpu_accepts_is_refused():
    x = torch.ones(2, 8, **BF16)
    with pytest.raises(RuntimeError, match="expected scalar type"):
        F.layer_norm(x, [8], torch.ones(8, device="cuda"))
    with pytest.raises(RuntimeError, match="Half type only"):
        torch._log_softmax(x, 1, True)


def test_lists_share_launches_only_if_their_tensors_are_alike():
    tensors = [torch.ones(2, 3, device="cuda") for _ in range(100)]
    strided = [tensor.T.contiguous().T for tensor in tensors]
    with counting() as counts:
        torch._foreach_mul_(tensors, 2)
        torch._foreach_add_(tensors, tensors)
        torch._foreach_sub_(tensors, strided)
    assert counts.launches == {"_foreach_mul_": 1, "_foreach_add_": 2, "sub_": 100}
    assert torch.stack(tensors).eq(3).all()


@pytest.mark.parametrize(
    ("program", "waits"),
    [
        (lambda x, host: x.sum().item(), 1),
        (lambda x, host: x.tolist(), 1),
        (lambda x, host: x[x > 0], 1),
        (lambda x, host: x[[0, 1]], 1),
        (lambda x, host: x.copy_(host, non_blocking=True), 1),
        (lambda x, host: x.copy_(host.pin_memory()), 1),
        (lambda x, host: x[1:].copy_(host.pin_memory()[1:], non_blocking=True), 0),
        (lambda x, host: x.to("cpu", non_blocking=True), 0),
        (lambda x, host: x.to("cuda:1").masked_fill_(x.to("cuda:1") > 0, 2), 0),
        (lambda x, host: torch.cuda.current_stream().record_event().synchronize(), 1),
    ],
)
def test_host_waits_are_counted_by_their_line(program, waits):
    x = torch.ones(3, device="cuda")
    with counting() as counts:
        program(x, torch.ones(3))
    line = f"gpu/test_simulator.py:{program.__code__.co_firstlineno}"
    assert counts.host_waits == ({line: waits} if waits else {})


@pytest.mark.parametrize(
    ("product", "is_aligned"),
    [
        (lambda x, weight: x @ weight[:16].T, True),
        (lambda x, weight: x.T @ x, True),
        (lambda x, weight: x @ weight.T, False),
        (lambda x, weight: x[:, 1:9] @ weight[:16, :8].T, False),
        (lambda x, weight: x.float() @ weight.float().T, True),
    ],
)
def test_unaligned_products(product, is_aligned):
    with counting() as counts:
        product(torch.ones(5, 16, **BF16), torch.ones(21, 16, **BF16))
    assert counts.unaligned_products.total() == (not is_aligned)


def test_a_product_adds_to_fp32_without_rounding():
    x, total = torch.ones(264, 8, **BF16), torch.full((8, 8), 0.5, device="cuda")
    with counting() as counts:
        torch.addmm(total, x[:257].T, x[:257], out_dtype=torch.float32, out=total)
    assert counts.launches == {"addmm": 1} and total.eq(257.5).all()
    with pytest.raises(RuntimeError, match="same dtype"):
        torch.mm(x, total, out_dtype=torch.float32)


def test_peaks_are_counted_for_each_device_and_shown_by_torch():
    before = torch.cuda.memory_allocated(3)
    with counting() as counts:
        torch.ones(1024, device="cuda:3").exp()
        torch.cuda.reset_peak_memory_stats(3)
        kept = torch.ones(1, device="cuda:3")
    assert counts.peak_bytes["cuda:3"] == before + 8192
    assert torch.cuda.max_memory_allocated(kept.device) == before + 512
    free, total = torch.cuda.mem_get_info(3)
    assert total - free == before + 512


OLD_CARD = """
import pytest, torch
assert torch.cuda.device_count() == 2 and torch.cuda.get_device_capability() == (7, 0)
assert not torch.cuda.is_bf16_supported(including_emulation=False)
x = torch.ones(1, 1, 4, 8, dtype=torch.float16, device="cuda", requires_grad=True)
assert "Efficient" in torch.nn.functional.scaled_dot_product_attention(x, x, x).grad_fn.name()
with pytest.raises(torch.OutOfMemoryError):
    torch.empty(2**20, device="cuda")
"""


def test_the_environment_chooses_the_card_of_a_child_process():
    card = {"SIMULATED_GPU": "V100,gib=0.001", "CUDA_VISIBLE_DEVICES": "1,3"}
    subprocess.run([sys.executable, "-c", OLD_CARD], env=os.environ | card, check=True)
