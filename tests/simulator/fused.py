"""Dropout, norms and softmax, where CUDA's kernels differ from the CPU's or the CPU has none.

The rules are those of Dropout.cu, layer_norm_kernel.cu and SoftMax.cu in torch's native/cuda.
"""

import torch

from tests.simulator import randomness
from tests.simulator.kernels import check

aten = torch.ops.aten


def _widen(tensor):
    """Return the tensor in the type that a kernel computes in."""
    return None if tensor is None else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _narrow(tensors, dtype):
    return tuple(None if tensor is None else tensor.to(dtype) for tensor in tensors)


def _check_same_type(x, *others):
    for other in others:
        if other is not None:
            check(other.dtype == x.dtype, f"expected scalar type {x.dtype} but found {other.dtype}")


def fused_dropout(x, keep, generator):
    mask = torch.empty_like(x, dtype=torch.bool)
    mask.copy_(torch.rand(x.shape, generator=generator, dtype=torch.float32) < keep)
    return masked_scale(x, mask, 1 / keep if keep else 0.0), mask


def fused_dropout_with_bytes(x, keep, generator):
    """Unlike `native_dropout`, it takes the probability of keeping, and gives a mask of uint8."""
    output, mask = fused_dropout(x, keep, generator)
    return output, mask.to(torch.uint8)


def native_dropout(x, p, train):
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    return fused_dropout(x, 1 - p, randomness.host_generator())


def masked_scale(x, mask, scale):
    return (_widen(x) * mask * scale).to(x.dtype)


def masked_scale_with_bytes(x, mask, scale):
    check(mask.dtype == torch.uint8, "mask should be torch.uint8 dtype")
    return masked_scale(x, mask, scale)


def native_dropout_backward(grad, mask, scale):
    check(mask.dtype == torch.bool, f"Mask should be Bool Scalar Type {mask.dtype}")
    return masked_scale(grad, mask, scale)


def layer_norm(x, shape, weight, bias, eps):
    """Its weights must have the input's type, and its statistics are fp32."""
    _check_same_type(x, weight, bias)
    output, mean, rstd = aten.native_layer_norm(_widen(x), shape, _widen(weight), _widen(bias), eps)
    return output.to(x.dtype), mean, rstd


def layer_norm_backward(grad, x, shape, mean, rstd, weight, bias, wanted):
    _check_same_type(x, grad, weight, bias)
    _check_same_type(_widen(x), mean, rstd)
    grads = aten.native_layer_norm_backward(
        _widen(grad), _widen(x), shape, mean, rstd, _widen(weight), _widen(bias), wanted
    )
    return _narrow(grads, x.dtype)


def rms_norm(x, shape, weight, eps):
    _check_same_type(x, weight)
    wide, dims = _widen(x).contiguous(), tuple(range(-len(shape), 0))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    rstd = (wide.square().mean(dims, keepdim=True) + eps).rsqrt()
    output = wide * rstd if weight is None else wide * rstd * weight
    return output.to(x.dtype), rstd


def rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    _check_same_type(x, grad, weight)
    grad, normal = _widen(grad).contiguous(), _widen(x).contiguous() * rstd
    grad_normal = grad if weight is None else grad * weight
    along = (grad_normal * normal).mean(tuple(range(-len(shape), 0)), keepdim=True)
    grad_x = (grad_normal - normal * along) * rstd if wanted[0] else None
    grad_weight = (grad * normal).reshape(-1, *shape).sum(0) if wanted[1] else None
    return _narrow((grad_x, grad_weight), x.dtype)


def _into(out, result):
    if out is None:
        return result
    _check_same_type(result, out)
    return out.resize_(result.shape).copy_(result)


def _softmax(operator):
    def body(x, dim, half_to_float, *, out=None):
        check(
            not half_to_float or x.dtype == torch.float16,
            "conversion is supported for Half type only",
        )
        result = operator(_widen(x), dim, False)
        return _into(out, result if half_to_float else result.to(x.dtype))

    return body


def _softmax_backward(operator):
    def body(grad, output, dim, input_dtype, *, out=None, grad_input=None):
        check(
            grad.dtype == input_dtype
            or (grad.dtype, input_dtype) == (torch.float32, torch.float16),
            "expected input and grad types to match, or input to be at::Half and grad to be "
            "at::Float",
        )
        _check_same_type(grad, output)
        grad = _widen(grad)
        result = operator(grad, _widen(output), dim, grad.dtype).to(input_dtype)
        return _into(grad_input if out is None else out, result)

    return body


BODIES = {
    "_fused_dropout": fused_dropout_with_bytes,
    "_masked_scale": masked_scale_with_bytes,
    "native_dropout": native_dropout,
    "native_dropout_backward": native_dropout_backward,
    "native_layer_norm": layer_norm,
    "native_layer_norm_backward": layer_norm_backward,
    "_fused_rms_norm": rms_norm,
    "_fused_rms_norm_backward": rms_norm_backward,
}
for _name in ("_softmax", "_log_softmax"):
    BODIES[_name] = BODIES[f"{_name}.out"] = _softmax(getattr(aten, _name))
    _name += "_backward_data"
    BODIES[_name] = BODIES[f"{_name}.out"] = _softmax_backward(getattr(aten, _name))
