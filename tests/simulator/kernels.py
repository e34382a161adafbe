"""Runs an operator on a simulated GPU: checks its devices, has the CPU do it, and counts it."""

from numbers import Number

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from tests.simulator import costs, counts, randomness, shim
from tests.simulator.cards import CARD
from tests.simulator.costs import tensors_in

# The host's work is hidden from autograd, autocast and dispatch modes, as a kernel's is.
_HIDDEN_FROM = (
    DispatchKeySet(DispatchKey.AutogradFunctionality)
    | DispatchKeySet(DispatchKey.ADInplaceOrView)
    | DispatchKeySet(DispatchKey.AutocastCPU)
    | DispatchKeySet(DispatchKey.Python)
    | DispatchKeySet(DispatchKey.PythonTLSSnapshot)
)
# Arguments that may be on the host, although they have dimensions.
_MAY_BE_ON_HOST = {
    "copy_": ("self", "src"),
    "index": ("indices",),
    "_index_put_impl_": ("indices",),
    "_foreach_addcmul": ("scalars",),
    "_foreach_addcmul_": ("scalars",),
    "_foreach_addcdiv": ("scalars",),
    "_foreach_addcdiv_": ("scalars",),
}


def check(condition, message):
    """Raise what torch's TORCH_CHECK raises."""
    if not condition:
        raise RuntimeError(message)


class HostTensor:
    """Marks a body's result that stays on the host."""

    def __init__(self, tensor):
        self.tensor = tensor


class Kernel:
    """An operator's CUDA kernel.

    `body` does the work on CPU tensors over the same memory, with the tensors' device as the
    current one. Without it, the CPU's kernel does.
    """

    def __init__(self, operator, body=None):
        self.operator, self.body = operator, body
        schema = operator._schema
        self.name = schema.name.removeprefix("aten::")
        self._names = [argument.name for argument in schema.arguments]
        self._tensor_names = [a.name for a in schema.arguments if str(a.type) == "Tensor"]
        written = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        self._changed = [argument.name for argument in written if not argument.is_out]
        self._outs = [argument.name for argument in written if argument.is_out]

    def __call__(self, *args, **kwargs):
        arguments = self.by_name(args, kwargs)
        previous = shim.current_device()
        with torch._C._ExcludeDispatchKeyGuard(_HIDDEN_FROM), torch._C.DisableTorchFunction():
            shim.set_device(self._common_device(arguments))
            try:
                result = self._run(arguments, len(args))
            finally:
                shim.set_device(previous)
            if counts.active and self.name not in costs.NO_LAUNCH:
                self._count(arguments, result)
            if costs.makes_host_wait(self.name, arguments):
                counts.record_host_wait()
        return result

    def by_name(self, args, kwargs):
        return dict(zip(self._names, args, strict=False)) | kwargs

    def count_launches(self, arguments):
        return 1

    def _common_device(self, arguments):
        """Return the index of the device. A scalar that is only read may be on the host."""
        exempt = _MAY_BE_ON_HOST.get(self.name, ())
        devices = set()
        for name, value in arguments.items():
            written = name in self._changed or name in self._outs
            for tensor in tensors_in([value]):
                if tensor.is_cuda or (name not in exempt and (tensor.dim() or written)):
                    devices.add(tensor.device)
        if self.name == "copy_":
            return (
                arguments["self"] if arguments["self"].is_cuda else arguments["src"]
            ).get_device()
        if len(devices) > 1:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self.operator} found "
                + " and ".join(sorted(map(str, devices)))
            )
        return shim.device_index(devices.pop() if devices else arguments.get("device"))

    def _run(self, arguments, positional):
        if not CARD.has_kernels and self.name != "copy_":
            raise RuntimeError(
                "CUDA error: no kernel image is available for execution on the device"
            )
        hosts = {}
        on_host = {name: _to_host(value, hosts) for name, value in arguments.items()}
        if "device" in on_host:
            on_host["device"] = torch.device("cpu")
        if "generator" in self._names:
            on_host["generator"] = randomness.host_generator(arguments.get("generator"))
        args = [on_host.pop(name) for name in self._names[:positional]]
        result = self._function(arguments)(*args, **on_host)

        written = {}
        for tensor in self._tensors(arguments, self._changed + self._outs):
            host = hosts.get(id(tensor), tensor)
            written[id(host)] = tensor
            if tensor.is_cuda:
                shim.follow_resize(tensor, host)
        return _to_device(result, written)

    def _function(self, arguments):
        if self.body:
            return self.body
        # A scalar that torch had wrapped in a tensor arrives as a number, so the overload differs.
        if any(isinstance(arguments.get(name), Number) for name in self._tensor_names):
            return self.operator.overloadpacket
        return self.operator

    def _count(self, arguments, result):
        inputs = self._tensors(arguments, [name for name in arguments if name not in self._outs])
        changed = self._tensors(arguments, self._changed)
        outputs = [t for t in tensors_in([result]) if not any(t is other for other in changed)]
        written = changed + outputs
        if not written or any(tensor.numel() for tensor in written):
            moved = costs.bytes_moved(self.name, inputs, changed, outputs)
            counts.record_launch(self.name, moved, self.count_launches(arguments))

    @staticmethod
    def _tensors(arguments, names):
        return tensors_in(arguments.get(name) for name in names)


def _to_host(value, hosts):
    """`hosts` keeps each result by its tensor's id, so that an argument given twice stays one."""
    if isinstance(value, Tensor) and value.is_cuda:
        if id(value) not in hosts:
            hosts[id(value)] = shim.on_host(value)
        return hosts[id(value)]
    return [_to_host(item, hosts) for item in value] if isinstance(value, list) else value


def _to_device(value, written):
    """`written` has the arguments that may be returned, by the ids of their CPU tensors."""
    if isinstance(value, Tensor):
        if id(value) in written:
            return written[id(value)]
        return shim.on_device(value, shim.current_device())
    if isinstance(value, list | tuple):
        return tuple(_to_device(item, written) for item in value)
    return value.tensor if isinstance(value, HostTensor) else value


def operator_names():
    """Return the names of ATen's operators that have no CUDA kernel yet, such as "add.Tensor"."""
    return [
        name.removeprefix("aten::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::") and not _has_kernel(name, "CUDA")
    ]


def find_operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def register(library, name, make_kernel):
    """Register the kernel that `make_kernel(operator)` returns when the operator is first used."""
    kernel = None

    def call(*args, **kwargs):
        nonlocal kernel
        kernel = kernel or make_kernel(find_operator(name))
        return kernel(*args, **kwargs)

    library.m.impl(name, "CUDA", call, False)


def install(library, bodies):
    """Give a CUDA kernel to the operators in `bodies`, and to the rest of those that the CPU has.

    torch composes all others from these.
    """
    for name in operator_names():
        if name in bodies or _runs_as_on_the_cpu(name):
            register(library, name, lambda operator, name=name: Kernel(operator, bodies.get(name)))


def _runs_as_on_the_cpu(name):
    if "for_cpu" in name or "mkldnn" in name:
        return False
    # `copy_` has one kernel for all devices, which calls the device's code without the dispatcher.
    return name == "copy_" or _has_kernel(f"aten::{name}", "CPU")


_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
