"""What CTranslate2's translators and generators share: filling specs with weights, and saving."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from pipetrain.interop.exports.model import ExportModel, unsupported_error
from pipetrain.models.layers.stack import Stack

_ACTIVATIONS = {
    **{"relu": "RELU", "gelu": "GELU", "swish": "SWISH", "tanh": "Tanh"},
    **{"gelu_accurate": "GELUTanh", "gelu_fast": "GELUTanh"},
}
_MOST_BYTES = 2**32 - 1  # Of one tensor in its file.

Read = Callable[[str], Tensor | None]
"""Returns one of our weights in float32, or None if the model has none of that name."""


def weight_reader(model: ExportModel) -> Read:
    """Return a function that reads the model's weights, and a tied one only once."""
    read_once = cache(lambda key: model.weights.read(key).float())

    def read(name: str) -> Tensor | None:
        key = f"model/{model.tie_owners.get(name, name)}"
        return read_once(key) if key in model.weights.specs else None

    return read


def activation(specs: Any, stack: Stack) -> Any:
    """Return CTranslate2's name for the stack's activation, or refuse it."""
    if stack.activation not in _ACTIVATIONS:
        what = f"it has no activation {stack.activation}"
        raise unsupported_error("CTranslate2", what, "Use --format huggingface.")
    return getattr(specs.Activation, _ACTIVATIONS[stack.activation])


def check_sizes(model: ExportModel, quantization: str | None) -> None:
    """Refuse a model with a weight that is too large for CTranslate2's file."""
    name = quantization or "float32"
    width = 1 if name.startswith("int8") else 4 if name == "float32" else 2
    key, spec = max(model.weights.specs.items(), key=lambda item: item[1].size)
    if spec.size * width > _MOST_BYTES:
        what = f"{key.removeprefix('model/')} has over 4 GiB in {name}"
        advice = "Give --quantization a smaller type, such as bfloat16 or int8."
        raise unsupported_error("CTranslate2", what, advice)


def fill_linear(spec: Any, name: str, read: Read) -> None:
    spec.weight = read(f"{name}.weight")
    if (bias := read(f"{name}.bias")) is not None:
        spec.bias = bias


def fill_norm(spec: Any, name: str, stack: Stack, read: Read) -> None:
    spec.gamma = read(f"{name}.weight")
    if (bias := read(f"{name}.bias")) is not None:
        spec.beta = bias
    if stack.zero_centered_norm:
        spec.layer_norm_use_residual = True


def fill_feed_forward(spec: Any, name: str, stack: Stack, read: Read) -> None:
    """Copy a feed-forward layer's projections. CTranslate2 keeps a gated one's two halves apart."""
    fill_linear(spec.linear_0, f"{name}.expand", read)
    fill_linear(spec.linear_1, f"{name}.contract", read)
    if stack.gated:
        gate, up = spec.linear_0, spec.linear_0_noact
        gate.weight, up.weight = gate.weight.chunk(2)
        if gate.has_bias():
            gate.bias, up.bias = gate.bias.chunk(2)


def save(spec: Any, folder: Path, quantization: str | None) -> None:
    spec.validate()
    spec.optimize(quantization)
    spec.save(str(folder))
