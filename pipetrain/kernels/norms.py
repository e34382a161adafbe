"""Layer normalisation. Without a bias it is T5's, which leaves the mean in."""

import torch
from torch import Tensor

from pipetrain.kernels.arrays import Array, across
from pipetrain.kernels.compiler import Kernel, Part, parts_for
from pipetrain.kernels.language import LANES, Value, Variable, loop, when
from pipetrain.kernels.maths import multiply_add, square_root, total


def normalise(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """Also each row's mean and scale, for the way back."""
    rows, width = x.shape
    assert weight.shape == (width,)
    out, stats = torch.empty_like(x), torch.empty(rows, 2, dtype=torch.float32)
    _forward(parts_for(rows * width, rows), x, weight, bias, out, stats, rows, width, eps)
    return out, stats


def normalise_back(
    gradient: Tensor,
    x: Tensor,
    stats: Tensor,
    weight: Tensor,
    of_weight: Tensor | None,
    of_bias: Tensor | None,
    centred: bool,
) -> Tensor:
    """The gradient of x. Those of the weight and the bias are added to."""
    rows, width = x.shape
    parts, of_x = parts_for(rows * width, rows), torch.empty_like(x)
    sums = torch.empty(parts, 2, width, dtype=torch.float32)
    inputs = gradient.contiguous(), x, stats, weight
    _backward(parts, *inputs, of_x, of_weight, of_bias, sums, rows, width, centred=centred)
    return of_x


@Kernel
def _forward(
    part: Part,
    x: Array,
    weight: Array,
    bias: Array | None,
    out: Array,
    stats: Array,
    rows: Value,
    width: Value,
    eps: Value,
) -> None:
    count = width.to("float", "sitofp")
    for row in loop(*part.of(rows)):
        own, normed = x + row * width, out + row * width
        sums, squares = Variable(0.0, LANES), Variable(0.0, LANES)
        for at in across(width) if bias else ():
            sums.value += own[at]
        mean = total(sums.value) / count
        for at in across(width):
            deviation = at.only(own[at] - mean, 0.0)
            squares.value = multiply_add(deviation, deviation, squares.value)
        scale = 1 / square_root(total(squares.value) / count + eps)
        stats[2 * row], stats[2 * row + 1] = mean, scale
        for at in across(width):
            normed[at] = multiply_add((own[at] - mean) * scale, weight[at], bias[at] if bias else 0)


@Kernel
def _backward(
    part: Part,
    gradient: Array,
    x: Array,
    stats: Array,
    weight: Array,
    of_x: Array,
    of_weight: Array | None,
    of_bias: Array | None,
    sums: Array,
    rows: Value,
    width: Value,
    centred: bool,
) -> None:
    count, weight_sums = width.to("float", "sitofp"), sums + 2 * width * part.number
    bias_sums = weight_sums + width
    for at in across(2 * width):
        weight_sums[at] = 0.0
    for row in loop(*part.of(rows)):
        own, given, found = (array + row * width for array in (x, gradient, of_x))
        mean, scale = stats[2 * row], stats[2 * row + 1]
        plain, along = Variable(0.0, LANES), Variable(0.0, LANES)
        for at in across(width):
            slope, normed = given[at], (own[at] - mean) * scale
            weight_sums[at] = multiply_add(slope, normed, weight_sums[at])
            bias_sums[at] += slope
            slope *= weight[at]
            plain.value += slope
            along.value = multiply_add(slope, normed, along.value)
        shift = total(plain.value) / count if centred else 0.0
        tilt = total(along.value) / count * scale
        for at in across(width):
            found[at] = (given[at] * weight[at] - shift - (own[at] - mean) * tilt) * scale
    with when(part.finishes_last()):
        for index, summed in enumerate([of_weight, of_bias]):
            if summed is None:
                continue
            for other in loop(0, part.count):
                for at in across(width):
                    summed[at] += (sums + (2 * other + index) * width)[at]
