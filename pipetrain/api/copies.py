"""A lane's own copies, for one call, of what belongs to the caller or to another lane.

Each lane then has gradients of its own, and they are summed afterwards in a fixed order.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

Owners = dict[nn.Module | Tensor, int]


def find_owners(modules: Sequence[nn.Module], lanes: Sequence[int]) -> tuple[Owners, set[int]]:
    """Give each weight, and each module with buffers, to the first lane that uses it.

    Also return the indices of the blocks that use something which another lane owns.
    """
    owners: Owners = {}
    sharers = set()
    for index, (module, lane) in enumerate(zip(modules, lanes, strict=True)):
        for part in module.modules():
            stateful = [part] if part._buffers else []
            for held in [*stateful, *part._parameters.values()]:
                if held is not None and owners.setdefault(held, lane) != lane:
                    sharers.add(index)
    return owners, sharers


class LaneCopies:
    """Makes and remembers one lane's copies of tensors and modules."""

    def __init__(self, lane: int, device: str, owners: Owners) -> None:
        self._lane, self._device, self._owners = lane, device, owners
        self._tensors: dict[Tensor, Tensor] = {}
        self.originals: dict[nn.Module, nn.Module] = {}

    def tensor(self, tensor: Tensor) -> Tensor:
        """Return the lane's detached copy of a tensor. On the same device, it shares the memory."""
        if tensor not in self._tensors:
            copied = tensor.detach().to(self._device)
            self._tensors[tensor] = copied.requires_grad_() if tensor.requires_grad else copied
        return self._tensors[tensor]

    def module(self, module: nn.Module) -> nn.Module:
        """Return the module, or a shallow copy in which all that other lanes own is replaced."""
        children = {n: m if m is None else self.module(m) for n, m in module._modules.items()}
        weights = {
            name: self.tensor(weight) if weight is not None and self._is_foreign(weight) else weight
            for name, weight in module._parameters.items()
        }
        parts = zip(
            [*children.values(), *weights.values()],
            [*module._modules.values(), *module._parameters.values()],
            strict=True,
        )
        if not self._is_foreign(module) and all(new is old for new, old in parts):
            return module
        buffers = {n: t if t is None else self.tensor(t) for n, t in module._buffers.items()}
        clone = object.__new__(type(module))
        vars(clone).update(vars(module), _modules=children, _parameters=weights, _buffers=buffers)
        self.originals[clone] = module
        return clone

    def _is_foreign(self, held: nn.Module | Tensor) -> bool:
        """Return whether another lane owns this weight or module."""
        return self._owners.get(held, self._lane) != self._lane

    def gradients(self) -> list[tuple[Tensor, Tensor]]:
        """Return each original tensor with the gradient that its copy has collected."""
        return [
            (original, copied.grad.to(original.device))
            for original, copied in self._tensors.items()
            if copied.grad is not None
        ]


def return_gradients(copies: Sequence[LaneCopies]) -> None:
    """Pass the copies' gradients to their originals.

    One backward pass serves all of them, since the inputs of all chunks may come from one graph.
    """
    if pairs := [pair for lane in copies for pair in lane.gradients()]:
        torch.autograd.backward([pair[0] for pair in pairs], [pair[1] for pair in pairs])
