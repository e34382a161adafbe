"""The feed-forward activations, each with its derivative."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_aten = torch.ops.aten


class Activation(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    """It may overwrite its argument."""
    pull: Callable[[Tensor, Tensor], Tensor]
    """From the output's gradient, and the argument as `apply` has left it."""


_TANH_GELU = Activation(
    partial(F.gelu, approximate="tanh"), partial(_aten.gelu_backward.default, approximate="tanh")
)
ACTIVATIONS = {
    "relu": Activation(torch.relu_, lambda g, y: _aten.threshold_backward.default(g, y, 0)),
    "gelu": Activation(F.gelu, _aten.gelu_backward.default),
    "gelu_accurate": _TANH_GELU,
    "gelu_fast": _TANH_GELU,
    "relu_squared": Activation(lambda x: x.relu_() * x, lambda g, y: (g * y).mul_(2)),
    "swish": Activation(F.silu, _aten.silu_backward.default),
    "tanh": Activation(torch.tanh_, _aten.tanh_backward.default),
    "linear": Activation(lambda x: x, lambda g, _: g),
}
