"""The feed-forward activations."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from pipetrain.operators.dispatch import Operator

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_accurate": partial(F.gelu, approximate="tanh"),
    "gelu_fast": partial(F.gelu, approximate="tanh"),
    "relu_squared": lambda x: (rectified := x.relu()) * rectified,
    "swish": F.silu,
    "tanh": torch.tanh,
    "linear": lambda x: x,
}


@Operator
def activation(x: Tensor, name: str, inplace: bool = False) -> Tensor:
    """Apply the activation that fairseq calls `name`. With `inplace`, x may be overwritten."""
    return ACTIVATIONS[name](x)


@Operator
def gated_activation(x: Tensor, name: str) -> Tensor:
    """Return `activation(gate) * up`, where the gate is the first half of each row of x."""
    gate, up = x.chunk(2, -1)
    return ACTIVATIONS[name](gate) * up


def relu_in_place(x: Tensor, name: str, inplace: bool) -> Tensor:
    return x.relu_()
