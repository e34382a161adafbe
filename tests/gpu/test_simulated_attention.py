"""CUDA's attention operators against plain torch. A real GPU so tests the simulator's rules."""

from itertools import accumulate, pairwise

import pytest
import torch
from torch.nn import functional as F

pytestmark = pytest.mark.gpu

aten = torch.ops.aten
QUERIES, KEYS = [3, 1, 6], [5, 2, 6]
CLOSE = {"atol": 0.02, "rtol": 0.02}


@pytest.fixture
def ampere():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("FlashAttention needs compute capability 8.0")


def random(*shape, dtype=torch.float16):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


def starts(lengths, dtype=torch.int32):
    return torch.tensor([0, *accumulate(lengths)], dtype=dtype, device="cuda")


def flash(query, key, value, p=0.0, causal=False, dtype=torch.int32):
    lengths = starts(QUERIES, dtype), starts(KEYS, dtype), max(QUERIES), max(KEYS)
    return aten._flash_attention_forward(query, key, value, *lengths, p, causal, False)[0]


def efficient(query, key, value, p=0.0, causal=False, bias=None):
    lengths = starts(QUERIES), starts(KEYS), max(QUERIES), max(KEYS)
    inputs = query[None], key[None], value[None], bias
    return aten._efficient_attention_forward(*inputs, *lengths, p, 2 * causal, True)[0][0]


def one_by_one(query, key, value, causal):
    outputs = []
    for rows, columns in zip(
        *(pairwise([0, *accumulate(n)]) for n in (QUERIES, KEYS)), strict=True
    ):
        q = query[slice(*rows)].transpose(0, 1)
        k, v = (t[slice(*columns)].transpose(0, 1) for t in (key, value))
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool)
        mask = mask.tril(k.shape[1] - q.shape[1]) if causal else mask
        outputs.append(F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1)


def assert_same_with_gradients(function, reference, *inputs):
    on_cpu = [tensor.detach().cpu().float().requires_grad_() for tensor in inputs]
    actual, expected = function(*inputs), reference(*on_cpu)
    grad = torch.randn_like(expected)
    actual = [actual, *torch.autograd.grad(actual, inputs, grad.to(actual))]
    expected = [expected, *torch.autograd.grad(expected, on_cpu, grad)]
    torch.testing.assert_close([tensor.cpu().float() for tensor in actual], expected, **CLOSE)


@pytest.mark.usefixtures("ampere")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("kernel", "key_heads"), [(flash, 4), (flash, 2), (efficient, 4)])
def test_packed_sentences_attend_as_they_do_alone(kernel, key_heads, causal):
    assert_same_with_gradients(
        lambda query, pairs: kernel(query, *pairs.unbind(1), causal=causal),
        lambda query, pairs: one_by_one(query, *pairs.unbind(1), causal),
        random(sum(QUERIES), 4, 8),
        random(sum(KEYS), 2, key_heads, 8),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_front_end_takes_a_bias_and_gives_its_gradient(dtype):
    inputs = [random(2, 3, tokens, 8, dtype=dtype) for tokens in (5, 7, 7)]
    bias = random(1, 3, 5, 7, dtype=dtype)
    attend = F.scaled_dot_product_attention
    assert "EfficientAttention" in attend(*inputs, bias).grad_fn.name()
    assert_same_with_gradients(attend, attend, *inputs, bias)


def padded(query, key, value, p, bias=None):
    inputs = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    return F.scaled_dot_product_attention(*inputs, bias, p)[0].transpose(0, 1)


def padded_with_bias(query, key, value, p):
    return padded(query, key, value, p, query.new_zeros(len(query), len(key)))


def masks_of_both_passes(kernel):
    """With one-hot values the output shows the dropped weights, and so does the way back."""
    query, key = random(sum(QUERIES), 2, 16), random(sum(KEYS), 2, 16)
    one_hot = torch.eye(16, dtype=torch.float16, device="cuda")[:, None].repeat(1, 2, 1)
    value = one_hot[: len(key)].requires_grad_()
    output = kernel(query, key, value, 0.5)
    (grad_value,) = torch.autograd.grad(output, value, one_hot[: len(query)])
    return output[..., : len(key)] != 0, grad_value[..., : len(query)].transpose(0, 2) != 0


@pytest.mark.usefixtures("ampere")
@pytest.mark.parametrize("kernel", [flash, padded, padded_with_bias])
def test_dropout_follows_the_devices_seed_and_is_the_same_on_the_way_back(kernel):
    def masks(seed):
        torch.cuda.manual_seed(seed)
        return masks_of_both_passes(kernel)

    forward, backward = masks(1)
    assert torch.equal(forward, backward)
    assert not torch.equal(forward, masks_of_both_passes(kernel)[0])
    assert torch.equal(forward, masks(1)[0]) and not torch.equal(forward, masks(2)[0])


@pytest.mark.simulated
def test_efficient_attention_on_packed_sentences_drops_other_weights_on_the_way_back():
    assert not torch.equal(*masks_of_both_passes(efficient))


@pytest.mark.usefixtures("ampere")
def test_what_the_kernels_refuse():
    query, key = random(sum(QUERIES), 2, 8), random(sum(KEYS), 2, 8)
    with pytest.raises(RuntimeError, match="fp16 and bf16"):
        flash(query.float(), key.float(), key.float())
    with pytest.raises(RuntimeError, match="int32"):
        flash(query, key, key, dtype=torch.int64)
    with pytest.raises(RuntimeError, match="multiple of 8"):
        flash(query[..., :4], key[..., :4], key[..., :4])

    bias = random(1, 2, len(query), len(key))
    with pytest.raises(RuntimeError, match="attn_bias is not correctly aligned"):
        efficient(query, key, key, bias=bias)
    bias = random(2, len(query), 16)[..., : len(key)].expand(2, -1, -1, -1)[:1]
    with pytest.raises(RuntimeError, match=r"cu seqlen \+ bias not supported"):
        efficient(query, key, key, bias=bias).sum().backward()
