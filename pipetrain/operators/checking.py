"""Compares the fast forms with their references on a GPU, and drops those that fail there."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain.operators import products
from pipetrain.operators.attentions import AttentionOptions, attention
from pipetrain.operators.dispatch import Form, Operator
from pipetrain.operators.losses import cross_entropy
from pipetrain.operators.projection import projected_loss
from pipetrain.operators.samples import SAMPLES, Inputs, Sample

_TOLERANCE = {2: 3e-2, 4: 5e-3}  # By the bytes of a number. Rounding, or TF32, gives a fifth of it.
_WRITES_FIRST_ARGUMENT = {cross_entropy, products.add_grad_weight, products.add_grad_bias}
_lock = threading.Lock()


def check_forms(device: str, dtype: torch.dtype | None) -> Sequence[str]:
    """Drop the forms that fail or differ on a GPU in this precision. Return a line on each.

    The work is done once in a process. A CPU's forms do not depend on a driver or a library's
    build, and are left to the tests.
    """
    if not device.startswith("cuda"):
        return ()
    with _lock:
        return _check_once(device, dtype or torch.float32)


@cache
def _check_once(device: str, dtype: torch.dtype) -> Sequence[str]:
    lines = []
    with _keep_generator(device), torch.inference_mode(False), torch.enable_grad():
        for operator, samples in SAMPLES.items():
            for form in operator.forms:
                faults = (_fault(operator, form, sample, dtype, device) for sample in samples)
                if fault := next(filter(None, faults), None):
                    operator.forms = [other for other in operator.forms if other is not form]
                    lines.append(f"{form.name} {fault} on {device}, so a slower form is used")
    return tuple(lines)


@contextmanager
def _keep_generator(device: str) -> Iterator[None]:
    """Restore a GPU's generator. `fork_rng` would rewind the CPU's too, which other lanes use."""
    state = torch.cuda.get_rng_state(device)
    try:
        yield
    finally:
        torch.cuda.set_rng_state(state, device)


def _fault(
    operator: Operator, form: Form, sample: Sample, dtype: torch.dtype, device: str
) -> str | None:
    """Say what is wrong with a form on this sample, if it takes it."""
    if not form.accepts(*sample(Inputs(dtype, device))):
        return None
    try:
        results = results_of(operator, form.run, sample, Inputs(dtype, device))
        sample = with_dropout_of(operator, form, sample, Inputs(dtype, device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # torch's private operators may change in any way.
        reason = str(error).strip().partition("\n")[0]
        return f"fails ({type(error).__name__}: {reason})"
    expected = results_of(operator, operator.reference, sample, Inputs(torch.float32, device))
    difference = relative_error(results, expected)
    if difference > _TOLERANCE[dtype.itemsize]:
        return f"differs from its reference by {difference:.1%}"
    return None


def results_of(
    operator: Operator, function: Callable[..., Any], sample: Sample, make: Inputs
) -> list[Tensor]:
    """Return all that a call gives: its outputs, what it has written, and the gradients."""
    args = sample(make)
    output = function(*args)
    results = [output] if isinstance(output, Tensor) else list(output or ())
    if operator is projected_loss:
        output[0].backward()
    elif make.leaves:
        output.backward(make.values(*output.shape, dtype=output.dtype))
    written = args[:1] if operator in _WRITES_FIRST_ARGUMENT else []
    grads = [leaf.grad for leaf in make.leaves if leaf.grad is not None]
    return [tensor.detach().cpu().double() for tensor in [*results, *written, *grads]]


def relative_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest relative error of any tensor. NaN or another shape counts as infinite."""
    if [tensor.shape for tensor in results] != [tensor.shape for tensor in expected]:
        return torch.inf
    pairs = zip(results, expected, strict=True)
    errors = torch.stack([(got - want).norm() / want.norm().clamp(min=1) for got, want in pairs])
    return errors.nan_to_num(torch.inf).max().item()


def with_dropout_of(operator: Operator, form: Form, sample: Sample, make: Inputs) -> Sample:
    """Return the sample, with the attention weights to drop replaced by those that `form` drops.

    A GPU's fused attention draws a mask of its own, which its backward pass must draw again.
    """
    if operator is not attention:
        return sample
    qkv, bias, options = sample(make)
    if options.dropout is None or qkv[0].is_cpu:
        return sample
    kept = _attended_keys(form, qkv[0], bias, options)
    visible = _attended_keys(form, qkv[0], bias, options._replace(dropout=None)).sum().item()
    share, wanted = kept.sum().item() / visible, options.dropout.keep_rate
    if abs(share - wanted) > 2.5 / visible**0.5:  # At least five standard deviations.
        raise ValueError(f"dropout keeps {share:.0%} instead of {wanted:.0%}")
    mask = _KnownMask(kept, options.dropout.scale)

    def changed(make: Inputs) -> tuple[Any, ...]:
        qkv, bias, options = sample(make)
        return qkv, bias, options._replace(dropout=mask)

    return changed


class _KnownMask(NamedTuple):
    """Stands in for a `DropoutMask` in the reference of attention."""

    kept: Tensor  # [B, heads, T, S]
    scale: float

    def draw(self, like: Tensor, first_row: int, total_rows: int) -> Tensor:
        return self.kept[:, :, first_row : first_row + like.shape[2]]


@torch.no_grad()
def _attended_keys(
    form: Form, like: Tensor, bias: Tensor | None, options: AttentionOptions
) -> Tensor:
    """Return which keys each query gives any weight, [B, heads, T, S].

    With equal scores, and values that are one-hot in the key's position, the output shows it.
    """
    queries, keys, head_dim = options.queries, options.keys, options.head_dim
    query = like.new_zeros(len(queries.tokens), options.heads * head_dim)
    one_hot = F.one_hot(keys.positions, keys.max_length + -keys.max_length % head_dim)
    bias, blocks = None if bias is None else torch.zeros_like(bias), []
    for block in one_hot.to(like.dtype).split(head_dim, 1):
        value = block.repeat(1, options.key_heads)
        output = form.run([query, torch.zeros_like(value), value], bias, options)
        blocks.append(output.unflatten(1, (-1, head_dim)) != 0)
    return queries.pad(torch.cat(blocks, 2)).transpose(1, 2)[..., : keys.max_length]
