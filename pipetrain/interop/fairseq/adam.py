"""Finding each parameter's moments in fairseq's optimiser state, which numbers them."""

from typing import Any

from torch import Tensor

from pipetrain.interop.fairseq.weights import is_unused
from pipetrain.optimizers.adam import MOMENTS


def read_moments(
    optimizer: dict[str, Any], parameters: dict[str, Tensor]
) -> tuple[dict[str, dict[str, Tensor]], dict[str, int]] | None:
    """Return Adam's moments and step counts by parameter name, or None if they do not match."""
    groups = optimizer.get("param_groups", [])
    states = [optimizer["state"].get(number) for group in groups for number in group["params"]]
    used = [name for name in parameters if not is_unused(name)]
    sizes = [tensor.numel() for tensor in parameters.values()]
    # With --fp16, Adam sees one flat float32 copy of all the parameters.
    is_flat = len(states) == 1
    if not is_flat and len(states) != len(parameters):
        return None

    moments = {}
    for moment in MOMENTS:
        values: Any = [_read_moment(state, moment) if state else None for state in states]
        if is_flat:
            if values[0] is None or values[0].numel() != sum(sizes):
                return None
            values = values[0].split(sizes)
        named = dict(zip(parameters, values, strict=True))
        if any(named[n] is None or named[n].numel() != parameters[n].numel() for n in used):
            return None
        moments[moment] = {name: named[name].view_as(parameters[name]) for name in used}
    by_name = dict(zip(parameters, states * len(parameters) if is_flat else states, strict=True))
    # Apex's fused Adam counts steps in the group.
    return moments, {name: int(groups[0].get("step") or by_name[name]["step"]) for name in used}


def _read_moment(state: dict[str, Tensor], moment: str) -> Tensor:
    """Return one moment, undoing the scale that --fp16-adam-stats stores it with."""
    scale = state.get(f"{moment}_scale")
    return state[moment] if scale is None else state[moment] * scale
