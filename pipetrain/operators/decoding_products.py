"""The linear layer of decoding. On a CPU, it multiplies by a matrix of int8 in integers."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain.kernels import decoding_linear as kernel
from pipetrain.operators.adapters import Adapters, adapted_linear, add_adapters_
from pipetrain.operators.dispatch import Operator
from pipetrain.operators.linears import linear
from pipetrain.operators.norms import layer_norm
from pipetrain.runtime.context import Context
from pipetrain.runtime.quantized import (
    INPUT_GROUP,
    INPUT_STEPS,
    MIN_INPUT_SCALE,
    QuantizedMatrix,
    Weight,
)


class Normalized(NamedTuple):
    """A `layer_norm` that is not computed yet, so that the product which reads it can do that."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    eps: float


LinearInput = Tensor | Normalized


@Operator
def decoding_linear(
    x: LinearInput,
    weight: Weight,
    bias: Tensor | None,
    context: Context,
    adapters: Adapters | None = None,
    relu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """Return `residual + relu(linear(x))`, with the parts that are given. It has no gradient."""
    if isinstance(x, Normalized):
        x = layer_norm(*x)
    if isinstance(weight, QuantizedMatrix) and weight.has_integer_products:
        output = _integer_linear(x, weight, bias).to(context.dtype or x.dtype)
        if adapters:
            add_adapters_(output, x, adapters, context)
    elif adapters:
        output = adapted_linear(x, weight, bias, adapters, context)
    else:
        output = linear(x, weight, bias, context)
    return _finish(output, relu, residual)


def quantize_input(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes of x as whole floats, [rows, groups, INPUT_GROUP], and each group's scale.

    Zero stays exact, and each step is rounded as IEEE 754 says, so the kernel finds the same codes.
    """
    groups = F.pad(x.float(), (0, -x.shape[1] % INPUT_GROUP)).unflatten(1, (-1, INPUT_GROUP))
    lowest, highest = groups.aminmax(dim=2, keepdim=True)
    scales = (highest.clamp(min=0) - lowest.clamp(max=0)) * (1 / INPUT_STEPS)
    scales.clamp_(min=MIN_INPUT_SCALE)
    return (groups * scales.reciprocal()).round_(), scales


def _integer_linear(x: Tensor, weight: QuantizedMatrix, bias: Tensor | None) -> Tensor:
    """Multiply the codes in fp32, which holds a group's sum exactly."""
    codes, scales = quantize_input(x)
    output = x.new_zeros(len(x), len(weight), dtype=torch.promote_types(x.dtype, torch.float32))
    panels = weight.codes.view(weight.shape).split(weight.panel_rows)
    with torch.autocast("cpu", enabled=False):
        for totals, panel in zip(output.split(weight.panel_rows, 1), panels, strict=True):
            for group, columns in enumerate(panel.float().split(INPUT_GROUP, 1)):
                sums = codes[:, group, : columns.shape[1]] @ columns.T
                totals.addcmul_(sums, scales[:, group])
    output *= weight.scales
    return output if bias is None else output.add_(bias)


def _finish(output: Tensor, relu: bool, residual: Tensor | None) -> Tensor:
    output = output.relu_() if relu else output
    return output if residual is None else residual + output


def kernel_decoding_linear(
    x: LinearInput,
    weight: Weight,
    bias: Tensor | None,
    context: Context,
    adapters: Adapters | None = None,
    relu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """Take all products by the kernel, whose results do not depend on the batch.

    Otherwise a difference in the last bit would now and then change an input's code.
    """
    x, norm = (x.x, x[1:]) if isinstance(x, Normalized) else (x, kernel.NO_NORM)
    x, dtype = x.contiguous(), context.dtype or torch.float32
    if adapters is None:
        if residual is not None:
            residual, dtype = residual.contiguous(), residual.dtype
        return kernel.linear(x, weight, bias, dtype, relu, residual, norm)
    output = kernel.linear(x, weight, bias, dtype, norm=norm)
    hidden = kernel.linear(x, adapters.down, None, norm=norm).mul_(adapters.scale)
    for part in adapters.parts:
        narrow = hidden[:, part.down].contiguous()
        output[:, part.outputs] += kernel.linear(narrow, adapters.up[part.up], None)
    return _finish(output, relu, residual)
