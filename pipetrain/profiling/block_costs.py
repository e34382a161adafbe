"""Measures a model one block at a time, so that the whole of it never has to fit."""

import copy
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor, nn

from pipetrain.planning.blocks import Block
from pipetrain.planning.costs import BlockCost
from pipetrain.profiling.bench import Bench
from pipetrain.runtime.building import call_with_seed
from pipetrain.runtime.context import Backward, Context
from pipetrain.runtime.job import Chunk
from pipetrain.runtime.memory import TensorMemory, bytes_in
from pipetrain.runtime.optimizer import Optimizer, weight_roles
from pipetrain.runtime.stage import Values, annotate_errors, run_block
from pipetrain.runtime.values import is_differentiable, map_tensors, tensors_in


@dataclass(frozen=True)
class Sample:
    """The chunks to profile on."""

    typical: Sequence[Chunk]
    """Times are the mean over these chunks."""
    largest: Chunk
    """Memory is measured on this chunk."""


def profile_blocks(
    blocks: Sequence[Block],
    sample: Sample,
    bench: Bench,
    optimizer: Optimizer,
    dtype: torch.dtype | None = None,
    recomputing: bool = False,
    deferring: bool = False,
) -> list[BlockCost]:
    """Measure each block on the real outputs of those before it. No existing module is changed."""
    device = bench.place.device
    chunks = [sample.largest, *sample.typical]
    contexts = [Context(chunk.data.to(device), chunk.seed, dtype=dtype) for chunk in chunks]

    def profile(block: Block, flows: Sequence[Values]) -> tuple[BlockCost, list[Values]]:
        forked = [device] if bench.place.kind == "cuda" else []
        where = f"block {block.name} on {bench.place}"
        with torch.random.fork_rng(forked, device_type="cuda"), annotate_errors(where, "profiling"):
            return _profile_block(block, contexts, flows, bench, optimizer, recomputing, deferring)

    return measure_each_kind(blocks, len(chunks), profile)


def measure_each_kind(
    blocks: Sequence[Block],
    chunks: int,
    measure: Callable[[Block, Sequence[Values]], tuple[BlockCost, list[Values]]],
) -> list[BlockCost]:
    """Return every block's cost, calling `measure` only once for blocks that are alike.

    `measure` gets a block and each chunk's values, and returns the cost and each chunk's writes.
    """
    flows: list[Values] = [{} for _ in range(chunks)]
    measured: dict[Hashable, tuple[Block, BlockCost, list[Values]]] = {}
    costs = []
    for index, block in enumerate(blocks):
        shapes = tuple(t.shape for name in block.reads for t in tensors_in(flows[0][name]))
        key = (block.kind, shapes, len(block.writes), tuple(block.shares), block.variant)
        if block.kind and key in measured:
            measured_block, cost, written = measured[key]
        else:
            measured_block, (cost, written) = block, measure(block, flows)
            if block.kind:
                measured[key] = measured_block, cost, written
        ties = dict(zip(measured_block.shares.values(), block.shares.values(), strict=True))
        costs.append(replace(cost, tied={ties[tie]: size for tie, size in cost.tied.items()}))
        still_read = {name for later in blocks[index + 1 :] for name in later.reads}
        for flow, values in zip(flows, written, strict=True):
            flow.update(
                zip(block.writes, (values[name] for name in measured_block.writes), strict=True)
            )
            for name in flow.keys() - still_read:
                del flow[name]
    return costs


class BlockTrial:
    """A private copy of a block's module, run as a stage runs it."""

    def __init__(self, block: Block, module: nn.Module, device: str, deferring: bool) -> None:
        self.block, self._kind = block, "cuda" if device.startswith("cuda") else "cpu"
        self.module = copy.deepcopy(module).to(device).train()
        self.casts: dict[Tensor, Tensor] = {}
        self._backward = Backward(deferred=[] if deferring else None)

    def inputs(self, flow: Values) -> Values:
        """Copy the block's inputs into non-leaves, since a block may change them in place."""
        return map_tensors(
            lambda t: t.detach().requires_grad_(is_differentiable(t)).clone(),
            {name: flow[name] for name in self.block.reads},
        )

    def forward(self, context: Context, inputs: Values) -> Values:
        """Run the block under autocast, and return what it writes."""
        values, autocasting = dict(inputs), context.dtype is not None
        with torch.autocast(self._kind, context.dtype, enabled=autocasting, cache_enabled=False):
            block_context = replace(context, casts=self.casts, backward=self._backward)
            run_block(self.block, self.module, block_context, values)
        return {name: values[name] for name in self.block.writes}

    def backward(self, outputs: Values) -> None:
        # Any values will do for gradients, but a loss's must be its weight, and a metric has none.
        tensors = list(tensors_in(outputs))
        is_loss = bool(tensors) and all(tensor.dim() == 0 for tensor in tensors)
        roots = [(tensor, tensor.detach()) for tensor in tensors]
        self._backward.run([(tensors[0], torch.ones_like(tensors[0]))] if is_loss else roots)

    def passes(
        self, contexts: Sequence[Context], flows: Sequence[Values], recomputing: bool
    ) -> Iterator[None]:
        """Run each chunk, yielding after setting up, inference, forward, backward and weights."""
        for context, flow in zip(contexts, flows, strict=True):
            inputs, spare = self.inputs(flow), self.inputs(flow) if recomputing else None
            yield
            if spare is not None:
                with torch.no_grad():
                    self.forward(context, spare)
            yield
            outputs = self.forward(context, inputs)
            yield
            self.backward(outputs)
            yield
            self._backward.run_deferred()
            yield

    def warm_up(self, contexts: Sequence[Context], flows: Sequence[Values]) -> list[Values]:
        """Make what lasts (lazy weights, casts, gradients), and return each chunk's writes."""
        with torch.no_grad():
            written = [
                self.forward(c, self.inputs(f)) for c, f in zip(contexts, flows, strict=True)
            ]
        for weight in self.module.parameters():
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        return written

    def sizes(
        self, context: Context, flow: Values, written: Values, optimizer: Optimizer
    ) -> BlockCost:
        """Measure the block's memory, and return a cost whose times are zero."""
        inputs, context = self.inputs(flow), context.for_pass()
        # What a stage's blocks share, such as T5's mask, counts once: as a part of the peak.
        with TensorMemory() as shared:
            self.forward(context, self.inputs(flow))
        with TensorMemory() as memory:
            outputs = self.forward(context, inputs)
            kept = memory.held
            self.backward(outputs)
            waiting = memory.held
            self._backward.run_deferred()
            deferred = waiting - memory.held
        weights = self._weight_bytes(optimizer)
        resident, trained = weights.pop(None)
        roles = weight_roles(self.block, self.module, is_last=False)
        return BlockCost(
            forward=0.0,
            backward=0.0,
            resident=resident,
            trained=trained,
            matrices=sum(w.nbytes for w in roles if w.requires_grad and roles[w].is_matrix),
            tied={tie: size for tie, size in weights.items() if tie is not None},
            kept=kept,
            peak=memory.peak + shared.held,
            deferred=deferred,
            writes=[bytes_in(written[name]) for name in self.block.writes],
        )

    def _weight_bytes(self, optimizer: Optimizer) -> dict[str | None, tuple[int, int]]:
        """Return the resident and trained bytes of each tie, and under None of all the rest."""
        tie_of: dict[Tensor, str] = {
            self.module.get_parameter(p): tie for p, tie in self.block.shares.items()
        }
        sizes: dict[str | None, tuple[int, int]] = {None: (bytes_in([*self.module.buffers()]), 0)}
        for weight, role in weight_roles(self.block, self.module, is_last=False).items():
            resident, trained = weight.nbytes, 0
            if weight.requires_grad:
                trained = weight.nbytes
                state_elements = sum(map(math.prod, optimizer.state_shapes(weight, role).values()))
                resident += trained + state_elements * weight.itemsize  # Gradient and state.
            cast = self.casts.get(weight, weight)
            if cast.dtype != weight.dtype:
                resident += cast.nbytes
            before = sizes.get(tie_of.get(weight), (0, 0))
            sizes[tie_of.get(weight)] = before[0] + resident, before[1] + trained
        return sizes


def _profile_block(
    block: Block,
    contexts: Sequence[Context],
    flows: Sequence[Values],
    bench: Bench,
    optimizer: Optimizer,
    recomputing: bool,
    deferring: bool,
) -> tuple[BlockCost, list[Values]]:
    """Measure one block's memory and times, and return its cost and each chunk's writes."""
    copy_of = partial(BlockTrial, block, device=bench.place.device, deferring=deferring)
    trial = copy_of(call_with_seed(block.build, 0, block.name))
    (written,) = bench.run(partial(trial.warm_up, contexts, flows))
    (sizes,) = bench.run(partial(trial.sizes, contexts[0], flows[0], written[0], optimizer))
    trials = [trial, *(copy_of(trial.module) for _ in range(bench.at_once - 1))]
    for other in trials[1:]:
        other.warm_up([], [])
    whole, host = bench.time(
        [partial(each.passes, contexts[1:], flows[1:], recomputing) for each in trials]
    )
    cost = replace(
        sizes,
        inference=fmean(whole[1::5]),
        forward=fmean(whole[2::5]),
        backward=fmean(whole[3::5]),
        weights=fmean(whole[4::5]) if deferring else 0.0,
        launching=sum(fmean(host[n::5]) for n in (2, 3, 4)) if bench.place.kind == "cuda" else 0.0,
    )
    return cost, written
