"""Backward passes that are written out, so that autograd sees a whole block as one operation.

That spares the host work, and lets each step keep less and work in place. While a block trains,
each step of its forward pass appends a pull to `context.tape`: a function from the gradient of the
step's output to that of its input, which also adds to the gradients of the step's weights. A pull
never changes its argument, since a weights pass may still need it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipetrain.runtime.context import Context

Pull = Callable[[Tensor], Any]


class Tape(list[Pull]):
    def __init__(self, pulls: Sequence[Pull] = ()) -> None:
        super().__init__(pulls)
        self.others: list[Tensor | None] = []
        """A pull puts here the gradient of the block's second input."""

    def cut(self, start: int) -> "Tape":
        """Take off the pulls from `start` on, which are those of a branch."""
        branch = Tape(self[start:])
        del self[start:]
        return branch

    def pull(self, gradient: Any) -> Any:
        """Each step's tensors are freed as soon as it is done."""
        while self:
            gradient = self.pop()(gradient)
        return gradient


def taped(
    context: Context, owner: nn.Module, run: Callable[..., Tensor], *inputs: Tensor
) -> Tensor:
    """`run(context, *inputs)`, recorded if an input or a weight of `owner` wants a gradient."""
    if torch.is_grad_enabled():
        if any(tensor.requires_grad for tensor in inputs):
            return _Taped.apply(context, run, None, *inputs)
        for weight in owner.parameters():
            if weight.requires_grad:  # Autograd must see one, or it would leave the block out.
                return _Taped.apply(context, run, weight, *inputs)
    return run(context, *inputs)


class _Taped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, context: Context, run: Callable, _: object, *inputs: Tensor) -> Tensor:
        context.tape = ctx.tape = Tape()
        try:
            return run(context, *inputs)
        finally:
            context.tape = None

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tape, wanted = ctx.tape, ctx.needs_input_grad[3:]
        found = [tape.pull(gradient), *tape.others]
        tape.others.clear()
        return None, None, None, *(g if w else None for g, w in zip(found, wanted, strict=False))


def by_autograd(
    function: Callable[..., Tensor], *inputs: Tensor
) -> tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]:
    """For a kernel that torch chooses: its result, and a pull to all of its inputs."""
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output = function(*leaves)
    return output.detach(), lambda gradient: torch.autograd.grad(output, leaves, gradient)


def gradient_of(weight: Tensor) -> Tensor:
    """Pulls add straight into it. Autograd would allocate a whole one for each chunk."""
    if (gradient := weight.grad) is None:
        gradient = weight.grad = torch.zeros_like(weight)
    return gradient
