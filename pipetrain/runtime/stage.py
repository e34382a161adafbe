"""A run of blocks with its own autograd graph for each chunk in flight."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from pipetrain.errors import RunError, UserError
from pipetrain.planning.blocks import Block, describe_type
from pipetrain.planning.plan import Plan
from pipetrain.planning.schedule import PassKind
from pipetrain.runtime.clock import LaneClock
from pipetrain.runtime.context import Backward, Context
from pipetrain.runtime.values import (
    CONTAINERS,
    hidden_tensors,
    is_differentiable,
    map_tensors,
    tensors_in,
)

Values = dict[str, Any]
Gradients = list[Tensor | None]
"""One for each tensor in a value."""


def run_block(block: Block, module: Callable, context: Context, values: Values) -> None:
    """Call a block's module on what it reads from `values`, and put there what it writes."""
    result = module(context.for_block(block.name), *[values[name] for name in block.reads])
    if len(block.writes) == 1:
        values[block.writes[0]] = result
    elif block.writes:
        values.update(zip(block.writes, result, strict=True))


@dataclass
class _InFlight:
    """What a stage keeps of a chunk between its forward and backward passes."""

    context: Context
    inputs: Values
    outputs: Values | None


class Stage:
    """Runs consecutive blocks. It detaches its inputs, so each chunk has its own autograd graph."""

    def __init__(
        self,
        plan: Plan,
        index: int,
        blocks: Sequence[Block],
        calls: Mapping[str, Callable],
        clock: LaneClock,
    ) -> None:
        """`calls` maps a block's name to its module or a method of it. Other blocks are skipped."""
        self.index, self._clock = index, clock
        self.place = plan.places[plan.lane_of[index]]
        self.blocks = [blocks[position] for position in plan.stages[index]]
        self.calls = [(block, calls[block.name]) for block in self.blocks if block.name in calls]
        self.incoming = plan.routes_into(index)
        self.outgoing = plan.routes_from(index)
        self.is_last = index == len(plan.stages) - 1
        self.outputs = blocks[-1].writes if self.is_last else [r.name for r in self.outgoing]
        self._in_flight: dict[int, _InFlight] = {}
        self._deferred: dict[int, Backward] = {}

    def reset(self) -> None:
        """Drop the chunks that a failed call may have left in flight."""
        self._in_flight.clear()
        self._deferred.clear()

    def infer(self, context: Context, inputs: Values) -> Values:
        """Run a forward pass without gradients."""
        with torch.no_grad():
            return self._run(context, inputs)

    def forward(self, chunk: int, context: Context, inputs: Values, recompute: bool) -> Values:
        """Run a forward pass that a backward pass will follow, and return its detached outputs.

        With `recompute`, only the inputs are kept, and `recompute()` must precede `backward()`.
        """
        inputs = {
            route.name: map_tensors(
                _leaf if route.has_gradient else Tensor.detach, inputs[route.name]
            )
            for route in self.incoming
        }
        context = replace(context, backward=Backward(context.backward.loss_weight))
        with (
            self._clock.span(PassKind.FORWARD, self.index, chunk),
            torch.set_grad_enabled(not recompute),
        ):
            outputs = self._run(context, inputs)
        self._in_flight[chunk] = _InFlight(context, inputs, None if recompute else outputs)
        return map_tensors(Tensor.detach, outputs)

    def recompute(self, chunk: int) -> None:
        """Repeat a chunk's forward pass, this time keeping its graph."""
        flight = self._in_flight[chunk]
        with self._clock.span(PassKind.RECOMPUTE, self.index, chunk), torch.enable_grad():
            flight.outputs = self._run(replace(flight.context, recomputing=True), flight.inputs)

    def backward(
        self, chunk: int, gradients: Sequence[tuple[str, Gradients]], defer: bool = False
    ) -> dict[str, Gradients]:
        """Return the gradients of the inputs, given those of the outputs by name.

        An output that several stages read is named several times. With `defer`, the weights'
        gradients are not whole until `backward_weights()` has been called.
        """
        flight = self._in_flight.pop(chunk)
        assert flight.outputs is not None
        backward = flight.context.backward
        if defer:
            backward.deferred, self._deferred[chunk] = [], backward
        if self.is_last:
            loss = flight.outputs[self.outputs[0]]
            gradients = [(self.outputs[0], [torch.full_like(loss, backward.loss_weight)])]
        roots = [
            (tensor, gradient)
            for name, received in gradients
            for tensor, gradient in zip(tensors_in(flight.outputs[name]), received, strict=True)
            if gradient is not None
        ]
        with self._clock.span(PassKind.BACKWARD, self.index, chunk):
            backward.run(roots)
        return {name: [t.grad for t in tensors_in(value)] for name, value in flight.inputs.items()}

    def backward_weights(self, chunk: int) -> None:
        """Compute the weights' gradients that a chunk's backward pass deferred."""
        with self._clock.span(PassKind.WEIGHTS, self.index, chunk):
            self._deferred.pop(chunk).run_deferred()

    def _run(self, context: Context, inputs: Values) -> Values:
        """Call the blocks in order under autocast, and return the values that leave the stage."""
        values, context = dict(inputs), context.for_pass()
        autocasting = context.dtype is not None
        # Autocast's cache would hand a cast made without gradients to a pass that needs them.
        with torch.autocast(
            self.place.kind, context.dtype, enabled=autocasting, cache_enabled=False
        ):
            for block, call in self.calls:
                run_block(block, call, context, values)
        for route in self.outgoing:
            _check_transferable(route.name, values[route.name])
        return {name: values[name] for name in self.outputs}

    def __str__(self) -> str:
        first, last = self.blocks[0].name, self.blocks[-1].name
        span = first if first == last else f"{first} to {last}"
        return f"stage {self.index} ({span}) on {self.place}"


def _check_transferable(name: str, value: Any) -> None:
    """Refuse a value that hides a tensor, which would lose its gradient or stay on its GPU."""
    for holder, tensor in hidden_tensors(value):
        if tensor.is_cuda or (tensor.requires_grad and not isinstance(tensor, nn.Parameter)):
            raise UserError(
                f"{name!r} goes to another stage, but has {describe_type(holder)} with a tensor "
                f"inside, which cannot travel. Put its tensors in {CONTAINERS}, or choose a "
                "balance that keeps its writer and readers in one stage."
            )


def _leaf(tensor: Tensor) -> Tensor:
    """Detach a tensor into a leaf that collects a gradient, if its type can have one."""
    return tensor.detach().requires_grad_(is_differentiable(tensor))


@contextmanager
def annotate_errors(where: object, doing: str) -> Iterator[None]:
    """Name the stage or lane in any error of the `with` block, with advice if memory ran out."""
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
