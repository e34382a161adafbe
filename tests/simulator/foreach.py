"""Operators on lists of tensors, which CUDA runs many tensors to a launch if they are alike.

The rules are those of torch's ForeachUtils.h and MultiTensorApply.cuh under CUDA 12. CUDA also ends
a launch after 21 million elements. That is not counted: such a launch keeps the device busy for
longer than the host needs for the next, and without it a narrow model counts as a wide one does.
"""

import math

import torch
from torch._C import DispatchKey, DispatchKeySet

from tests.simulator.kernels import Kernel, check, operator_names, register

# By the number of lists that the kernel reads or writes.
_TENSORS_IN_A_LAUNCH = {1: 110, 2: 64, 3: 48, 4: 36, 5: 30}
_REDUCTIONS = ("_foreach_norm", "_foreach_max", "_foreach_powsum")
_FUSED_OPTIMIZERS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_")


class ForeachKernel(Kernel):
    def __call__(self, *args, **kwargs):
        arguments = self.by_name(args, kwargs)
        lists = _tensor_lists(arguments)
        if not self._has_fast_path(arguments, lists):
            # The CPU's kernel is a loop that calls the plain operator, on any device.
            return self.operator.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs)
        result = super().__call__(*args, **kwargs)
        if self.name.endswith("_"):
            torch.autograd.graph.increment_version(lists[0])
        return result

    def count_launches(self, arguments):
        lists = _tensor_lists(arguments)
        tensors = sum(tensor.numel() > 0 for tensor in lists[0])
        if self.name in _REDUCTIONS:
            # It zeroes a buffer, reduces pieces into it, and finishes 400 tensors a launch.
            return 1 + math.ceil(tensors / _TENSORS_IN_A_LAUNCH[1]) + math.ceil(tensors / 400)
        limit = _TENSORS_IN_A_LAUNCH[len(lists) + (not self.name.endswith("_"))]
        return math.ceil(tensors / (min(limit, 96) if "scalars" in arguments else limit))

    def _has_fast_path(self, arguments, lists):
        if not lists or not _are_alike(lists, may_convert=self.name == "_foreach_copy_"):
            return False
        first = lists[0][0]
        if self.name == "_foreach_norm" and arguments.get("ord", 2) not in (1, 2, math.inf):
            return False
        other = arguments.get("other")
        if isinstance(other, torch.Tensor) and other.is_cuda and other.dtype != first.dtype:
            return False
        # Integers keep the fast path only where the result is surely an integer too.
        return first.is_floating_point() or self.name in ("_foreach_copy_", "_foreach_zero_")


class FusedOptimizerKernel(Kernel):
    """It has no slow path."""

    def __call__(self, *args, **kwargs):
        arguments = self.by_name(args, kwargs)
        check(
            _are_alike(_tensor_lists(arguments)),
            "params, grads and their states must have same dtype, device, and layout",
        )
        steps = arguments.get("state_steps", [])
        check(all(step.is_cuda for step in steps), "state_steps must be on the device of params")
        return super().__call__(*args, **kwargs)

    def count_launches(self, arguments):
        lists = _tensor_lists(arguments)
        return math.ceil(len(lists[0]) / _TENSORS_IN_A_LAUNCH[len(lists)])


def _tensor_lists(arguments):
    return [
        value
        for name, value in arguments.items()
        if isinstance(value, list) and name != "state_steps"
        if value and isinstance(value[0], torch.Tensor)
    ]


def _are_alike(lists, may_convert=False):
    """Say whether the tensors are dense, of one type and device, and laid out as their partners."""
    first = lists[0]
    for tensors in lists:
        dtype = (tensors if may_convert else first)[0].dtype
        if len(tensors) != len(first):
            return False
        for tensor, partner in zip(tensors, first, strict=True):
            if tensor.dtype != dtype or tensor.device != first[0].device:
                return False
            if _layout(tensor) != _layout(partner):
                return False
    return all(map(_is_dense, first))


def _is_dense(tensor):
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride)[::-1]).is_contiguous()


def _layout(tensor):
    return [
        (n, step if n > 1 else 0) for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]


def install(library):
    for name in operator_names():
        if name.startswith("_foreach_") and not name.endswith("out"):
            register(library, name, ForeachKernel)
        elif name.partition(".")[0] in _FUSED_OPTIMIZERS:
            register(library, name, FusedOptimizerKernel)
