"""A projection, whose weight's gradient may wait for a pass of its own."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from pipetrain.models.layers.lora import LoRA
from pipetrain.models.layers.options import Stack
from pipetrain.models.layers.products import add_product, add_rows, project, project_back
from pipetrain.models.layers.sublayer import Sublayer
from pipetrain.models.layers.tape import gradient_of
from pipetrain.runtime.context import Context

BERT_DEVIATION = 0.02


def drawn(draw: Callable[[Tensor], object], *shape: int) -> nn.Parameter:
    """A new weight. One that is only an outline, on the meta device, needs no values."""
    weight = torch.empty(shape)
    if not weight.is_meta:
        draw(weight)
    return nn.Parameter(weight)


def _roles(parts: dict[str, int]) -> tuple[str, ...]:
    return tuple("ffn_in" if name == "ffn_gate" else name for name in parts)


def _add_gradients(weight: Tensor, bias: Tensor | None, slopes: Tensor, x: Tensor | None) -> None:
    if x is not None:
        add_product(gradient_of(weight), slopes, x)
    if bias is not None and bias.requires_grad:
        add_rows(gradient_of(bias), slopes)


class Linear(Sublayer):
    """A matrix for each of `parts`, stacked. Each starts as torch's, or as Xavier's with `gain`."""

    def __init__(
        self,
        stack: Stack,
        inputs: int,
        parts: dict[str, int],
        gain: float = 0,
        zero_bias: bool = False,
    ) -> None:
        super().__init__()
        self.parts, bert, rows = parts, stack.first_weights == "bert", sum(parts.values())
        self.roles, self.stacked_parts, outputs = _roles(parts), len(parts), max(parts.values())
        self.part_sizes = dict.fromkeys(("weight", "bias"), tuple(parts.values()))
        bound = gain * (6 / (inputs + outputs)) ** 0.5 if gain else inputs**-0.5
        bias_bound = 0 if zero_bias or bert else inputs**-0.5
        self.weight = drawn(
            lambda t: t.normal_(std=BERT_DEVIATION) if bert else t.uniform_(-bound, bound),
            rows,
            inputs,
        )
        self.bias = (
            drawn(lambda t: t.uniform_(-bias_bound, bias_bound), rows) if stack.bias else None
        )
        self.lora: LoRA | None = None

    def forward(self, context: Context, x: Tensor, pulled: bool = True) -> Tensor:
        """Unless `pulled`, x needs no gradient."""
        weight, bias, given = self.weight, self.bias, x.dtype
        if context.dtype is not None:
            x = x.to(context.dtype)
        cast = context.cast(weight)
        projected = project(x, cast, context.cast(bias))
        pull_adapter = None if self.lora is None else self.lora(x, projected)
        if context.tape is None:
            return projected
        kept, backward = x if weight.requires_grad else None, context.backward

        def pull(slopes: Tensor) -> Tensor | None:
            slopes = slopes if slopes.dtype == cast.dtype else slopes.to(cast.dtype)
            if kept is not None or (bias is not None and bias.requires_grad):
                backward.for_weights(partial(_add_gradients, weight, bias, slopes, kept))
            found = project_back(slopes, cast) if pulled else None
            if pull_adapter:
                pull_adapter(slopes, found)
            return found if found is None or found.dtype == given else found.to(given)

        context.tape.append(pull)
        return projected
