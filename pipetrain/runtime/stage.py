"""A run of blocks with its own autograd graph for each chunk in flight."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from pipetrain.errors import RunError
from pipetrain.planning.blocks import Block, derive_seed
from pipetrain.planning.plan import Plan
from pipetrain.planning.schedule import Kind
from pipetrain.runtime.clock import LaneClock
from pipetrain.runtime.context import Context
from pipetrain.runtime.values import map_tensors, tensors_in

Values = dict[str, Any]
Gradients = list[Tensor | None]
"""One for each tensor in a value."""


def run_block(block: Block, module: nn.Module, context: Context, values: Values) -> None:
    """Call a block's module on what it reads from `values`, and put there what it writes."""
    own = replace(context, seed=derive_seed(context.seed, block.name))
    result = module(own, *(values[name] for name in block.reads))
    values.update(zip(block.writes, [result] if len(block.writes) == 1 else result, strict=True))


@dataclass
class _InFlight:
    context: Context
    inputs: Values
    outputs: Values | None


class Stage:
    """Inputs are detached, so the order of work lives in the schedule and not in one graph."""

    def __init__(
        self,
        plan: Plan,
        index: int,
        blocks: Sequence[Block],
        modules: Mapping[str, nn.Module],
        clock: LaneClock,
    ) -> None:
        self.index, self._clock = index, clock
        self.place = plan.places[plan.lane_of[index]]
        self.blocks = [blocks[position] for position in plan.stages[index]]
        self.modules = [modules[block.name] for block in self.blocks]
        self.incoming = plan.routes_into(index)
        self.outgoing = plan.routes_from(index)
        self.is_last = index == len(plan.stages) - 1
        self.outputs = blocks[-1].writes if self.is_last else [r.name for r in self.outgoing]
        self._in_flight: dict[int, _InFlight] = {}

    def start(self, training: bool) -> None:
        self._in_flight.clear()
        for module in self.modules:
            if module.training != training:
                module.train(training)

    def infer(self, context: Context, inputs: Values) -> Values:
        """A forward pass that no backward pass follows."""
        with torch.no_grad():
            return self._run(context, inputs)

    def forward(self, chunk: int, context: Context, inputs: Values, recompute: bool) -> Values:
        """With `recompute`, keep only the inputs; `recompute()` must then precede `backward()`."""
        inputs = map_tensors(lambda t: t.detach().requires_grad_(t.is_floating_point()), inputs)
        with (
            self._clock.span(Kind.FORWARD, self.index, chunk),
            torch.set_grad_enabled(not recompute),
        ):
            outputs = self._run(context, inputs)
        self._in_flight[chunk] = _InFlight(context, inputs, None if recompute else outputs)
        return map_tensors(Tensor.detach, outputs)

    def recompute(self, chunk: int) -> None:
        flight = self._in_flight[chunk]
        with self._clock.span(Kind.RECOMPUTE, self.index, chunk), torch.enable_grad():
            flight.outputs = self._run(replace(flight.context, recomputing=True), flight.inputs)

    def backward(
        self, chunk: int, gradients: Sequence[tuple[str, Gradients]]
    ) -> dict[str, Gradients]:
        """From the gradients of outputs to those of inputs. An output may be named repeatedly."""
        flight = self._in_flight.pop(chunk)
        assert flight.outputs is not None
        if self.is_last:
            loss = flight.outputs[self.outputs[0]]
            gradients = [(self.outputs[0], [torch.full_like(loss, flight.context.loss_scale)])]
        roots = [
            (tensor, gradient)
            for name, received in gradients
            for tensor, gradient in zip(tensors_in(flight.outputs[name]), received, strict=True)
            if gradient is not None and tensor.requires_grad
        ]
        with self._clock.span(Kind.BACKWARD, self.index, chunk):
            if roots:
                torch.autograd.backward([root[0] for root in roots], [root[1] for root in roots])
        return {name: [t.grad for t in tensors_in(value)] for name, value in flight.inputs.items()}

    def _run(self, context: Context, inputs: Values) -> Values:
        values = dict(inputs)
        lower = context.dtype is not None
        # Autocast's cache would hand a cast made without gradients to a pass that needs them.
        with torch.autocast(self.place.kind, context.dtype, enabled=lower, cache_enabled=False):
            for block, module in zip(self.blocks, self.modules, strict=True):
                run_block(block, module, context, values)
        return {name: values[name] for name in self.outputs}

    def __str__(self) -> str:
        first, last = self.blocks[0].name, self.blocks[-1].name
        span = first if first == last else f"{first} to {last}"
        return f"stage {self.index} ({span}) on {self.place}"


@contextmanager
def blame(where: object, doing: str) -> Iterator[None]:
    """Make a failure name its stage or lane."""
    try:
        yield
    except Exception as error:
        # The CPU allocator raises a plain RuntimeError.
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "CPUAllocator" in str(error):
            raise RunError(
                f"{where} ran out of memory in {doing}.\n"
                "  Try more --pipeline-chunks, --pipeline-checkpoint always, fewer blocks there "
                "(--pipeline-balance auto),\n  --bf16, or a lower --max-tokens with a higher "
                "--update-freq."
            ) from error
        error.add_note(f"in {doing} of {where}")
        raise
