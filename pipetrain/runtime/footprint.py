"""The memory that a lane needs to decode, from the shapes of its weights."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipetrain.planning.blocks import Block
from pipetrain.runtime.quantized import QuantizedMatrix, quantized_in

_STATE_BYTES = 16  # For each number of a token's state: four copies in fp32, about a residual sum.


class Footprint(NamedTuple):
    """The bytes that decoding takes on one lane."""

    weights: int
    casts: int
    """The weights' copies in the precision in which to multiply."""
    cached: int
    """For each token of each batch in flight."""
    gathered: int
    """For each cached token, while a layer attends to it."""
    encoding: int
    """The activations of each source token."""
    stepping: int
    """The activations of each hypothesis."""
    outputs: int
    """The number of models whose logits the lane holds: none, unless it has the search."""
    dequantized: int = 0
    """The largest part of a quantised matrix that a product needs in that precision."""

    @staticmethod
    def of(
        blocks: Sequence[Block], modules: Mapping[str, nn.Module], dtype: torch.dtype | None
    ) -> "Footprint":
        """Size a lane that has these `modules`, of a model with these `blocks`."""
        itemsize, own = (dtype or torch.float).itemsize, [b for b in blocks if b.name in modules]
        weights = list(nn.ModuleList(modules.values()).parameters())
        quantized = quantized_in(modules.values())
        packed = {weight for matrix in quantized for weight in matrix.parameters()}
        to_cast = [w for w in weights if dtype and w.dtype != dtype and w not in packed]
        stepping = _activation_bytes((modules[b.name] for b in own if b.per_token), itemsize)
        has_caches = any(block.cached for block in blocks)
        return Footprint(
            weights=sum(weight.nbytes for weight in weights),
            casts=itemsize * sum(weight.numel() for weight in to_cast),
            cached=itemsize * sum(block.cached for block in own),
            # A model without caches computes all tokens anew in each step.
            gathered=itemsize * max(block.cached for block in own) if has_caches else stepping,
            encoding=_activation_bytes(modules.values(), itemsize),
            stepping=stepping,
            outputs=len(blocks[-1].reads) if blocks[-1].name in modules else 0,
            dequantized=itemsize * max((m.panel_rows * m.shape[1] for m in quantized), default=0),
        )


def _activation_bytes(modules: Iterable[nn.Module], itemsize: int) -> int:
    """Return a token's bytes at the widest product: two results of it, beside the token's state."""
    shapes = [
        weight.shape
        for module in modules
        for path, weight in [*module.named_parameters(), *module.named_modules()]
        if isinstance(weight, Tensor | QuantizedMatrix)
        if len(weight.shape) == 2 and "." in path  # A block's own matrix is a table of tokens.
    ]
    return max((2 * itemsize * shape[0] + _STATE_BYTES * min(shape) for shape in shapes), default=0)
