"""The written-out backward passes beside finite differences."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from pipetrain import kernels
from pipetrain.kernels import compiler
from pipetrain.models.layers import mixing
from pipetrain.models.layers.activations import ACTIVATIONS
from pipetrain.models.layers.dropout import Dropout
from pipetrain.models.layers.layer import DecoderLayer
from pipetrain.models.layers.lora import LoRA
from pipetrain.models.layers.tape import Tape
from pipetrain.models.pairs import Pairs
from pipetrain.models.transformer import TransformerFamily
from pipetrain.runtime.context import Context
from tests.tiny import VOCABULARY, model_config, random_pairs

STACK = TransformerFamily(model_config(), VOCABULARY).stack("decoder")


def random_layer(seed, longest=9):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    switches = ("gated", "bias", "pre_norm", "rms_norm", "scaled_scores")
    rates = ("dropout", "attention_dropout", "activation_dropout")
    stack = replace(
        STACK,
        activation=list(ACTIVATIONS)[seed // 3],
        positions=rng.choice(["relative", "learned"]),
        buckets=8,
        width=19,
        source_width=34,
        head_width=[8, 21][seed % 2],
        max_distance=6,
        **{name: bool(rng.random() < 0.5) for name in switches},
        **{name: rng.choice([0, 0.3]) for name in rates},
    )
    layer = DecoderLayer(stack)
    if seed % 3 == 0:
        qkv = layer.attention.qkv
        qkv.lora = LoRA(qkv.weight.shape, [True, False, True], rank=2, alpha=3)
    for weight in layer.double().parameters():
        weight.detach().normal_(std=0.3)
    data = Pairs(*random_pairs(rng, rng.integers(1, 5), longest), start=2).to("cpu")
    inputs = [
        torch.randn(len(side.tokens), width, dtype=torch.float64, requires_grad=True)
        for side, width in [(data.target, stack.width), (data.source, stack.source_width)]
    ]
    return layer, data, inputs, torch.randn_like(inputs[0])


@pytest.mark.parametrize("seed", range(24))
def test_any_layers_gradients_are_the_slopes_of_its_output(seed):
    layer, data, inputs, direction = random_layer(seed)

    def loss():
        return (layer(Context(data, seed), *inputs) * direction).sum()

    loss().backward()
    with torch.no_grad():
        for tensor in [*inputs, *layer.parameters()]:
            step = 1e-7 * torch.randn_like(tensor)
            above = (tensor.add_(step), loss())[1]
            below = (tensor.sub_(2 * step), loss())[1]
            expected = pytest.approx((above - below).item() / 2, rel=1e-5, abs=1e-12)
            assert (tensor.grad * step).sum().item() == expected
            tensor.add_(step)


@pytest.mark.parametrize("seed", range(24))
def test_the_kernels_give_what_torchs_operators_do_in_float64(seed, monkeypatch):
    monkeypatch.setattr(compiler, "_PART", 200)
    layer, data, inputs, direction = random_layer(seed, longest=[9, 40, 128][seed % 3])

    def results(dtype, lower=None):
        own = deepcopy(layer).to(dtype)
        given = [x.detach().to(dtype).requires_grad_() for x in inputs]
        (output := own(Context(data, seed, dtype=lower), *given)).backward(direction.to(dtype))
        return [output.detach(), *(t.grad for t in [*given, *own.parameters()])]

    def error(lower=None):
        pairs = zip(results(torch.float32, lower), results(torch.float64), strict=True)
        return max((found - exact).norm() / exact.norm() for found, exact in pairs)

    assert error() < 1e-5
    # In 16 bits, rounding takes units across ReLU's corner, so torch's own error is the measure.
    with_kernels = error(torch.bfloat16)
    monkeypatch.setattr(kernels, "PRECISIONS", set())
    assert with_kernels < 1.5 * error(torch.bfloat16)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_half_precision_holds_a_logit_that_fits_only_once_it_is_scaled(dropout):
    query = torch.full((2, 3, 64), 33.5)  # 64 * 33.5**2 / 8 is 8,978.
    key = query * torch.tensor([1.0, 0.5, -1.0])[:, None]
    value = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(0))
    found = []
    for kind in (torch.float16, torch.float32):
        parts, scoring = torch.stack([query, key, value]).to(kind), mixing.Scoring(2, 1 / 8, None)
        mixed, pull = mixing.mix(Context(tape=Tape()), *parts, scoring, Dropout(dropout))
        gradients = torch.full_like(parts, torch.nan)
        pull(mixed / 99, *gradients)
        assert mixed.any() and gradients.isfinite().all()
        found.append(mixed.float())
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
