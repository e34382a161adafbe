"""One lane's part in each call of an engine."""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipetrain.planning.schedule import FORWARD_ONLY, is_bounded, make_schedule
from pipetrain.runtime.building import allocate_modules, build_modules
from pipetrain.runtime.context import Backward, Context
from pipetrain.runtime.decoding import Capacity, DecodeRequest, LaneDecoder
from pipetrain.runtime.footprint import Footprint
from pipetrain.runtime.groups import Groups, LinkGroup, tie_group
from pipetrain.runtime.job import Batch, Job, Totals, configure_torch
from pipetrain.runtime.lane import Lane, Round
from pipetrain.runtime.link import Link
from pipetrain.runtime.memory import (
    free_gpu_bytes,
    keep_freed_memory,
    return_freed_memory,
    spare_bytes,
)
from pipetrain.runtime.optimizer import OptimizerStep, weight_roles
from pipetrain.runtime.quantized import count_weights
from pipetrain.runtime.saving import SaveRequest
from pipetrain.runtime.stage import Values, annotate_errors
from pipetrain.runtime.weights import Inventory, Weights

_CPU_DECODERS = 4  # Threads; more of them mostly wait for the interpreter.


class Worker:
    """Builds and owns a lane's blocks. The workers of all lanes get each call at the same time."""

    joins_batches = True
    """Whether a bounded schedule runs through the batches of an update without a pause."""

    def __init__(
        self, job: Job, lane: int, link: Link, groups: Groups | None = None, replica: int = 0
    ) -> None:
        """Tied weights are summed over the link, unless `groups` already has their groups."""
        self.job, self._replica, plan = job, replica, job.plan
        self._place = place = plan.places[lane]
        self._where = f"the lane on {place} (stages {plan.stages_on(lane)})"
        configure_torch(job.tf32)
        if place.kind == "cpu":
            keep_freed_memory()
        with annotate_errors(self._where, "checking its device"):
            self._findings = job.check_device(place.device, job.dtype) if job.check_device else ()
        blocks = job.make_blocks()
        own = [blocks[i] for stage in plan.stages_on(lane) for i in plan.stages[stage]]
        with annotate_errors(self._where, "building its blocks"):
            if job.starts_empty:
                modules = allocate_modules(own, place.device)
            else:
                modules = build_modules(own, job.seed, place.device)
        roles = ChainMap(*(weight_roles(b, modules[b.name], b is blocks[-1]) for b in own))
        self.weights = Weights(modules, plan, lane, job.optimizer, roles, job.row_rules)
        self.lane = Lane(plan, lane, blocks, modules, link)
        self.lane.clock.enabled, self._updates = True, 0
        self._inference_context = Context(dtype=job.dtype)
        """Its casts serve all evaluation and decoding, until the weights may change."""
        self.groups = groups or Groups()
        self._ties = [tie for tie in plan.ties if lane in tie.lanes and len(tie.lanes) > 1]
        for tie in self._ties:
            name = tie_group(tie)
            self.groups.declare(name, partial(LinkGroup, name, tie.lanes, lane, link))

    def device_findings(self) -> list[str]:
        """Return what the job's `check_device` had to say about this lane's device."""
        return list(self._findings)

    def broadcast_tied_weights(self) -> None:
        """Give every copy of a tied weight the owner's initial value."""
        if not self.job.starts_empty:
            for tie in self._ties:
                weight = self.weights.tensors[tie.parameters[0]].detach()
                if tie.parameters[0] in self.weights.copies:
                    weight.zero_()
                self.groups[tie_group(tie)].sum_(weight)
        self.weights.restart_averages()

    def accumulate(self, batches: Sequence[Batch], loss_weight: float) -> Totals:
        """Run this replica's share of the batches forward and backward, from zero gradients."""
        clock, batches = self.lane.clock, batches[self._replica :: self.job.replicas]
        self._drop_casts()
        with (
            annotate_errors(self._where, "making room for gradients"),
            clock.span("clear gradients"),
        ):
            self.weights.zero_gradients()
        self.lane.start(training=True)
        context = Context(backward=Backward(loss_weight), dtype=self.job.dtype)
        if is_bounded(self.job.schedule) and self.joins_batches:
            batches = [[chunk for batch in batches for chunk in batch]]
        results = [
            r for batch in batches for r in self._run_schedule(batch, self.job.schedule, context)
        ]
        self.sum_gradients()
        with clock.span("gradient norm"):
            norm = self.weights.gradient_norm()
        last = clock.now()
        totals = _fetch_totals(results, norm)
        self._updates += 1
        report = clock.report(last, with_spans=self._updates <= self.job.traced_updates)
        # Every replica now has the same gradient, and it counts once.
        return replace(
            totals, squared_norm=0 if self._replica else totals.squared_norm, lanes=(report,)
        )

    def sum_gradients(self) -> None:
        """All-reduce the gradients of the tied weights that several lanes hold."""
        for tie in self._ties:
            if tie.parameters[0] in self.weights.trained:
                self.groups[tie_group(tie)].sum_(self.weights.gradient(tie.parameters[0]))

    def step(self, step: OptimizerStep) -> None:
        self._drop_casts()
        with (
            annotate_errors(self._where, "the optimiser's step"),
            self.lane.clock.span("optimiser"),
        ):
            self.weights.step(step)

    def evaluate(self, batches: Sequence[Batch]) -> Totals:
        """Run this replica's share of the batches forward, without dropout or gradients."""
        self.lane.start(training=False)
        context, share = self._inference_context, batches[self._replica :: self.job.replicas]
        # One round for all. A lane could run ahead into a second, and reuse its messages' keys.
        chunks = [chunk for batch in share for chunk in batch]
        with self.weights.use_averages(self.job.uses_average):
            results = self._run_schedule(chunks, FORWARD_ONLY, context) if chunks else []
        return _fetch_totals(results, torch.zeros((), device=self.weights.device))

    def evaluate_rows(self, batches: Sequence[Batch]) -> dict[int, list[float]]:
        """Return the last block's first value, a vector, for this replica's batches by their index.

        The weights are those that training changes, and never their moving averages.
        """
        self.lane.start(training=False)
        share = dict(list(enumerate(batches))[self._replica :: self.job.replicas])
        chunks = [chunk for batch in share.values() for chunk in batch]
        context = Context(dtype=self.job.dtype)
        results = self._run_schedule(chunks, FORWARD_ONLY, context) if chunks else []
        if not results:
            return {}
        vectors = (values[self.lane.blocks[-1].writes[0]] for values in results)
        return {
            index: torch.cat([next(vectors) for _ in batch]).tolist()
            for index, batch in share.items()
        }

    def decoding_capacity(self) -> Capacity:
        """Return how many batches this lane can decode at once, and the tokens it can cache."""
        footprint = Footprint.of(self.lane.blocks, self.weights.modules, self.job.dtype)
        gradient_bytes = sum(weight.nbytes for weight in self.weights.trained.values())
        spare = gradient_bytes + spare_bytes(self._place.device)
        tokens = spare / footprint.cached if footprint.cached else math.inf
        if self._place.kind == "cpu":
            return Capacity(self._decoders, tokens)
        return Capacity(self._decoders, tokens, ((footprint, self._free_for_decoding(footprint)),))

    def decode(self, requests: Sequence[DecodeRequest], in_flight: int) -> dict[int, Any]:
        """Decode this replica's share of the requests, and return the results by their index.

        The gradients are dropped, so that the caches can take their memory.
        """
        share = dict(list(enumerate(requests))[self._replica :: self.job.replicas])
        self.lane.start(training=False)
        self.weights.drop_gradients()
        return_freed_memory(self._place.device)
        decoder = LaneDecoder(self.lane, share, self._inference_context)
        with self.weights.use_averages(self.job.uses_average):
            results = decoder.run(in_flight, self._decoders)
        return_freed_memory(self._place.device)
        return results

    def parameter_counts(self) -> dict[int, int]:
        """Return the number of parameters in each of this lane's stages, by its index."""
        return {
            index: count_weights(self.weights.modules[block.name] for block in stage.blocks)
            for index, stage in self.lane.stages.items()
        }

    def inventory(self) -> Inventory:
        return self.weights.inventory()

    def read(self, key: str, start: int) -> Tensor:
        """Return the piece of a tensor that begins at element `start`."""
        return self.weights.read(key, start)

    def save(self, request: SaveRequest) -> Any:
        """Do this lane's part in writing a checkpoint."""
        return request.run(self.weights, self.lane.index, self._replica)

    def reset_optimizer_state(self, first_steps: Mapping[str, int]) -> None:
        """Drop all optimizer state, and allocate it anew for the weights in `first_steps`."""
        with annotate_errors(self._where, "making room for the optimiser's state"):
            self.weights.reset_optimizer_state(first_steps)

    def write(self, key: str, start: int, piece: Tensor) -> None:
        """Overwrite the piece of a tensor that begins at element `start`."""
        self.weights.write(key, start, piece)

    def non_finite_weights(self) -> list[str]:
        return self.weights.non_finite_weights()

    def finish_loading(self) -> None:
        """Free the memory that loading used. Called once every piece has been written."""
        self._drop_casts()
        return_freed_memory(self._place.device)

    def run_round(self, round: Round, style: str) -> list[Values]:
        """Run one round of the schedule, and return the last block's values for each chunk."""
        return self.lane.run(round)

    @property
    def _decoders(self) -> int:
        """The number of batches to decode at once, each in a thread.

        That is faster than sharing each small operation among cores, and it lets a lane use the
        cores of lanes that wait for it.
        """
        several = self._place.kind == "cpu" and self.job.thread_safe
        return min(_CPU_DECODERS, self.job.cores) if several else 1

    def _free_for_decoding(self, footprint: Footprint) -> float:
        """Return this lane's share of its GPU's free bytes, with casts made and gradients gone."""
        place, gradients = self._place, self.weights.flat_gradient
        gpus = [(other.worker, other.device) for other in self.job.plan.places]
        free = free_gpu_bytes(place.device) / gpus.count((place.worker, place.device))
        free += 0 if gradients is None else gradients.nbytes
        free -= footprint.dequantized
        return free if self._inference_context.casts else free - footprint.casts

    def _drop_casts(self) -> None:
        """Forget the 16-bit copies that evaluation and decoding have made of the weights."""
        self._inference_context = Context(dtype=self.job.dtype)

    def _run_schedule(self, chunks: Batch, style: str, context: Context) -> list[Values]:
        """Schedule the chunks in this style, and run this lane's part."""
        schedule = make_schedule(self.job.plan, len(chunks), style, self.job.recompute)
        return self.run_round(Round(schedule[self.lane.index], chunks, context), style)


class WorkerCall(NamedTuple):
    """A picklable call of a Worker's method. It holds the name, so a subclass's override runs."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "WorkerCall":
        """Record a call of a method such as `Worker.step`."""
        for name, member in vars(Worker).items():
            if member is method:
                return WorkerCall(name, args, kwargs)
        raise TypeError(f"an engine can call only methods of Worker, and {method!r} is not one")

    def run(self, worker: Worker) -> Any:
        return getattr(worker, self.name)(*self.args, **self.kwargs)


def _fetch_totals(results: Sequence[Values], norm: Tensor) -> Totals:
    """Sum the chunks' results and copy them to the host: an update's only wait for the device."""
    names = list(results[0]) if results else []
    sums = [torch.stack([r[name] for r in results]).sum(dtype=torch.float64) for name in names]
    norm_value, *values = torch.stack([norm.double(), *sums]).tolist()
    return Totals(dict(zip(names, values, strict=True)), norm_value * norm_value)
