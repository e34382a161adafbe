"""The layers' gradients, and plain torch code within a layer."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pipetrain import operators as ops
from pipetrain.kernels import compiler
from pipetrain.models.layers.lora import LoRA
from pipetrain.models.layers.output import Output
from pipetrain.models.layers.transformer_layer import DecoderLayer
from pipetrain.models.pairs import Pairs
from pipetrain.models.transformer import TransformerFamily
from pipetrain.objectives.cross_entropy import SmoothedCrossEntropy
from pipetrain.operators.activations import ACTIVATIONS
from pipetrain.runtime.context import Backward, Context
from tests.tiny import VOCABULARY, model_config, random_pairs, use_references, without_kernels

STACK = TransformerFamily(model_config(dropout=0.2), VOCABULARY).stack("decoder")


def random_layer(seed, longest=9):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    switches = ("gated", "bias", "pre_norm", "rms_norm")
    rates = ("dropout", "attention_dropout", "activation_dropout")
    stack = replace(
        STACK,
        activation=list(ACTIVATIONS)[seed // 3],
        positions=rng.choice(["relative", "learned"]),
        relative_buckets=8,
        relative_max_distance=6,
        embed_dim=19,
        encoder_dim=34,
        head_dim=[8, 21][seed % 2],
        key_value_heads=1 + seed // 2 % 2,
        score_scale=1.0 if rng.random() < 0.5 else None,
        **{name: bool(rng.random() < 0.5) for name in switches},
        **{name: rng.choice([0, 0.3]) for name in rates},
    )
    layer = DecoderLayer(stack)
    if seed % 3 == 0:
        qkv = layer.attention.qkv
        qkv.lora = LoRA(qkv.weight.shape, [True, False, True], 2, 3, qkv.part_sizes["weight"])
    for weight in layer.double().parameters():
        weight.detach().normal_(std=0.3)
    data = Pairs(*random_pairs(rng, rng.integers(1, 5), longest), start=2).to("cpu")
    inputs = [
        torch.randn(len(side.tokens), width, dtype=torch.float64, requires_grad=True)
        for side, width in [(data.target, stack.embed_dim), (data.source, stack.encoder_dim)]
    ]
    return layer, data, inputs, torch.randn_like(inputs[0])


def assert_gradients_are_finite_differences(layer, data, inputs, direction):
    def loss():
        return (layer(Context(data, 5), *inputs) * direction).sum()

    loss().backward()
    with torch.no_grad():
        for tensor in [*inputs, *layer.parameters()]:
            step = 1e-7 * torch.randn_like(tensor)
            above = (tensor.add_(step), loss())[1]
            below = (tensor.sub_(2 * step), loss())[1]
            expected = pytest.approx((above - below).item() / 2, rel=1e-5, abs=1e-12)
            assert (tensor.grad * step).sum().item() == expected
            tensor.add_(step)


def output_and_gradients(layer, data, inputs, direction, dtype, lower=None):
    layer, backward = deepcopy(layer).to(dtype), Backward(deferred=[])
    inputs = [x.detach().to(dtype).requires_grad_() for x in inputs]
    output = layer(Context(data, 5, dtype=lower, backward=backward), *inputs)
    output.backward(direction.to(dtype))
    backward.run_deferred()
    return [output.detach(), *(tensor.grad for tensor in [*inputs, *layer.parameters()])]


def largest_error(results, exact):
    return max((r - e).norm() / e.norm() for r, e in zip(results, exact, strict=True))


@pytest.mark.parametrize("seed", range(24))
def test_any_layers_gradients_are_finite_differences(seed):
    assert_gradients_are_finite_differences(*random_layer(seed))


@pytest.mark.parametrize("seed", range(24))
def test_any_layer_on_the_kernels_gives_what_the_references_do_in_float64(seed, monkeypatch):
    monkeypatch.setattr(compiler, "_GRAIN_SIZE", 200)
    case = random_layer(seed, longest=[9, 40, 150][seed % 3])
    in_fp32 = output_and_gradients(*case, torch.float32)
    in_bf16 = output_and_gradients(*case, torch.float32, torch.bfloat16)
    without_kernels(monkeypatch)
    by_torch = output_and_gradients(*case, torch.float32, torch.bfloat16)
    use_references(monkeypatch)
    exact = output_and_gradients(*case, torch.float64)
    assert largest_error(in_fp32, exact) < 1e-5
    # In 16 bits, rounding takes units across ReLU's corner, so torch's own error is the measure.
    assert largest_error(in_bf16, exact) < 1.5 * largest_error(by_torch, exact)


class LayerWithGain(DecoderLayer):
    """A layer to which `change` adds plain torch code around a learned gain."""

    def __init__(self, change):
        super().__init__(STACK)
        self.change, self.gain = change, nn.Parameter(torch.rand(STACK.embed_dim) + 0.5)

    def forward(self, context, x, encoded):
        x = self.residual(context, x, self.attention, self.attention_norm)
        return super().forward(context, self.change(self, context, x), encoded)


def gain_case(change):
    torch.manual_seed(0)
    data = Pairs(*random_pairs(np.random.default_rng(0), 3), start=2).to("cpu")
    inputs = [
        torch.randn(len(side.tokens), STACK.embed_dim, dtype=torch.float64, requires_grad=True)
        for side in (data.target, data.source)
    ]
    return LayerWithGain(change).double(), data, inputs, torch.randn_like(inputs[0])


def scale_a_weight(layer, context, x):
    out = layer.attention.out
    return ops.linear(x, out.weight * layer.gain, out.bias, context)


CHANGES = {
    "on the activations": lambda layer, context, x: x * layer.gain,
    "in place": lambda layer, context, x: x.mul_(layer.gain),
    "on a second branch": lambda layer, context, x: x + layer.feed_forward(context, x) * layer.gain,
    "on an operator's weight": scale_a_weight,
    "on a norm's weight": lambda layer, context, x: ops.layer_norm(x, layer.gain**2, None, 1e-5),
    "with a shared weight": lambda layer, _, x: x @ layer.attention.out.weight * layer.gain,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_gain_in_plain_torch_gets_autograds_gradients(change, monkeypatch):
    case = gain_case(CHANGES[change])
    on_kernels = output_and_gradients(*case, torch.float32)
    use_references(monkeypatch)
    assert largest_error(on_kernels, output_and_gradients(*case, torch.float64)) < 1e-5
    assert_gradients_are_finite_differences(*case)


def overwrite_a_saved_input(layer, context, x):
    return layer.feed_forward(context, x) + x.mul_(layer.gain)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer, context, x: x, "trains gain, but"),
        (lambda layer, context, x: x * layer.gain.detach(), "trains gain, but"),
        (lambda layer, context, x: F.dropout(x * layer.gain), "global generator"),
        (overwrite_a_saved_input, "modified by an inplace operation"),
    ],
)
def test_plain_torch_that_would_train_wrongly_is_refused_at_once(change, message):
    with pytest.raises(RuntimeError, match=message):
        output_and_gradients(*gain_case(change), torch.float32)


def test_a_gain_on_the_finished_loss_is_refused():
    _, data, (x, _), _ = gain_case(None)
    loss, _ = Output(STACK, 40, SmoothedCrossEntropy(0))(Context(data), x.float())
    with pytest.raises(RuntimeError, match="the loss was changed"):
        (2 * loss).backward()


def test_hooks_fire_on_every_sublayer():
    layer, data, inputs, direction = gain_case(CHANGES["on the activations"])
    called, grads = set(), []
    for name, module in layer.float().named_modules():
        module.register_forward_hook(lambda *_, name=name: called.add(name))
    layer.feed_forward.contract.register_full_backward_hook(lambda _, __, g: grads.append(g))
    layer(Context(data), *(x.float() for x in inputs)).backward(direction.float())
    only_give_masks = {"attention.dropout", "cross_attention.dropout"}
    assert called == dict(layer.named_modules()).keys() - only_give_masks and len(grads) == 1


@pytest.mark.parametrize("threshold", [0, 1 << 15])
def test_half_precision_holds_a_score_that_fits_only_once_it_is_scaled(threshold, monkeypatch):
    without_kernels(monkeypatch)
    query = torch.full((3, 64), 33.5)  # 64 * 33.5**2 / 8 is 8,978.
    key = query * torch.tensor([1.0, 0.5, -1.0])[:, None]
    value = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    sentence = Pairs([np.arange(3)], [np.arange(3)], 0).to("cpu").source
    mask = ops.DropoutMask(1, threshold) if threshold else None
    options, outputs = ops.AttentionOptions(sentence, sentence, 1, 1, 64, 1 / 8, dropout=mask), []
    for dtype in (torch.float16, torch.float32):
        parts = torch.stack([query, key, value]).to(dtype).requires_grad_()
        output = ops.attention(parts.unbind(), None, options)
        output.backward(output.detach() / 99)
        assert output.any() and parts.grad.isfinite().all()
        outputs.append(output.float())
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)
