"""Small random arguments for each operator, on which its forms are compared with its reference."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipetrain.operators import decoding, products
from pipetrain.operators.activations import activation, gated_activation
from pipetrain.operators.adapters import AdaptedPart, Adapters, adapted_linear
from pipetrain.operators.attentions import AttentionOptions, attention
from pipetrain.operators.dispatch import Operator
from pipetrain.operators.dropouts import DropoutMask, dropout
from pipetrain.operators.embeddings import embedding
from pipetrain.operators.linears import linear
from pipetrain.operators.losses import NO_LABEL, cross_entropy, cross_entropy_terms
from pipetrain.operators.packing import Packed, as_packed, pack
from pipetrain.operators.prefixes import SharedPrefix, repeat_prefix
from pipetrain.operators.projection import Projection, TokenLoss, label_log_probs, projected_loss
from pipetrain.operators.quantized import dequantize
from pipetrain.operators.rotations import rotary
from pipetrain.runtime.context import Context
from pipetrain.runtime.quantized import QuantizedMatrix


class Inputs:
    """Makes the same random tensors for any precision: values that 16 bits hold exactly."""

    def __init__(self, dtype: torch.dtype, device: str) -> None:
        self.dtype, self.device = dtype, device
        self.full = torch.promote_types(dtype, torch.float32)
        self.context = Context(dtype=dtype if dtype.itemsize == 2 else None)
        self.generator = torch.Generator().manual_seed(0)
        self.leaves: list[Tensor] = []
        """The tensors that collect gradients."""

    def values(self, *shape: int, dtype: torch.dtype | None = None, scale: float = 1.0) -> Tensor:
        values = (torch.randn(shape, generator=self.generator) * scale * 64).round() / 64
        return values.bfloat16().to(dtype or self.dtype).to(self.device)

    def activations(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        self.leaves.append(self.values(*shape, dtype=dtype).requires_grad_())
        return self.leaves[-1].clone()

    def weight(self, *shape: int, trained: bool = True) -> nn.Parameter:
        weight = nn.Parameter(self.values(*shape, dtype=self.full), trained)
        if trained:  # A form must add to a gradient that is already there.
            weight.grad = self.values(*shape, dtype=self.full)
            self.leaves.append(weight)
        return weight

    def integers(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self.generator).to(self.device)

    def labels(self, vocab: int, *shape: int) -> Tensor:
        return self.integers(vocab, *shape).masked_fill_(self.integers(5, *shape) == 0, NO_LABEL)

    def sentences(self, lengths: Sequence[int], masked: bool = False) -> Packed:
        """Return sentences of these lengths. With `masked`, each one's fourth token is hidden."""
        arrays = pack([np.arange(length) for length in lengths])
        fields = [torch.from_numpy(array).to(self.device) for array in arrays]
        return as_packed(fields, max(lengths), fields[1] == 3 if masked else None)


Sample = Callable[[Inputs], tuple[Any, ...]]
"""Makes the arguments of one call."""


def attention_sample(
    make: Inputs,
    lengths: Sequence[int],
    key_lengths: Sequence[int] = (),
    head_dim: int = 64,
    heads: tuple[int, int] = (2, 2),
    causal: bool = False,
    rate: float = 0.0,
    biased: bool = False,
    masked: bool = False,
    window: int = 0,
    soft_cap: float = 0.0,
) -> tuple[Any, ...]:
    """Make self-attention's arguments or, given `key_lengths`, cross-attention's."""
    queries = make.sentences(lengths, masked)
    keys = make.sentences(key_lengths) if key_lengths else queries
    query = make.activations(len(queries.tokens), heads[0] * head_dim)
    key_value = make.activations(len(keys.tokens), 2 * heads[1] * head_dim)
    if key_lengths:
        qkv = [query, key_value] if rate else [query, *key_value.chunk(2, 1)]
    else:
        qkv = [torch.cat([query, key_value], 1)]
    diagonals = queries.max_length + keys.max_length - 1
    bias = make.weight(heads[0], diagonals) * 1 if biased else None
    mask = DropoutMask(7 << 40, DropoutMask.threshold_for(rate)) if rate else None
    scale = head_dim**-0.5
    options = AttentionOptions(queries, keys, *heads, head_dim, scale, causal, mask)
    return qkv, bias, options._replace(window=window, soft_cap=soft_cap)


def repeat_prefix_sample(make: Inputs, length: int, others: Sequence[int]) -> tuple[Any, ...]:
    """Make some columns of a prefix, and of sentences that have `others` further rows."""
    prefix, *rests = torch.arange(length + sum(others)).split([length, *others])
    index = torch.cat([prefix, *(part for rest in rests for part in (prefix, rest))])
    places, is_copy = torch.arange(len(index)), index < length
    is_copy[:length] = False
    fields = (field.to(make.device) for field in (index, places[~is_copy], places[is_copy]))
    return make.activations(length + sum(others), 40)[:, 16:], SharedPrefix(length, *fields)


def rotary_sample(make: Inputs, rows: int, head_dim: int, heads: int) -> tuple[Any, ...]:
    cos, sin = (make.values(rows, head_dim // 2, dtype=make.full) for _ in range(2))
    return make.activations(rows, (heads + 1) * head_dim), cos, sin, heads


def head_norm_sample(
    make: Inputs, rows: int, head_dim: int, heads: tuple[int, int], trained: bool = True
) -> tuple[Any, ...]:
    qkv = make.activations(rows, (heads[0] + 2 * heads[1]) * head_dim)
    weights = make.weight(head_dim, trained=trained), 1 + make.weight(head_dim, trained=trained)
    return qkv, *weights, *heads, 1e-6


def dropout_sample(
    make: Inputs, shape: Sequence[int], rate: float, has_residual: bool
) -> tuple[Any, ...]:
    mask = DropoutMask(3 << 50, DropoutMask.threshold_for(rate))
    residual = make.activations(*shape, dtype=make.full) if has_residual else None
    return make.activations(*shape), mask, residual


def linear_sample(
    make: Inputs, shape: Sequence[int], has_bias: bool = True, trained: bool = True
) -> tuple[Any, ...]:
    rows, inputs, outputs = shape
    x, bias = make.activations(rows, inputs, dtype=make.full), make.weight(outputs, trained=trained)
    weight = make.weight(outputs, inputs, trained=trained)
    return x, weight, bias if has_bias else None, make.context


def adapted_linear_sample(make: Inputs, width: int, rank: int) -> tuple[Any, ...]:
    """Make a matrix of three parts, of which the first and the last are adapted."""
    x, weight, bias, context = linear_sample(make, (13, width, 4 * width), trained=False)
    parts = (
        AdaptedPart(slice(0, 2 * width), slice(0, rank), slice(0, 2 * width)),
        AdaptedPart(slice(3 * width, None), slice(rank, None), slice(2 * width, None)),
    )
    down, up = make.weight(2 * rank, width), make.weight(3 * width, rank)
    return x, weight, bias, Adapters(down, up, parts, 0.75), context


def cross_entropy_sample(make: Inputs, views: int, vocab: int, needs_grad: bool) -> tuple[Any, ...]:
    logits, labels = make.values(views, 9, vocab, scale=3), make.labels(vocab, views, 9)
    scales = make.values(9, dtype=make.full) if needs_grad else None
    return logits, labels, (0.8, 0.1 / vocab, 1.5), scales


def projection_sample(
    make: Inputs, rows: int, is_tuned: bool, width: int = 8, soft_cap: float = 0.0
) -> Projection:
    """Make a projection to 41 tokens. A tuned one is frozen, and has a bias and two new rows."""
    hidden = make.activations(rows, width, dtype=make.full)
    weight = make.weight(41, width, trained=not is_tuned)
    if not is_tuned:
        return Projection(hidden, weight, soft_cap=soft_cap)
    new_ids, bias = torch.tensor([3, 40]).to(make.device), make.weight(41, trained=False)
    return Projection(hidden, weight, bias, new_ids, make.weight(2, width), soft_cap)


class _PlainLoss:
    """The loss with which `projected_loss` is sampled."""

    def sums(self, logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy_terms(logits, labels).sum(1)

    def sums_and_grad(self, logits: Tensor, labels: Tensor, scale: float | None) -> Tensor:
        scales = (
            None if scale is None else torch.full(labels.shape[1:], scale, device=logits.device)
        )
        return cross_entropy(logits, labels, (1.0, 0.0, 0.0), scales)


def projected_loss_sample(
    make: Inputs, loss: TokenLoss, views: int, rows: int, is_tuned: bool, soft_cap: float = 0.0
) -> tuple[Any, ...]:
    logits = projection_sample(make, views * rows, is_tuned, soft_cap=soft_cap)
    return logits, make.labels(41, views, rows), loss, make.context


def label_log_probs_sample(
    make: Inputs, rows: int, is_tuned: bool, soft_cap: float = 0.0
) -> tuple[Any, ...]:
    logits = projection_sample(make, rows, is_tuned, soft_cap=soft_cap)
    return logits, make.labels(41, rows), make.context


def int8_matrix(make: Inputs, rows: int, columns: int) -> QuantizedMatrix:
    matrix = QuantizedMatrix("int8", rows, columns)
    matrix.write(0, torch.randn(matrix.numel(), generator=make.generator))
    return matrix.to(make.device)


def top_candidates_sample(make: Inputs, vocab: int) -> tuple[Any, ...]:
    distinct = torch.randperm(3 * 2 * vocab, generator=make.generator).view(3, 2, vocab) * 8.0
    return distinct.to(make.device), make.values(3, 2, dtype=torch.float32), 10


def product_sample(
    make: Inputs, operator: Operator, rows: int, inputs: int, outputs: int
) -> tuple[Any, ...]:
    """Make the arguments of one of the four operators in `products`."""
    x, weight = make.values(rows, inputs), make.values(outputs, inputs)
    bias, grad_output = make.values(outputs), make.values(rows, outputs)
    return {
        products.linear_forward: (x, weight, bias),
        products.linear_grad_input: (grad_output, weight, make.full),
        products.add_grad_weight: (weight.to(make.full), grad_output, x),
        products.add_grad_bias: (bias.to(make.full), grad_output, make.context.backward),
    }[operator]


def _int8_product_sample(make: Inputs, operator: Operator) -> tuple[Any, ...]:
    x, _, last = product_sample(make, operator, rows=37, inputs=64, outputs=48)
    return x, int8_matrix(make, 48, 64), last


def _product_samples(operator: Operator) -> list[Sample]:
    sample = partial(product_sample, operator=operator, rows=37, inputs=64)
    samples: list[Sample] = [partial(sample, outputs=48), partial(sample, outputs=43)]
    if operator in (products.linear_forward, products.linear_grad_input):
        samples.append(partial(_int8_product_sample, operator=operator))
    return samples


_attention = partial(attention_sample, lengths=(70, 3, 21))

SAMPLES: dict[Operator, list[Sample]] = {
    # An operator comes after those that it calls.
    dequantize: [lambda make: (int8_matrix(make, 9, 24).rows(), make.dtype)],
    products.linear_forward: _product_samples(products.linear_forward),
    products.linear_grad_input: _product_samples(products.linear_grad_input),
    products.add_grad_weight: _product_samples(products.add_grad_weight),
    products.add_grad_bias: _product_samples(products.add_grad_bias),
    linear: [partial(linear_sample, shape=(37, 64, 48))],
    adapted_linear: [partial(adapted_linear_sample, width=16, rank=8)],
    activation: [lambda make: (make.activations(9, 32), "relu", True)],
    attention: [
        partial(_attention, causal=True),
        partial(_attention, causal=True, rate=0.3, heads=(2, 1)),
        partial(_attention, key_lengths=(5, 40, 9), rate=0.3),
        partial(_attention, causal=True, rate=0.3, biased=True),
        partial(_attention, causal=True, key_lengths=(70, 73, 91), heads=(4, 2)),
        partial(_attention, causal=True, key_lengths=(70, 73, 91), window=9, head_dim=256),
    ],
    gated_activation: [lambda make: (make.activations(9, 32), "swish")],
    rotary: [partial(rotary_sample, rows=9, head_dim=16, heads=3)],
    repeat_prefix: [partial(repeat_prefix_sample, length=5, others=(4, 9))],
    dropout: [
        partial(dropout_sample, shape=(37, 24), rate=0.3, has_residual=has_residual)
        for has_residual in (False, True)
    ],
    embedding: [lambda make: (make.integers(5, 40), make.weight(7, 8), 2)],
    cross_entropy: [
        partial(cross_entropy_sample, views=n, vocab=203, needs_grad=True) for n in (1, 2)
    ],
    projected_loss: [lambda make: projected_loss_sample(make, _PlainLoss(), 1, 9, False)],
    label_log_probs: [partial(label_log_probs_sample, rows=9, is_tuned=True)],
    decoding.top_candidates: [partial(top_candidates_sample, vocab=4096)],
}
"""What the start of a run compares on a GPU. The tests have many more cases."""
