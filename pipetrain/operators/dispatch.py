"""What an operator is, and what its faster forms have in common."""

from collections.abc import Callable, Sequence
from functools import update_wrapper
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

ALIGNMENT = 8
"""A GPU's fastest 16-bit kernels need rows of a multiple of so many numbers."""


class Form(NamedTuple):
    """A faster way to compute an operator. Both functions take the operator's arguments."""

    run: Callable[..., Any]
    accepts: Callable[..., bool]

    @property
    def name(self) -> str:
        """The name of the function, or of the `FastFunction` whose `run` it is."""
        return getattr(self.run, "__self__", self.run).__name__


class Operator(Generic[P, R]):
    """A decorator that makes a plain torch function the reference of an operator."""

    def __init__(self, reference: Callable[P, R]) -> None:
        update_wrapper(self, reference)
        self.reference = reference
        self.forms: Sequence[Form] = ()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        for run, accepts in self.forms:
            if accepts(*args, **kwargs):
                return run(*args, **kwargs)
        return self.reference(*args, **kwargs)


class FastFunction(torch.autograd.Function):
    """An autograd function that costs the host little, since a chunk calls hundreds of them."""

    @classmethod
    def run(cls, *args: Any) -> Any:
        """Do what `apply` does, without its support for `torch.func` or, if unneeded, a graph."""
        if torch.is_grad_enabled():
            return super(torch.autograd.Function, cls).apply(*args)  # type: ignore[misc]
        return cls.forward(_NoGraph(), *args)


class _NoGraph:
    """Stands in for autograd's `ctx` where no backward pass follows."""

    needs_input_grad = (False,) * 8

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep nothing."""


def graph_anchor(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Return a trained weight for autograd to see, if it would otherwise leave the call out.

    A form that adds to `.grad` itself hides its weights from autograd, which would spend a node on
    each. It names them in `ctx.weights`, for those who walk the graph.
    """
    if x.requires_grad:
        return None
    return weight if weight.requires_grad else bias


def grad_buffer(weight: Tensor) -> Tensor:
    """Return `weight.grad` for a fast form to add to. Autograd would allocate one per chunk."""
    if (grad := weight.grad) is None:
        grad = weight.grad = torch.zeros_like(weight)
    return grad
