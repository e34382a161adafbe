"""Layer normalisation, and T5's, which leaves the mean in."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pipetrain import kernels
from pipetrain.kernels.norms import normalise, normalise_back
from pipetrain.models.layers.options import Stack
from pipetrain.models.layers.sublayer import Sublayer
from pipetrain.models.layers.tape import Pull, by_autograd, gradient_of
from pipetrain.runtime.context import Context

_backward = torch.ops.aten.native_layer_norm_backward.default


def make_norm(stack: Stack, wanted: bool = True) -> nn.Module:
    return Norm(stack) if wanted else NoNorm()


class NoNorm(Sublayer):
    def forward(self, context: Context, x: Tensor) -> Tensor:
        return x


class Norm(Sublayer):
    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self._eps = stack.norm_eps
        self.weight = nn.Parameter(torch.ones(stack.width))
        self.bias = None if stack.rms_norm else nn.Parameter(torch.zeros(stack.width))

    def forward(self, context: Context, x: Tensor) -> Tensor:
        weight, bias, eps = self.weight, self.bias, self._eps
        if kernels.takes(x):
            normed, pull = _by_kernel(x.contiguous(), weight, bias, eps)
        elif bias is not None:
            normed, pull = _layer_norm(x, weight, bias, eps)
        elif context.tape is not None:
            normed, pull = _rms_norm(x, weight, eps)
        else:
            return F.rms_norm(x, weight.shape, weight, eps)
        if context.tape is not None:
            context.tape.append(pull)
        return normed


def _by_kernel(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Pull]:
    normed, stats = normalise(x, weight, bias, eps)

    def pull(gradient: Tensor) -> Tensor:
        sums = _if_trained(weight), _if_trained(bias)
        return normalise_back(gradient, x, stats, weight, *sums, centred=bias is not None)

    return normed, pull


def _if_trained(weight: Tensor | None) -> Tensor | None:
    return gradient_of(weight) if weight is not None and weight.requires_grad else None


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Pull]:
    normed, mean, scale = torch.native_layer_norm(x, weight.shape, weight, bias, eps)

    def pull(gradient: Tensor) -> Tensor:
        wanted = [True, weight.requires_grad, bias.requires_grad]
        found = _backward(gradient, x, weight.shape, mean, scale, weight, bias, wanted)
        if wanted[1]:
            gradient_of(weight).add_(found[1])
        if wanted[2]:
            gradient_of(bias).add_(found[2])
        return found[0]

    return normed, pull


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Pull]:
    normed, pull_both = by_autograd(lambda x, w: F.rms_norm(x, w.shape, w, eps), x, weight)

    def pull(gradient: Tensor) -> Tensor:
        of_x, of_weight = pull_both(gradient)
        if weight.requires_grad:
            gradient_of(weight).add_(of_weight)
        return of_x

    return normed, pull
