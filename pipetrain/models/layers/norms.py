"""Layer normalisation, and T5's, which leaves the mean in."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pipetrain.models.layers.options import Stack
from pipetrain.models.layers.tape import by_autograd, gradient_of
from pipetrain.runtime.context import Context

_backward = torch.ops.aten.native_layer_norm_backward.default


def make_norm(stack: Stack, wanted: bool = True) -> nn.Module:
    return (RMSNorm if stack.rms_norm else LayerNorm)(stack) if wanted else NoNorm()


class NoNorm(nn.Module):
    def forward(self, context: Context, x: Tensor) -> Tensor:
        return x


class LayerNorm(nn.Module):
    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self._shape, self._eps = [stack.width], stack.norm_eps
        self.weight = nn.Parameter(torch.ones(stack.width))
        self.bias = nn.Parameter(torch.zeros(stack.width))

    def forward(self, context: Context, x: Tensor) -> Tensor:
        weight, bias, shape = self.weight, self.bias, self._shape
        normed, mean, scale = torch.native_layer_norm(x, shape, weight, bias, self._eps)

        def pull(gradient: Tensor) -> Tensor:
            wanted = [True, weight.requires_grad, bias.requires_grad]
            found = _backward(gradient, x, shape, mean, scale, weight, bias, wanted)
            if wanted[1]:
                gradient_of(weight).add_(found[1])
            if wanted[2]:
                gradient_of(bias).add_(found[2])
            return found[0]

        if context.tape is not None:
            context.tape.append(pull)
        return normed


class RMSNorm(nn.Module):
    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self._shape, self._eps = [stack.width], stack.norm_eps
        self.weight = nn.Parameter(torch.ones(stack.width))

    def forward(self, context: Context, x: Tensor) -> Tensor:
        if x.is_cuda:
            return self._fused(context, x)
        # torch has no kernel for it on a CPU, where its own version takes a dozen passes.
        weight, shape = self.weight, self._shape
        scale = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        scale = scale.square_().div_(shape[0]).add_(self._eps).rsqrt_()

        def pull(gradient: Tensor) -> Tensor:
            # It is layer normalisation's around a mean of zero, but for the term of that mean.
            wanted, mean = [True, weight.requires_grad, False], torch.zeros_like(scale)
            found = _backward(gradient, x, shape, mean, scale, weight, None, wanted)
            if wanted[1]:
                gradient_of(weight).add_(found[1])
            return found[0].add_((gradient @ weight)[:, None].mul_(scale), alpha=1 / shape[0])

        if context.tape is not None:
            context.tape.append(pull)
        return (x * scale).mul_(weight)

    def _fused(self, context: Context, x: Tensor) -> Tensor:
        def norm(x: Tensor, weight: Tensor) -> Tensor:
            return F.rms_norm(x, self._shape, weight, self._eps)

        if context.tape is None:
            return norm(x, self.weight)
        normed, pull_both = by_autograd(norm, x, self.weight)

        def pull(gradient: Tensor) -> Tensor:
            of_x, of_weight = pull_both(gradient)
            if self.weight.requires_grad:
                gradient_of(self.weight).add_(of_weight)
            return of_x

        context.tape.append(pull)
        return normed
