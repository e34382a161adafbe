"""The one table of every operator's faster forms, and of the arguments that each form takes."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipetrain.kernels import candidates as candidate_kernels
from pipetrain.kernels import cross_entropy as cross_entropy_kernel
from pipetrain.kernels import decoding as decoding_kernels
from pipetrain.kernels import dequantize as dequantize_kernel
from pipetrain.kernels import gating as gating_kernel
from pipetrain.kernels.availability import has_bf16_units, kernels_can_run
from pipetrain.operators import (
    activations,
    adapters,
    attentions,
    decoding,
    decoding_products,
    dropouts,
    embeddings,
    fused_attention,
    gpu_products,
    linears,
    losses,
    norms,
    prefixes,
    products,
    projection,
    quantized,
    quantized_products,
    rotations,
)
from pipetrain.operators.attentions import AttentionOptions
from pipetrain.operators.dispatch import ALIGNMENT, Form, Operator
from pipetrain.runtime.context import Context
from pipetrain.runtime.quantized import QuantizedMatrix, QuantizedRows, Weight

KERNEL_DTYPES = {torch.float32, torch.bfloat16}
_MIN_MULTIPLICATIONS = 1 << 20  # A smaller product gains nothing from the kernel.
_MIN_FP32_ROWS = 3  # torch takes one or two as fast as memory allows.
_MAX_FEW_ROWS = 64
_MIN_STREAMED_WEIGHTS = 1 << 18  # A smaller matrix is read in little more time than a call takes.
_MIN_DECODING_WEIGHTS = 1 << 14  # A smaller model would not make up for the time to compile.
_MAX_FLASH_HEAD_DIM = 256
_MAX_DROPPING_FLASH_HEAD_DIM = 192  # Above it, only some GPUs have a backward pass with dropout.
_MAX_MASK_SIZE = 1 << 27  # A larger square mask gives way to the reference, which holds none.
_MAX_SENTENCES = 65_535  # The fused kernels give each sentence a place on an axis of CUDA's grid.
_MAX_DROPPED_SCORES = 2**31 - 1  # Past it, the efficient kernel's two passes draw different masks.


def _on_kernels(x: Tensor, *_: Any) -> bool:
    """Return whether the CPU kernels can take `x`."""
    return x.is_cpu and x.dtype in KERNEL_DTYPES and kernels_can_run()


def _both_on_kernels(x: Tensor, other: Tensor | None, *_: Any) -> bool:
    """Return whether the CPU kernels can take `x` and, if there is one, a second tensor."""
    if other is not None and not (other.is_cpu and other.dtype in KERNEL_DTYPES):
        return False
    return x.is_cpu and x.dtype in KERNEL_DTYPES and kernels_can_run()


def _on_gpu(x: Tensor, *_: Any) -> bool:
    """Return whether `x` is on a GPU, or on the meta device, where memory is planned for one."""
    return x.is_cuda or x.is_meta


@cache
def _is_ampere_or_newer(device: torch.device) -> bool:
    return device.type == "meta" or torch.cuda.get_device_capability(device) >= (8, 0)


def _widens_on_gpu(x: Tensor, dtype: torch.dtype) -> bool:
    """Return whether a GPU's product of 16-bit numbers such as `x` can give `dtype`."""
    if not (dtype == torch.float32 and x.itemsize == 2 and _on_gpu(x)):
        return False
    return x.dtype == torch.float16 or _is_ampere_or_newer(x.device)


def _has_unaligned_outputs(x: Tensor, weight: Tensor, *_: Any) -> bool:
    """Return whether only the number of a weight's rows keeps its product from being aligned."""
    if x.is_cpu or x.itemsize != 2 or _is_quantized(x, weight):
        return False
    outputs, inputs = weight.shape
    return outputs % ALIGNMENT > 0 and inputs % ALIGNMENT == 0 and _on_gpu(x)


def _only_adapters_are_trained(
    x: Tensor, weight: Tensor, bias: Tensor | None, lora: adapters.Adapters, _: Any
) -> bool:
    is_frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
    are_trained = lora.down.requires_grad and lora.up.requires_grad
    return x.dim() == 2 and is_frozen and are_trained and _are_leaves(lora.down, lora.up)


def _are_leaves(weight: Tensor, bias: Tensor | None = None) -> bool:
    """Return whether a form may add to these weights' `.grad`. A computed weight has none."""
    return weight.is_leaf and (bias is None or bias.is_leaf)


def _is_quantized(_: Tensor, weight: Any, *__: Any) -> bool:
    return type(weight) is QuantizedMatrix


def _kernel_dequantizes(rows: QuantizedRows, dtype: torch.dtype, **_: Any) -> bool:
    return dtype in KERNEL_DTYPES and _on_kernels(rows.scales)


def _bitsandbytes_dequantizes(rows: QuantizedRows, dtype: torch.dtype, **_: Any) -> bool:
    takes_it = rows.kind == "nf4" and rows.codes.is_cuda and dtype.itemsize <= 4
    return takes_it and quantized.bitsandbytes_fault(rows.codes.device) is None


def _kernel_takes_product(x: Tensor, weight: Tensor, *_: Any) -> bool:
    return (
        x.shape[0] * weight.numel() >= _MIN_MULTIPLICATIONS
        and _torch_multiplies_slowly(x.dtype)
        and not _is_quantized(x, weight)
        and _both_on_kernels(x, weight)
    )


def _kernel_takes_few_rows(x: Tensor, weight: Tensor, _: Any) -> bool:
    return (
        x.is_cpu
        and (_MIN_FP32_ROWS if x.dtype == torch.float32 else 1) <= x.shape[0] <= _MAX_FEW_ROWS
        and weight.numel() >= _MIN_STREAMED_WEIGHTS
        and _torch_streams_slowly(x.dtype)
        and not _is_quantized(x, weight)
        and _both_on_kernels(x, weight)
    )


@cache
def _torch_streams_slowly(dtype: torch.dtype) -> bool:
    """Return whether the kernel for few rows, whose tiles fill AVX-512's registers, beats torch."""
    has_own_units = dtype == torch.bfloat16 and has_bf16_units()
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and not has_own_units


def _kernel_takes_decoding_linear(
    inputs: decoding_products.LinearInput, weight: Weight, _: Any, context: Context, *__: Any
) -> bool:
    x = inputs.x if isinstance(inputs, decoding_products.Normalized) else inputs
    if not _on_kernels(x) or context.dtype is torch.float16:
        return False
    if isinstance(weight, QuantizedMatrix):
        return weight.has_integer_products
    return (
        context.dtype is None
        and weight.dtype is torch.float32
        and weight.numel() >= _MIN_DECODING_WEIGHTS
        and x.shape[0] >= _MIN_FP32_ROWS
        and _has_avx()
    )


@cache
def _has_avx() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _kernel_takes_grad_weight(grad_weight: Tensor, _: Tensor, x: Tensor) -> bool:
    return grad_weight.dtype == torch.float32 and _kernel_takes_product(x, grad_weight)


@cache
def _torch_multiplies_slowly(dtype: torch.dtype) -> bool:
    """Return whether torch emulates this type on this CPU, or its MKL holds back, as on AMD's."""
    vectors, cpu_info = torch.backends.cpu.get_cpu_capability(), Path("/proc/cpuinfo")
    if dtype == torch.bfloat16:
        return vectors == "AVX2" or (vectors == "AVX512" and not has_bf16_units())
    is_amd = cpu_info.exists() and "AuthenticAMD" in cpu_info.read_text()
    return is_amd and vectors in ("AVX2", "AVX512")


def _kernel_takes_norm(x: Tensor, weight: Tensor, *_: Any) -> bool:
    return x.dim() == 2 and _both_on_kernels(x, weight)


def _kernel_takes_gating(x: Tensor, name: str) -> bool:
    return name in gating_kernel.SIGMOID_INPUTS and x.dim() == 2 and _on_kernels(x)


def _kernel_takes_dropout(x: Tensor, mask: Any, residual: Tensor | None) -> bool:
    return _both_on_kernels(x, residual) and (residual is None or residual.shape == x.shape)


def _gpu_takes_dropout(x: Tensor, mask: Any, residual: Tensor | None) -> bool:
    return _on_gpu(x) and (residual is None or residual.shape == x.shape)


def _kernel_takes_attention(qkv: Sequence[Tensor], bias: Tensor | None, _: Any) -> bool:
    return _both_on_kernels(qkv[0], bias) and all(x.dtype == qkv[0].dtype for x in qkv[1:])


def _gpu_fuses_attention(qkv: Sequence[Tensor], options: AttentionOptions) -> bool:
    """Return whether the arguments meet what all fused kernels ask."""
    query = qkv[0]
    if not _on_gpu(query) or query.itemsize > 4 or options.head_dim % ALIGNMENT:
        return False
    return (
        not options.soft_cap
        and len(options.queries.lengths) <= _MAX_SENTENCES
        and all(x.dtype == query.dtype and _is_aligned(x) for x in qkv)
        and (query.dtype != torch.bfloat16 or _is_ampere_or_newer(query.device))
        and (options.dropout is None or options.dropout.keep_rate > 0)
    )


def _is_aligned(matrix: Tensor) -> bool:
    row_stride, column_stride = matrix.stride()
    return column_stride == 1 and row_stride % ALIGNMENT == matrix.storage_offset() % ALIGNMENT == 0


def _flash_takes_attention(
    qkv: Sequence[Tensor], bias: Tensor | None, options: AttentionOptions
) -> bool:
    return (
        bias is None
        and options.keys.masked is None
        and qkv[0].itemsize == 2
        and options.head_dim
        <= (_MAX_DROPPING_FLASH_HEAD_DIM if options.dropout else _MAX_FLASH_HEAD_DIM)
        # For single queries, it regroups shared heads in a way that is meant for inference.
        and (options.heads == options.key_heads or options.queries.max_length > 1)
        and _gpu_fuses_attention(qkv, options)
        and _is_ampere_or_newer(qkv[0].device)
    )


def _efficient_takes_packed_attention(
    qkv: Sequence[Tensor], bias: Tensor | None, options: AttentionOptions
) -> bool:
    if qkv[0].is_meta:  # torch's backward pass fails there.
        return False
    is_plain = bias is None and options.dropout is None and options.keys.masked is None
    return is_plain and not options.has_window and _gpu_fuses_attention(qkv, options)


def _efficient_takes_padded_attention(
    qkv: Sequence[Tensor], bias: Tensor | None, options: AttentionOptions
) -> bool:
    queries, keys = options.queries, options.keys
    scores = len(keys.lengths) * options.heads * queries.max_length * keys.max_length
    return (
        (scores <= _MAX_MASK_SIZE or not options.needs_square_mask(bias))
        and (scores <= _MAX_DROPPED_SCORES or options.dropout is None)
        and _gpu_fuses_attention(qkv, options)
    )


def _sdpa_takes_attention(_: Any, bias: Tensor | None, options: AttentionOptions) -> bool:
    """Refuse dropout, which could not be drawn again, and long sentences' square masks."""
    if options.dropout or options.soft_cap or len(options.queries.lengths) > _MAX_SENTENCES:
        return False
    is_short = options.keys.max_length <= attentions.SHORT_SENTENCE
    return is_short or not options.needs_square_mask(bias)


def _kernel_takes_loss(logits: Tensor, *_: Any) -> bool:
    return len(logits) <= 2 and logits.is_contiguous() and _on_kernels(logits)


def _has_leaf_weights(logits: Tensor | projection.Projection, *_: Any) -> bool:
    """Return whether the logits are yet to be computed, from weights that have a `.grad`."""
    return isinstance(logits, projection.Projection) and logits.has_plain_weights()


FAST_FORMS: dict[Operator, list[Form]] = {
    # What layers call.
    activations.activation: [
        Form(activations.relu_in_place, lambda _, name, inplace=False: inplace and name == "relu"),
    ],
    activations.gated_activation: [
        Form(activations.KernelGating.run, _kernel_takes_gating),
        Form(activations.RecomputedGating.run, lambda _, name: name in activations.BACKWARD_PASSES),
    ],
    adapters.adapted_linear: [
        Form(adapters.accumulating_adapted_linear, _only_adapters_are_trained),
    ],
    attentions.attention: [
        Form(attentions.kernel_attention, _kernel_takes_attention),
        Form(fused_attention.flash_attention, _flash_takes_attention),
        Form(fused_attention.packed_efficient_attention, _efficient_takes_packed_attention),
        Form(fused_attention.padded_efficient_attention, _efficient_takes_padded_attention),
        Form(attentions.sdpa_attention, _sdpa_takes_attention),
    ],
    dropouts.dropout: [
        Form(dropouts.KernelDropout.run, _kernel_takes_dropout),
        Form(dropouts.GPUDropout.run, _gpu_takes_dropout),
    ],
    embeddings.embedding: [
        Form(
            embeddings.AccumulatingEmbedding.run,
            lambda _, table, fixed_row: table.is_leaf and type(table) is not QuantizedMatrix,
        ),
    ],
    linears.linear: [
        Form(
            linears.accumulating_linear,
            lambda x, weight, bias, _: x.dim() == 2 and _are_leaves(weight, bias),
        ),
    ],
    norms.head_norm: [Form(norms.KernelHeadNorm.run, _both_on_kernels)],
    norms.layer_norm: [
        Form(
            norms.kernel_layer_norm,
            lambda x, w, b, _: _kernel_takes_norm(x, w) and _are_leaves(w, b),
        ),
        Form(norms.KernelNormWithComputedWeights.run, _kernel_takes_norm),
    ],
    prefixes.repeat_prefix: [Form(prefixes.GatheringRepeatPrefix.run, lambda *_: True)],
    rotations.rotary: [
        Form(rotations.kernel_rotary, _both_on_kernels),
        Form(rotations.four_pass_rotary, lambda *_: True),
    ],
    # What objectives call.
    losses.cross_entropy: [
        Form(cross_entropy_kernel.cross_entropy, _kernel_takes_loss),
        Form(losses.in_place_cross_entropy, lambda logits, *_: len(logits) == 1),
        Form(losses.two_view_cross_entropy, lambda logits, *_: len(logits) == 2),
    ],
    projection.projected_loss: [Form(projection.eager_projected_loss, _has_leaf_weights)],
    projection.label_log_probs: [Form(projection.recomputed_label_log_probs, _has_leaf_weights)],
    # What decoding calls.
    decoding.cached_attention: [Form(decoding_kernels.cached_attention, _both_on_kernels)],
    decoding_products.decoding_linear: [
        Form(decoding_products.kernel_decoding_linear, _kernel_takes_decoding_linear),
    ],
    decoding.log_softmax: [Form(candidate_kernels.log_softmax, _on_kernels)],
    decoding.top_candidates: [
        Form(candidate_kernels.top_candidates, _on_kernels),
        Form(decoding.grouped_top_candidates, lambda *_: True),
    ],
    decoding.top_continuations: [Form(candidate_kernels.top_continuations, _on_kernels)],
    # What the forms above call, outside autograd.
    quantized.dequantize: [
        Form(dequantize_kernel.dequantize, _kernel_dequantizes),
        Form(quantized.dequantize_with_bitsandbytes, _bitsandbytes_dequantizes),
        Form(
            quantized.dequantize_int8_in_one_launch,
            lambda rows, dtype, **_: rows.kind == "int8" and _on_gpu(rows.codes),
        ),
    ],
    products.linear_forward: [
        Form(quantized_products.quantized_linear_forward, _is_quantized),
        Form(products.few_rows_linear_forward, _kernel_takes_few_rows),
        Form(products.kernel_linear_forward, _kernel_takes_product),
        Form(gpu_products.aligned_linear_forward, _has_unaligned_outputs),
    ],
    products.linear_grad_input: [
        Form(quantized_products.quantized_linear_grad_input, _is_quantized),
        Form(products.kernel_linear_grad_input, _kernel_takes_product),
        Form(gpu_products.aligned_linear_grad_input, _has_unaligned_outputs),
        Form(
            gpu_products.wide_linear_grad_input,
            lambda x, weight, dtype: _widens_on_gpu(x, dtype) and not _is_quantized(x, weight),
        ),
    ],
    products.add_grad_weight: [
        Form(products.kernel_add_grad_weight, _kernel_takes_grad_weight),
        Form(
            products.add_grad_weight_in_panels,
            lambda grad_weight, _, x: (
                x.dtype != grad_weight.dtype and _both_on_kernels(grad_weight, x)
            ),
        ),
        Form(gpu_products.aligned_add_grad_weight, lambda w, _, x: _has_unaligned_outputs(x, w)),
        Form(gpu_products.wide_add_grad_weight, lambda w, _, x: _widens_on_gpu(x, w.dtype)),
    ],
    products.add_grad_bias: [
        Form(products.kernel_add_grad_bias, _both_on_kernels),
        Form(gpu_products.batched_add_grad_bias, _on_gpu),
    ],
}


def install() -> None:
    """Give every operator its faster forms, or with PIPETRAIN_KERNELS=0 none."""
    references_only = os.environ.get("PIPETRAIN_KERNELS", "").strip() == "0"
    for operator, forms in FAST_FORMS.items():
        operator.forms = () if references_only else forms
