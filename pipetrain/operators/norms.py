"""LayerNorm and RMSNorm."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain.kernels import head_norm as head_kernel
from pipetrain.kernels import layer_norm as kernel
from pipetrain.operators.dispatch import FastFunction, Operator, grad_buffer, graph_anchor


@Operator
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """Normalise each row. Without a bias this is RMSNorm, which leaves the mean in."""
    if bias is None:
        return F.rms_norm(x, weight.shape, weight, eps)
    return F.layer_norm(x, weight.shape, weight, bias, eps)


@Operator
def head_norm(
    qkv: Tensor, query_weight: Tensor, key_weight: Tensor, heads: int, key_heads: int, eps: float
) -> Tensor:
    """Apply RMSNorm to each query head and each key head of a row. Its values pass through."""
    head_dim = len(query_weight)
    sizes = [heads * head_dim, key_heads * head_dim]
    query, key, value = qkv.split_with_sizes([*sizes, qkv.shape[1] - sum(sizes)], 1)
    parts = []
    for part, weight in (query, query_weight), (key, key_weight):
        by_head = part.unflatten(1, (-1, head_dim)).to(weight.dtype)
        parts.append(F.rms_norm(by_head, weight.shape, weight, eps).flatten(1).to(qkv.dtype))
    return torch.cat([*parts, value], 1)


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


class KernelNormWithComputedWeights(FastFunction):
    """The kernel for weights such as `1 + w`, whose gradients autograd must pass on."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        x = x.contiguous()
        output, stats = kernel.forward(x, weight, bias, eps)
        ctx.save_for_backward(x, stats, weight)
        ctx.has_mean = bias is not None
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, stats, weight = ctx.saved_tensors
        grad_weight, grad_bias = (
            torch.zeros_like(weight, dtype=torch.float32) if is_needed else None
            for is_needed in ctx.needs_input_grad[1:3]
        )
        grads = grad_weight, grad_bias
        return kernel.backward(grad_output, x, stats, weight, *grads, ctx.has_mean), *grads, None


class KernelHeadNorm(FastFunction):
    """One pass in each direction, and only the inputs are kept."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, query_weight: Tensor, key_weight: Tensor, *options: Any
    ) -> Tensor:
        weights, ctx.options = torch.stack([query_weight, key_weight]), options
        ctx.save_for_backward(qkv, weights)
        return head_kernel.forward(qkv, weights, *options)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        qkv, weights = ctx.saved_tensors
        grad_qkv, grad_weights = head_kernel.backward(grad_output, qkv, weights, *ctx.options)
        return grad_qkv, *grad_weights, None, None, None
