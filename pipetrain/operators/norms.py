"""LayerNorm and RMSNorm."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from pipetrain.kernels import layer_norm as kernel
from pipetrain.operators.dispatch import FastFunction, Operator, grad_buffer, graph_anchor


@Operator
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """Normalise each row. Without a bias this is RMSNorm, which leaves the mean in."""
    if bias is None:
        return F.rms_norm(x, weight.shape, weight, eps)
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def kernel_layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """Compute the norm in one pass. The backward pass adds straight to the weights' gradients."""
    return _KernelLayerNorm.run(x.contiguous(), graph_anchor(x, weight, bias), (weight, bias), eps)


class _KernelLayerNorm(FastFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Any, weights: tuple, eps: float) -> Tensor:
        weight, bias = ctx.weights = weights
        output, stats = kernel.forward(x, weight, bias, eps)
        ctx.save_for_backward(x, stats)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (x, stats), (weight, bias) = ctx.saved_tensors, ctx.weights
        grad_weight = grad_buffer(weight) if weight.requires_grad else None
        grad_bias = grad_buffer(bias) if bias is not None and bias.requires_grad else None
        has_mean = bias is not None
        grad_x = kernel.backward(grad_output, x, stats, weight, grad_weight, grad_bias, has_mean)
        return grad_x, None, None, None
