"""One lane's part in each call of an engine."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pipetrain.planning.schedule import FORWARD_ONLY, make_schedule
from pipetrain.runtime.context import Context
from pipetrain.runtime.engine import AdamStep, Batch, Job, Totals
from pipetrain.runtime.groups import Groups, LinkGroup, tie_group
from pipetrain.runtime.lane import Lane
from pipetrain.runtime.link import Link
from pipetrain.runtime.memory import keep_freed_memory
from pipetrain.runtime.stage import Values, blame
from pipetrain.runtime.weights import Weights


class Worker:
    """Builds and owns a lane's blocks. The workers of all lanes get each call at the same time."""

    joins_batches = True
    """Whether 1F1B runs through the batches of an update without a pause."""

    def __init__(self, job: Job, lane: int, link: Link, groups: Groups | None = None) -> None:
        """Tied weights are summed over the link, unless `groups` already has their groups."""
        self.job = job
        self._where = f"the lane on {job.plan.places[lane]} (stages {job.plan.stages_on(lane)})"
        if job.tf32:
            torch.set_float32_matmul_precision("high")
        if job.plan.places[lane].kind == "cpu":
            keep_freed_memory()
        blocks = job.make_blocks()
        with blame(self._where, "building its blocks"):
            self.weights = Weights(blocks, job.plan, lane, job.seed)
        self.lane = Lane(job.plan, lane, blocks, self.weights.modules, link)
        self.lane.clock.running, self._updates = True, 0
        self.groups = groups or Groups()
        self._ties = [tie for tie in job.plan.ties if lane in tie.lanes and len(tie.lanes) > 1]
        for tie in self._ties:
            name = tie_group(tie)
            self.groups.declare(name, partial(LinkGroup, name, tie.lanes, lane, link))

    def equalise_ties(self) -> None:
        """Give every copy of a tied weight the owner's first value."""
        for tie in self._ties:
            weight = self.weights.tensors[tie.parameters[0]].detach()
            if tie.parameters[0] in self.weights.copies:
                weight.zero_()
            self.groups[tie_group(tie)].sum_(weight)

    def accumulate(self, batches: Sequence[Batch], loss_scale: float) -> Totals:
        clock = self.lane.clock
        with blame(self._where, "making room for gradients"), clock.span("clear gradients"):
            self.weights.zero_gradients()
        self.lane.start(training=True)
        context = Context(loss_scale=loss_scale, dtype=self.job.dtype)
        if self.job.schedule == "1f1b" and self.joins_batches:
            # Its memory does not grow with the chunks, so batches need no pause between them.
            batches = [[chunk for batch in batches for chunk in batch]]
        results = [r for batch in batches for r in self.run(batch, self.job.schedule, context)]
        self.sum_gradients()
        with clock.span("gradient norm"):
            norm = self.weights.gradient_norm()
        last = clock.now()
        totals = _read(results, norm)
        self._updates += 1
        report = clock.report(last, with_spans=self._updates <= self.job.traced_updates)
        return replace(totals, lanes=(report,))

    def evaluate(self, batches: Sequence[Batch]) -> Totals:
        self.lane.start(training=False)
        context = Context(dtype=self.job.dtype)
        results = [r for batch in batches for r in self.run(batch, FORWARD_ONLY, context)]
        return _read(results, torch.zeros((), device=self.weights.device))

    def run(self, chunks: Batch, style: str, context: Context) -> list[Values]:
        schedule = make_schedule(self.job.plan, len(chunks), style, self.job.recompute)
        return self.lane.run(schedule[self.lane.index], chunks, context)

    def sum_gradients(self) -> None:
        for tie in self._ties:
            if tie.parameters[0] in self.weights.parameters:
                self.groups[tie_group(tie)].sum_(self.weights.gradient(tie.parameters[0]))

    def step(self, adam: AdamStep) -> None:
        with blame(self._where, "the optimiser's step"), self.lane.clock.span("optimiser"):
            self.weights.step(adam)

    def state(self, optimizer: bool) -> dict[str, Tensor]:
        return self.weights.state(optimizer)

    def load(self, state: Mapping[str, Tensor]) -> None:
        self.weights.load(state)

    def parameter_counts(self) -> dict[int, int]:
        return {
            index: sum(p.numel() for p in {p for m in stage.modules for p in m.parameters()})
            for index, stage in self.lane.stages.items()
        }


def _read(results: Sequence[Values], norm: Tensor) -> Totals:
    """The only point in an update at which the host waits for the device."""
    names = list(results[0]) if results else []
    sums = [torch.stack([r[name] for r in results]).sum(dtype=torch.float64) for name in names]
    length, *values = torch.stack([norm.double(), *sums]).tolist()
    return Totals(dict(zip(names, values, strict=True)), length * length)
