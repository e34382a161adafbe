"""Every faster form in the table beside its operator's reference, in each precision.

The oracle is the reference in float64. A form may be as far from it as rounding explains, which in
16 bits is measured by the reference's own error in that precision.
"""

from functools import cache, partial
from itertools import product

import pytest
import torch

from pipetrain import operators as ops
from pipetrain.kernels import compiler
from pipetrain.objectives.cross_entropy import SmoothedCrossEntropy
from pipetrain.objectives.rdrop import RDrop
from pipetrain.operators import (
    attentions,
    fused_attention,
    gpu_products,
    losses,
    products,
    projection,
    quantized,
    samples,
    table,
)
from pipetrain.operators.activations import ACTIVATIONS
from pipetrain.operators.checking import relative_error, results_of, with_dropout_of
from pipetrain.operators.dispatch import Operator
from pipetrain.operators.samples import Inputs
from pipetrain.runtime import quantized as quantized_matrices
from tests.tiny import use_references

PRECISIONS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOLERANCE = {torch.float64: 1e-12, torch.float32: 3e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def cases(sample, **choices):
    """Return the sample with every combination of the choices."""
    return [
        partial(sample, **dict(zip(choices, values, strict=True)))
        for values in product(*choices.values())
    ]


def attention_cases():
    # The kernel's vectors hold 16 queries and its blocks 48. The reference's blocks begin past 128.
    all_lengths = [[1], [16, 15, 17], [49, 3, 48], [128, 127], [129, 2], [260]]
    kinds = [(True, 0, False, False), (False, 0.3, True, False), (True, 0.3, True, True)]
    kinds += [(False, 0, True, False), (True, 0, False, True)]
    shapes = [(8, (2, 2)), (21, (4, 2))]
    arguments = [
        (lengths, [], *shapes[n % 2], *kind)
        for n, (lengths, kind) in enumerate(product(all_lengths, kinds))
    ]
    arguments += [
        ([5, 50], [130, 9], 8, (2, 1), False, 0),
        ([140, 1], [17, 16], 8, (2, 1), False, 0.3),
        ([20, 7], [], 144, (1, 1), True, 0),
        ([33, 7], [], 16, (4, 2), True, 0.1),
        ([3, 7], [9, 20], 16, (2, 2), False, 0),
        ([1, 1], [9, 20], 16, (4, 2), False, 0.5),
    ]
    plain = [lambda make, a=a: samples.attention_sample(make, *a) for a in arguments]
    causal = partial(samples.attention_sample, head_dim=8, heads=(4, 2), causal=True)
    return [
        *plain,
        *cases(causal, lengths=[[9, 50, 1]], key_lengths=[[], [9, 59, 140]], window=[0, 1, 20]),
        partial(causal, lengths=[70, 3], key_lengths=[75, 8], window=7, soft_cap=0.5, rate=0.3),
        partial(causal, lengths=[99, 5], window=30, biased=True, masked=True, soft_cap=2.0),
        partial(causal, lengths=[20, 5], head_dim=256, heads=(2, 1)),
        partial(causal, lengths=[130, 3], soft_cap=50.0),
        partial(causal, lengths=[4, 20], key_lengths=[4, 24], heads=(2, 2)),
    ]


def layer_norm_sample(make, rows, width, has_bias, computed):
    x, bias = make.activations(rows, width, dtype=make.full), make.weight(width)
    weight = 1 + make.weight(width) if computed else make.weight(width)
    return x, weight, bias if has_bias else None, 1e-5


def cached_attention_sample(make, columns, group, dim, heads, biased, soft_cap):
    query = make.values(3 * group, 2 * heads[0] * dim).chunk(2, 1)[1]
    rows, lengths = make.integers(50, 3, columns), make.integers(columns, 3) + 1
    bias = make.values(heads[0], columns, dtype=make.full) if biased else None
    return query, make.values(50, 2 * heads[1] * dim), rows, lengths, bias, dim, 0.3, soft_cap


def top_continuations_sample(make, vocab):
    logits, scores, count = samples.top_candidates_sample(make, vocab)
    return logits, scores, logits[0, 0].topk(2).indices, count


def product_cases(operator):
    """The matmul kernel begins at 2**20 multiplications, and its blocks hold 48 and 256."""
    shapes = [(1, 1, 1), (5, 17, 33), (49, 257, 90), (96, 40, 530), (1, 8, 3), (9, 16, 24)]
    return [lambda make, s=s: samples.product_sample(make, operator, *s) for s in shapes]


def quantized_matrix(make, kind, shape):
    matrix = quantized_matrices.QuantizedMatrix(kind, *shape)
    matrix.write(0, torch.randn(matrix.numel(), generator=make.generator))
    return matrix.to(make.device)


def quantized_product_cases(operator):
    """A matrix of 150 rows takes three panels."""

    def sample(make, kind, shape):
        x, _, last = samples.product_sample(make, operator, 5, *reversed(shape))
        return x, quantized_matrix(make, kind, shape), last

    return cases(sample, kind=["int8", "nf4"], shape=[(24, 16), (150, 9)])


def decoding_linear_sample(make, kind, width, extras):
    x, weight, bias, adapters, context = samples.adapted_linear_sample(make, width, rank=3)
    weight = quantized_matrix(make, kind, weight.shape) if kind else weight
    residual = make.values(len(x), len(weight), dtype=make.full) if "residual" in extras else None
    adapters = adapters._replace(down=adapters.down.detach(), up=adapters.up.detach())
    adapters = adapters if "adapters" in extras else None
    x = x.detach()
    if "norm" in extras:
        gain, shift = make.values(2, width, dtype=make.full)
        x = ops.Normalized(x.to(make.full), gain, shift, 1e-5)
    make.leaves.clear()
    return x, weight, bias, context, adapters, "relu" in extras, residual


BOTH = [False, True]
CASES = {
    ops.activation: cases(
        lambda make, name: (make.activations(9, 33), name, True), name=ACTIVATIONS
    ),
    ops.adapted_linear: cases(samples.adapted_linear_sample, width=[5, 64], rank=[1, 8]),
    ops.attention: attention_cases(),
    ops.dropout: cases(
        samples.dropout_sample, shape=[(1, 1), (37, 19)], rate=[0.1, 1.0], has_residual=BOTH
    ),
    ops.embedding: cases(
        lambda make, row: (make.integers(5, 40), make.weight(7, 9), row), row=[None, 2]
    ),
    ops.linear: cases(
        samples.linear_sample,
        shape=[(3, 5, 7), (70, 130, 129), (5, 16, 11)],
        has_bias=BOTH,
        trained=BOTH,
    ),
    ops.layer_norm: cases(
        layer_norm_sample, rows=[1, 45], width=[7, 16, 83], has_bias=BOTH, computed=BOTH
    ),
    ops.gated_activation: cases(
        lambda make, name, shape: (make.activations(*shape) * 4, name),
        name=ACTIVATIONS,
        shape=[(1, 2), (9, 66)],
    ),
    ops.head_norm: cases(
        samples.head_norm_sample, rows=[1, 45], head_dim=[6, 40], heads=[(4, 2)], trained=BOTH
    ),
    ops.repeat_prefix: cases(samples.repeat_prefix_sample, length=[0, 5], others=[[3], [4, 1, 9]]),
    ops.rotary: cases(samples.rotary_sample, rows=[1, 45], head_dim=[2, 40, 64], heads=[3]),
    ops.cross_entropy: cases(
        samples.cross_entropy_sample, views=[1, 2], vocab=[5, 32, 1003], needs_grad=BOTH
    ),
    ops.projected_loss: [
        case
        for loss in [SmoothedCrossEntropy(0.1), RDrop(0.1, alpha=2)]
        for case in cases(
            samples.projected_loss_sample,
            loss=[loss],
            views=[loss.views],
            rows=[2, 29],
            is_tuned=BOTH,
        )
    ]
    + [lambda make: samples.projected_loss_sample(make, RDrop(0.1, alpha=2), 2, 7, True, 3.0)],
    ops.label_log_probs: cases(samples.label_log_probs_sample, rows=[2, 29], is_tuned=BOTH)
    + cases(samples.label_log_probs_sample, rows=[7], is_tuned=BOTH, soft_cap=[3.0]),
    ops.cached_attention: [
        lambda make, a=(columns, *kind): cached_attention_sample(make, *a)
        for columns in (1, 16, 150)
        for kind in [
            (1, 8, (2, 2), True, 0.0),
            (4, 21, (4, 2), False, 0.0),
            (2, 8, (4, 2), True, 2.0),
        ]
    ],
    ops.decoding_linear: cases(
        decoding_linear_sample,
        kind=[None, "int8"],
        width=[150],
        extras=[["relu"], ["residual"], ["adapters", "relu", "residual"]],
    )
    + cases(decoding_linear_sample, kind=[None], width=[150], extras=[["norm", "adapters"]]),
    ops.log_softmax: cases(
        lambda make, shape: (make.values(*shape, scale=5),), shape=[(1, 5), (2, 3, 16), (7, 1003)]
    ),
    ops.top_candidates: cases(samples.top_candidates_sample, vocab=[5, 83, 4096]),
    ops.top_continuations: cases(top_continuations_sample, vocab=[15, 83, 4096]),
    quantized.dequantize: cases(
        lambda make, kind, shape: (quantized_matrix(make, kind, shape).rows(), make.dtype),
        kind=["int8", "nf4"],
        shape=[(1, 1), (8, 64), (37, 19)],
    ),
    **{
        operator: product_cases(operator) + quantized_product_cases(operator)
        for operator in (products.linear_forward, products.linear_grad_input)
    },
    products.add_grad_weight: product_cases(products.add_grad_weight),
    products.add_grad_bias: product_cases(products.add_grad_bias),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Make small tensors take several tasks, slices and blocks, and any processor the matmul."""
    monkeypatch.setattr(compiler, "_GRAIN_SIZE", 50)
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", {"cpu": 200, "cuda": 200})
    monkeypatch.setattr(attentions, "_SCORES_AT_ONCE", {"cpu": 40_000, "cuda": 40_000})
    monkeypatch.setattr(projection, "_MIN_ROWS", 5)
    monkeypatch.setattr(products, "_PANEL", 999)
    monkeypatch.setattr(quantized_matrices, "_PANEL_SIZE", {"cpu": 600, "cuda": 600})
    monkeypatch.setattr(table, "_torch_multiplies_slowly", lambda dtype: True)
    monkeypatch.setattr(table, "_torch_streams_slowly", lambda dtype: True)
    monkeypatch.setattr(table, "_MIN_STREAMED_WEIGHTS", 500)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("operator", table.FAST_FORMS, ids=lambda operator: operator.__name__)
def test_every_form_gives_what_its_reference_does(operator, device, monkeypatch):
    forms, compared = table.FAST_FORMS[operator], set()

    @cache
    def expected(case, dtype):
        with monkeypatch.context() as patch:
            use_references(patch)
            return results_of(operator, operator, case, Inputs(dtype, device))

    for number, case in enumerate(CASES[operator]):
        for dtype, form in product(PRECISIONS, forms):
            if not form.accepts(*case(Inputs(dtype, device))):
                continue
            same_case = with_dropout_of(operator, form, case, Inputs(dtype, device))
            exact, bound = expected(same_case, torch.float64), TOLERANCE[dtype]
            if dtype.itemsize == 2:
                bound = max(bound, 1.5 * relative_error(expected(same_case, dtype), exact))
            results = results_of(operator, form.run, case, Inputs(dtype, device))
            assert relative_error(results, exact) <= bound, f"case {number}, {dtype}, {form.name}"
            compared.add(form)
    if device == "cpu":
        assert compared == {form for form in forms if not is_for_gpus(form)}
    elif torch.cuda.get_device_capability() >= (8, 0):
        assert compared >= set(filter(is_for_gpus, forms))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_operator_runs_on_the_meta_device_as_plans_need(dtype):
    for operator, cases in samples.SAMPLES.items():
        for case in cases:
            make = Inputs(dtype, "meta")
            output = operator(*case(make))
            if make.leaves:
                output.flatten()[0].backward()
            assert all(leaf.grad.shape == leaf.shape for leaf in make.leaves)


def is_for_gpus(form):
    modules = {fused_attention.__name__, gpu_products.__name__}
    modules.add(quantized.__name__)
    return form.run.__module__ in modules or form.name == "GPUDropout"


def test_every_operator_is_in_the_table():
    exported = [getattr(ops, name) for name in ops.__all__]
    assert {each for each in exported if isinstance(each, Operator)} <= table.FAST_FORMS.keys()


@pytest.mark.parametrize("window", [0, 1, 4])
@pytest.mark.parametrize("longest", [12, 140])
def test_the_reference_of_attention_query_by_query(window, longest):
    lengths, key_lengths = [3, 9, 1], [3, longest, 8]
    qkv, _, options = samples.attention_sample(
        Inputs(torch.float64, "cpu"), lengths, key_lengths, 4, (1, 1), causal=True
    )
    options = options._replace(window=window, soft_cap=1.5)
    expected = []
    for queries, keys, values in zip(
        *map(torch.split, qkv, (lengths, key_lengths, key_lengths)), strict=True
    ):
        for stop, query in enumerate(queries, len(keys) - len(queries) + 1):
            seen = slice(max(0, stop - window) if window else 0, stop)
            scores = 1.5 * torch.tanh(keys[seen] @ query * options.scale / 1.5)
            expected.append(scores.softmax(0) @ values[seen])
    torch.testing.assert_close(ops.attention.reference(qkv, None, options), torch.stack(expected))


@pytest.mark.gpu
def test_layers_with_different_windows_do_not_share_a_mask():
    qkv, _, options = samples.attention_sample(Inputs(torch.float32, "cuda"), [9, 5], causal=True)
    for window in (2, 4):
        arguments = qkv, None, options._replace(window=window)
        output = fused_attention.padded_efficient_attention(*arguments)
        torch.testing.assert_close(output, ops.attention.reference(*arguments))
