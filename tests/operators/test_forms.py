"""Every faster form in the table beside its operator's reference, in each precision.

The oracle is the reference in float64. A form may be as far from it as rounding explains, which in
16 bits is measured by the reference's own error in that precision.
"""

from collections import Counter
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from pipetrain import operators as ops
from pipetrain.kernels import compiler
from pipetrain.models.pairs import Pairs, mask_token
from pipetrain.objectives.cross_entropy import SmoothedCrossEntropy
from pipetrain.objectives.rdrop import RDrop
from pipetrain.operators import attentions, losses, products, projection, table
from pipetrain.operators.activations import ACTIVATIONS
from pipetrain.operators.dispatch import Operator
from pipetrain.operators.losses import NO_LABEL
from pipetrain.runtime.context import Context
from tests.tiny import use_references

PRECISIONS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOLERANCE = {torch.float64: 1e-12, torch.float32: 3e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


class Inputs:
    """Makes the same random tensors for any precision: values that 16 bits hold exactly."""

    def __init__(self, dtype, device):
        self.dtype, self.device = dtype, device
        self.full = torch.promote_types(dtype, torch.float32)
        self.context = Context(dtype=dtype if dtype.itemsize == 2 else None)
        self.generator, self.leaves = torch.Generator().manual_seed(0), []

    def values(self, *shape, dtype=None, scale=1.0):
        values = (torch.randn(shape, generator=self.generator) * scale * 64).round() / 64
        return values.bfloat16().to(self.device, dtype or self.dtype)

    def activations(self, *shape, **options):
        self.leaves.append(self.values(*shape, **options).requires_grad_())
        return self.leaves[-1].clone()

    def weight(self, *shape, trained=True, scale=1.0):
        weight = nn.Parameter(self.values(*shape, dtype=self.full, scale=scale), trained)
        if trained:  # A form must add to a gradient that is already there.
            weight.grad = self.values(*shape, dtype=self.full)
            self.leaves.append(weight)
        return weight

    def integers(self, high, *shape):
        return torch.randint(high, shape, generator=self.generator).to(self.device)

    def labels(self, vocab, *shape):
        return self.integers(vocab, *shape).masked_fill_(self.integers(5, *shape) == 0, NO_LABEL)


def activation_cases():
    for name in ACTIVATIONS:
        yield lambda make, name=name: ((make.activations(9, 33), name), {"inplace": True})


def attention_cases():
    def case(make, lengths, key_lengths, dim, heads, causal, rate, biased, masked):
        sources, targets = ([np.arange(n) for n in side] for side in (key_lengths, lengths))
        targets = [mask_token(target, 2 if masked else None) for target in targets]
        data = Pairs(sources or targets, targets, start=0).to(make.device)
        queries, keys = data.target, data.source if key_lengths else data.target
        query = make.activations(len(queries.tokens), heads[0] * dim)
        key_value = make.activations(len(keys.tokens), 2 * heads[1] * dim)
        if key_lengths:
            qkv = [query, key_value] if rate else [query, *key_value.chunk(2, 1)]
        else:
            qkv = [torch.cat([query, key_value], 1)]
        width = queries.max_length + keys.max_length - 1
        bias = make.weight(heads[0], width) * 1 if biased else None
        mask = ops.DropoutMask(7 << 40, ops.DropoutMask.threshold_for(rate)) if rate else None
        options = ops.AttentionOptions(queries, keys, *heads, dim, dim**-0.5, causal, mask)
        return (qkv, bias, options), {}

    # The kernel's vectors hold 16 queries and its blocks 48. The reference's blocks begin past 128.
    all_lengths = [[1], [16, 15, 17], [49, 3, 48], [128, 127], [129, 2], [260]]
    kinds = [(True, 0, False, False), (False, 0.3, True, False), (True, 0.3, True, True)]
    kinds += [(False, 0, True, False), (True, 0, False, True)]
    for n, (lengths, kind) in enumerate(product(all_lengths, kinds)):
        shape = [(8, (2, 2)), (21, (4, 2))][n % 2]
        yield lambda make, a=(lengths, [], *shape, *kind): case(make, *a)
    for lengths, key_lengths, rate in [([5, 50], [130, 9], 0), ([140, 1], [17, 16], 0.3)]:
        yield lambda make, a=(lengths, key_lengths, 8, (2, 1), False, rate): case(make, *a, 0, 0)
    yield lambda make: case(make, [20, 7], [], 144, (1, 1), True, 0, False, False)


def dropout_cases():
    def case(make, shape, rate, has_residual):
        mask = ops.DropoutMask(3 << 50, ops.DropoutMask.threshold_for(rate))
        residual = make.activations(*shape, dtype=make.full) if has_residual else None
        return (make.activations(*shape), mask, residual), {}

    for arguments in product([(1, 1), (37, 19)], [0.1, 1.0], [False, True]):
        yield lambda make, a=arguments: case(make, *a)


def embedding_cases():
    for padding_idx in (None, 2):
        yield lambda make, p=padding_idx: ((make.integers(5, 40), make.weight(7, 9), p), {})


def linear_cases():
    def case(make, shape, has_bias, trained):
        rows, inputs, outputs = shape
        x, bias = make.activations(rows, inputs, dtype=make.full), make.weight(outputs)
        weight = make.weight(outputs, inputs, trained=trained)
        return (x, weight, bias if has_bias else None, make.context), {}

    for arguments in product([(3, 5, 7), (70, 130, 129)], [False, True], [False, True]):
        yield lambda make, a=arguments: case(make, *a)


def layer_norm_cases():
    def case(make, rows, width, has_bias):
        x, bias = make.activations(rows, width, dtype=make.full), make.weight(width)
        return (x, make.weight(width), bias if has_bias else None, 1e-5), {}

    for arguments in product([1, 45], [7, 16, 83], [False, True]):
        yield lambda make, a=arguments: case(make, *a)


def cross_entropy_cases():
    def case(make, views, vocab, needs_grad):
        logits, labels = make.values(views, 9, vocab, scale=3), make.labels(vocab, views, 9)
        scales = make.values(9, dtype=make.full) if needs_grad else None
        return (logits, labels, (0.8, 0.1 / vocab, 1.5), scales), {}

    for arguments in product([1, 2], [5, 32, 1003], [False, True]):
        yield lambda make, a=arguments: case(make, *a)


def make_projection(make, rows, is_tuned):
    hidden, weight = (
        make.activations(rows, 6, dtype=make.full),
        make.weight(41, 6, trained=not is_tuned),
    )
    if not is_tuned:
        return ops.Projection(hidden, weight)
    new_ids = torch.tensor([3, 40], device=make.device)
    return ops.Projection(
        hidden, weight, make.weight(41, trained=False), new_ids, make.weight(2, 6)
    )


def projected_loss_cases():
    def case(make, objective, rows, is_tuned):
        logits = make_projection(make, objective.views * rows, is_tuned)
        return (logits, make.labels(41, objective.views, rows), objective, make.context), {}

    objectives = [SmoothedCrossEntropy(0.1), RDrop(0.1, alpha=2)]
    for arguments in product(objectives, [2, 29], [False, True]):
        yield lambda make, a=arguments: case(make, *a)


def label_log_probs_cases():
    for rows, is_tuned in product([2, 29], [False, True]):
        yield lambda make, n=rows, t=is_tuned: (
            (make_projection(make, n, t), make.labels(41, n), make.context),
            {},
        )


def cached_attention_cases():
    def case(make, columns, group, dim, heads, biased):
        query = make.values(3 * group, 2 * heads[0] * dim).chunk(2, 1)[1]
        rows, lengths = make.integers(50, 3, columns), make.integers(columns, 3) + 1
        bias = make.values(heads[0], columns, dtype=make.full) if biased else None
        return (query, make.values(50, 2 * heads[1] * dim), rows, lengths, bias, dim, 0.3), {}

    for columns in (1, 16, 150):
        yield lambda make, n=columns: case(make, n, 1, 8, (2, 2), True)
        yield lambda make, n=columns: case(make, n, 4, 21, (4, 2), False)


def log_softmax_cases():
    for shape in [(1, 5), (2, 3, 16), (7, 1003)]:
        yield lambda make, shape=shape: ((make.values(*shape, scale=5),), {})


def top_candidates_cases():
    def case(make, vocab):
        distinct = torch.randperm(3 * 2 * vocab, generator=make.generator).view(3, 2, vocab) * 8.0
        return (distinct.to(make.device), make.values(3, 2, dtype=torch.float32), 10), {}

    for vocab in (5, 83, 4096):
        yield lambda make, vocab=vocab: case(make, vocab)


def product_cases(make_arguments):
    """The matmul kernel begins at 2**20 multiplications, and its blocks hold 48 and 256."""
    shapes = [(1, 1, 1), (5, 17, 33), (49, 257, 90), (96, 40, 530)]
    return lambda: [lambda make, s=s: (make_arguments(make, *s), {}) for s in shapes]


CASES = {
    ops.activation: activation_cases,
    ops.attention: attention_cases,
    ops.dropout: dropout_cases,
    ops.embedding: embedding_cases,
    ops.linear: linear_cases,
    ops.layer_norm: layer_norm_cases,
    ops.cross_entropy: cross_entropy_cases,
    ops.projected_loss: projected_loss_cases,
    ops.label_log_probs: label_log_probs_cases,
    ops.cached_attention: cached_attention_cases,
    ops.log_softmax: log_softmax_cases,
    ops.top_candidates: top_candidates_cases,
    products.linear_forward: product_cases(
        lambda make, n, i, o: (make.values(n, i), make.values(o, i), make.values(o))
    ),
    products.linear_grad_input: product_cases(
        lambda make, n, i, o: (make.values(n, o), make.values(o, i))
    ),
    products.add_grad_weight: product_cases(
        lambda make, n, i, o: (
            make.values(o, i, dtype=make.full),
            make.values(n, o),
            make.values(n, i),
        )
    ),
    products.add_grad_bias: product_cases(
        lambda make, n, i, o: (make.values(o, dtype=make.full), make.values(n, o))
    ),
}
WRITES_FIRST_ARGUMENT = {ops.cross_entropy, products.add_grad_weight, products.add_grad_bias}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Make small tensors take several tasks, slices and blocks, and any processor the matmul."""
    monkeypatch.setattr(compiler, "_GRAIN_SIZE", 50)
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", {"cpu": 200, "cuda": 200})
    monkeypatch.setattr(attentions, "_SCORES_AT_ONCE", {"cpu": 40_000, "cuda": 40_000})
    monkeypatch.setattr(projection, "_MIN_ROWS", 5)
    monkeypatch.setattr(products, "_PANEL", 999)
    monkeypatch.setattr(table, "_torch_multiplies_slowly", lambda dtype: True)


def results_of(operator, function, case, dtype, device):
    """Return all that a call gives: its outputs, what it has written, and the gradients."""
    make = Inputs(dtype, device)
    args, kwargs = case(make)
    output = function(*args, **kwargs)
    results = [output] if isinstance(output, Tensor) else list(output or ())
    if operator is ops.projected_loss:
        output[0].backward()
    elif make.leaves:
        output.backward(make.values(*output.shape, dtype=output.dtype))
    written = args[:1] if operator in WRITES_FIRST_ARGUMENT else []
    grads = [leaf.grad for leaf in make.leaves if leaf.grad is not None]
    return [tensor.detach().double() for tensor in [*results, *written, *grads]]


def error(results, exact):
    """Return the largest relative error of any tensor."""
    assert [r.shape for r in results] == [e.shape for e in exact]
    pairs = zip(results, exact, strict=True)
    return max(((r - e).norm() / e.norm().clamp(min=1)).nan_to_num(9).item() for r, e in pairs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("operator", table.FAST_FORMS, ids=lambda operator: operator.__name__)
def test_every_form_gives_what_its_reference_does(operator, device, monkeypatch):
    forms, compared = table.FAST_FORMS[operator], Counter()

    @cache
    def expected(case, dtype):
        with monkeypatch.context() as patch:
            use_references(patch)
            return results_of(operator, operator, case, dtype, device)

    for number, case in enumerate(CASES[operator]()):
        for dtype, form in product(PRECISIONS, forms):
            args, kwargs = case(Inputs(dtype, device))
            if not form.accepts(*args, **kwargs):
                continue
            exact, bound = expected(case, torch.float64), TOLERANCE[dtype]
            if dtype.itemsize == 2:
                bound = max(bound, 1.5 * error(expected(case, dtype), exact))
            results = results_of(operator, form.run, case, dtype, device)
            assert error(results, exact) <= bound, f"case {number} in {dtype} by {form.run}"
            compared[form] += 1
    assert device != "cpu" or all(compared[form] for form in forms)


def test_every_operator_is_in_the_table():
    exported = [getattr(ops, name) for name in ops.__all__]
    assert {each for each in exported if isinstance(each, Operator)} <= table.FAST_FORMS.keys()
