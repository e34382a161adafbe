"""What an operator's call costs on CUDA: the bytes that it moves, and whether the host waits."""

import math

import torch

NO_LAUNCH = {
    *("resize_", "set_", "is_set_to", "record_stream"),
    *("view_as_real", "view_as_complex"),
}
# The host needs a value from the device, which is the result or the result's size.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
# These do not read what they overwrite.
_OVERWRITING = {"copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_", "_foreach_copy_"}
# These read only the elements of `self` that an index picks.
_GATHERING = {"gather", "index", "index_select", "take", "nll_loss_forward"}
# These change only the elements of `self` that an index picks.
_SCATTERING = {
    *("scatter_", "scatter_add_", "scatter_reduce_", "put_"),
    *("index_add_", "index_copy_", "index_fill_", "_index_put_impl_"),
}


def tensors_in(values):
    """Return the tensors among the values, and in lists among them."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += tensors_in(value)
    return tensors


def makes_host_wait(name, arguments):
    if name == "copy_":
        target, source = arguments["self"], arguments["src"]
        if target.is_cuda and source.is_cuda:
            return False
        host = target if target.is_cpu else source
        return host.numel() > 0 and not (arguments.get("non_blocking") and host.is_pinned())
    if name in ("index", "_index_put_impl_"):
        indices = tensors_in(arguments["indices"])
        if name != "index" and _is_masked_fill(indices, arguments):
            return indices[0].is_cpu
        return any(index.is_cpu or index.dtype == torch.bool for index in indices)
    if name == "repeat_interleave":
        return arguments.get("output_size") is None
    return name in _WAITING


def _is_masked_fill(indices, arguments):
    """Say whether torch turns this assignment to `x[mask]` into `masked_fill_`."""
    values = arguments["values"]
    one_mask = len(indices) == 1 and indices[0].dtype == torch.bool
    return one_mask and values.is_cpu and values.numel() == 1 and not arguments.get("accumulate")


def bytes_moved(name, inputs, changed, outputs):
    """Return the bytes read and written, if each tensor passes through memory once.

    `changed` are the inputs that are written in place, and `outputs` all else that is written.
    """
    if name in _GATHERING:
        return _size(inputs[1:]) + 2 * _size(outputs)
    if name in _SCATTERING and changed:
        touched = max(tensor.numel() for tensor in inputs[1:]) * changed[0].itemsize
        return _size(inputs[1:]) + 2 * touched
    if name in _OVERWRITING:
        return _size(inputs) + _size(outputs)
    return _size(inputs) + _size(changed) + _size(outputs)


def _size(tensors):
    """Return the bytes of the distinct tensors. A broadcast dimension is read once."""
    distinct = {(t.data_ptr(), t.shape, t.stride()): t for t in tensors}.values()
    return sum(
        t.itemsize * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step)
        for t in distinct
    )
