"""Finding each parameter's moments in fairseq's optimiser state, which numbers them."""

from typing import Any

from torch import Tensor

from pipetrain.interop.fairseq.weights import is_unused
from pipetrain.optimizers.adam import MOMENTS


def read_moments(
    optimizer: dict[str, Any], parameters: dict[str, Tensor]
) -> tuple[dict[str, dict[str, Tensor]], dict[str, int]] | None:
    """Each moment and the step count, by parameter name; None where they cannot be matched."""
    groups = optimizer.get("param_groups", [])
    states = [optimizer["state"].get(number) for group in groups for number in group["params"]]
    used = [name for name in parameters if not is_unused(name)]
    sizes = [tensor.numel() for tensor in parameters.values()]
    # With --fp16, Adam sees one flat float32 copy of all the parameters.
    flat = len(states) == 1
    if not flat and len(states) != len(parameters):
        return None

    moments = {}
    for moment in MOMENTS:
        # --fp16-adam-stats stores each moment divided by a scale.
        scale = f"{moment}_scale"
        values = [s and (s[moment] * s[scale] if scale in s else s[moment]) for s in states]
        if flat:
            if values[0] is None or values[0].numel() != sum(sizes):
                return None
            values = values[0].split(sizes)
        named = dict(zip(parameters, values, strict=True))
        if any(named[n] is None or named[n].numel() != parameters[n].numel() for n in used):
            return None
        moments[moment] = {name: named[name].view_as(parameters[name]) for name in used}
    by_name = dict(zip(parameters, states * len(parameters) if flat else states, strict=True))
    # Apex's fused Adam counts steps in the group.
    return moments, {name: int(groups[0].get("step") or by_name[name]["step"]) for name in used}
