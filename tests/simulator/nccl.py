"""NCCL, as gloo on the same memory, in groups that take only dense tensors on this rank's GPU."""

from functools import wraps

import torch
import torch.distributed as dist

from tests.simulator import shim
from tests.simulator.costs import tensors_in
from tests.simulator.kernels import check

_METHODS = ("allreduce", "broadcast", "allgather", "reduce", "gather", "scatter", "send", "recv")
_devices = {}
"""By the name of each NCCL group: the GPU that it is bound to, or None until it is used."""


def _making_gloo(make_group):
    @wraps(make_group)
    def call(*args, backend=None, **kwargs):
        group = make_group(*args, backend="gloo" if backend == "nccl" else backend, **kwargs)
        if isinstance(group, dist.ProcessGroup):
            _devices.pop(group.group_name, None)
            if backend == "nccl":
                _devices[group.group_name] = None
        return group

    return call


def _to_host(value):
    if isinstance(value, list):
        return [_to_host(item) for item in value]
    return shim.on_host(value) if isinstance(value, torch.Tensor) and value.is_cuda else value


def _on_host(name):
    method = getattr(dist.ProcessGroup, name)

    def call(group, *args, **kwargs):
        for tensor in tensors_in(args):
            if group.group_name in _devices:
                check(tensor.is_cuda, "No backend type associated with device type cpu")
                check(tensor.is_contiguous(), "Tensors must be contiguous")
                device = _devices[group.group_name] = _devices[group.group_name] or tensor.device
                check(tensor.device == device, f"the group is on {device}, not {tensor.device}")
            elif name in ("send", "recv"):
                check(tensor.is_cpu, f"gloo cannot {name} a tensor on {tensor.device}")
        return method(group, *map(_to_host, args), **kwargs)

    return call


def install():
    dist.is_nccl_available = lambda: True
    dist.new_group = _making_gloo(dist.new_group)
    for name in _METHODS:
        setattr(dist.ProcessGroup, name, _on_host(name))
