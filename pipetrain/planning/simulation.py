"""Plays a plan's real schedule against measured costs, to predict its time and memory."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from pipetrain.planning.costs import BlockCost, Workload
from pipetrain.planning.plan import Plan, Route
from pipetrain.planning.schedule import (
    Action,
    PassKind,
    is_bounded,
    order_actions,
    recomputed_chunks,
)


class PredictedSpan(NamedTuple):
    """An action with its predicted start and end, in seconds."""

    action: Action
    start: float
    end: float


@dataclass(frozen=True)
class StageCost:
    """The BlockCosts of a stage's blocks, added up."""

    forward: float
    backward: float
    weights: float
    inference: float
    inputs: int
    """Bytes that a chunk holds even when it is to be recomputed."""
    kept: int
    peak: int
    deferred: int


class Prediction:
    """The time and memory of one update. Each figure is worked out when first asked for."""

    def __init__(self, work: Workload, plan: Plan) -> None:
        self.work, self.plan = work, plan
        self.rounds = 1 if is_bounded(work.schedule) and not work.relayed else work.batches
        self.chunks = work.chunks * work.batches // self.rounds
        self._recomputed = recomputed_chunks(self.chunks, work.recompute)
        self._lanes = range(len(plan.places))
        self._costs = [
            work.costs[plan.places[lane]][blocks.start : blocks.stop]
            for blocks, lane in zip(plan.stages, plan.lane_of, strict=True)
        ]

    @cached_property
    def traffic(self) -> dict[Route, int]:
        """The bytes of one chunk on each route. Its gradient takes as many back."""
        sizes = {
            (name, stage): size
            for stage, blocks in enumerate(self.plan.stages)
            for index, cost in zip(blocks, self._costs[stage], strict=True)
            for name, size in zip(self.work.blocks[index].writes, cost.writes, strict=False)
        }
        return {route: sizes.get((route.name, route.source), 0) for route in self.plan.routes}

    def crosses(self, route: Route) -> bool:
        """Return whether a route goes from one lane to another."""
        return self.plan.lane_of[route.source] != self.plan.lane_of[route.target]

    @cached_property
    def stages(self) -> list[StageCost]:
        """The cost of each stage on one chunk."""
        inputs: Counter[int] = Counter()
        for route, size in self.traffic.items():
            if self.crosses(route) or self._recomputed:  # Otherwise the writer holds it anyway.
                inputs[route.target] += size
        return [_stage_cost(costs, inputs[stage]) for stage, costs in enumerate(self._costs)]

    @cached_property
    def weights(self) -> list[tuple[int, int]]:
        """Each lane's resident and trained bytes."""
        totals = []
        for lane in self._lanes:
            costs = [cost for stage in self.plan.stages_on(lane) for cost in self._costs[stage]]
            parts = [(cost.resident, cost.trained) for cost in costs]
            parts += {tie: sizes for cost in costs for tie, sizes in cost.tied.items()}.values()
            totals.append((sum(part[0] for part in parts), sum(part[1] for part in parts)))
        return totals

    @cached_property
    def tie_traffic(self) -> dict[str, int]:
        """The bytes of each tied gradient that lanes must sum."""
        sizes = {tie: s[1] for costs in self._costs for c in costs for tie, s in c.tied.items()}
        return {tie.name: sizes.get(tie.name, 0) for tie in self.plan.ties if len(tie.lanes) > 1}

    @cached_property
    def pass_seconds(self) -> list[float]:
        """Each lane's time in forward and backward passes."""
        times = [0.0 for _ in self._lanes]
        for stage, lane in zip(self.stages, self.plan.lane_of, strict=True):
            each = stage.forward + stage.backward + stage.weights
            times[lane] += self.rounds * (self.chunks * each + self._recomputed * stage.inference)
        return times

    @cached_property
    def optimizer_seconds(self) -> list[float]:
        """Each lane's time in the optimiser."""
        overheads, places = self.work.overheads, self.plan.places
        times = [overheads.update.get(places[n], 0.0) * self.weights[n][1] for n in self._lanes]
        for costs, lane in zip(self._costs, self.plan.lane_of, strict=True):
            if extra := overheads.matrix_update.get(places[lane]):
                times[lane] += extra * sum(cost.matrices for cost in costs)
        return times

    @cached_property
    def closing_seconds(self) -> float:
        """The time from the last backward pass to the end of the update."""
        overheads = self.work.overheads
        summed = sum(self.tie_traffic.get(t.name, 0) * (len(t.lanes) - 1) for t in self.plan.ties)
        if self.work.replicas > 1:
            summed += max(trained for _, trained in self.weights)
        # The trainer calls the lanes twice in an update, and waits for their answers.
        return summed * overheads.summing + max(self.optimizer_seconds) + 4 * overheads.latency

    @cached_property
    def least_seconds(self) -> float:
        """A time that the update cannot beat, known without playing the schedule."""
        shared: dict[object, float] = {}
        for place, time in zip(self.plan.places, self.pass_seconds, strict=True):
            processor = place if place.kind == "cpu" else place.device
            shared[processor] = shared.get(processor, 0.0) + time
        if self.work.overheads.one_process:
            launching = sum(cost.launching for costs in self._costs for cost in costs)
            shared["host"] = self.rounds * (self.chunks + self._recomputed / 3) * launching
        return max(shared.values()) + self.closing_seconds

    @cached_property
    def spans(self) -> list[PredictedSpan]:
        """The start and end of each action in one round of the schedule."""
        plan, overheads = self.plan, self.work.overheads
        waits: dict[PassKind, list[list]] = {kind: [[] for _ in plan.stages] for kind in PassKind}
        for route, size in (self._relayed_traffic() if self.work.relayed else self.traffic).items():
            delay = overheads.latency + size * overheads.transfer if self.crosses(route) else 0.0
            waits[PassKind.FORWARD][route.target].append((route.source, delay))
            waits[PassKind.BACKWARD][route.source].append((route.target, delay))
        done_at = {kind: [[0.0] * self.chunks for _ in plan.stages] for kind in PassKind}
        if self.work.relayed:
            waits[PassKind.RECOMPUTE] = waits[PassKind.BACKWARD]
            done_at[PassKind.RECOMPUTE] = done_at[PassKind.BACKWARD]
        free_at = [0.0 for _ in self._lanes]
        spans = []
        for action in self._order:
            kind, stage, chunk = action
            lane, cost, done = plan.lane_of[stage], self.stages[stage], done_at[kind]
            start = free_at[lane]
            for other, delay in waits[kind][stage]:
                start = max(start, done[other][chunk] + delay)
            if kind is PassKind.BACKWARD:
                time = cost.backward
            elif kind is PassKind.WEIGHTS:
                time = cost.weights
            elif kind is PassKind.FORWARD and chunk < self._recomputed:
                time = cost.inference
            else:
                time = cost.forward
            done[stage][chunk] = free_at[lane] = start + time
            spans.append(PredictedSpan(action, start, start + time))
        return spans

    @cached_property
    def seconds(self) -> float:
        """The time of the whole update."""
        return max(
            self.least_seconds,
            self.rounds * max(span.end for span in self.spans) + self.closing_seconds,
        )

    @property
    def bubble(self) -> float:
        """The share of the lanes' time, up to the last backward pass, that they spend waiting."""
        return max(
            0.0,
            1 - sum(self.pass_seconds) / len(self._lanes) / (self.seconds - self.closing_seconds),
        )

    @property
    def busy(self) -> list[float]:
        """The share of the update in which each lane works."""
        return [
            (self.pass_seconds[lane] + self.optimizer_seconds[lane]) / self.seconds
            for lane in self._lanes
        ]

    @cached_property
    def peak_bytes(self) -> list[int]:
        """The most bytes of tensors that each lane holds at once."""
        held = [0 for _ in self._lanes]
        peaks = [0 for _ in self._lanes]
        for kind, stage, chunk in self._order:
            lane, cost = self.plan.lane_of[stage], self.stages[stage]
            if kind is PassKind.FORWARD:
                held[lane] += cost.inputs
                if chunk >= self._recomputed:
                    held[lane] += cost.kept
            elif kind is PassKind.RECOMPUTE:
                held[lane] += cost.kept
            elif kind is PassKind.WEIGHTS:
                held[lane] -= cost.deferred
            else:
                held[lane] -= cost.kept
                peaks[lane] = max(peaks[lane], held[lane] + cost.peak)
                held[lane] += cost.deferred - cost.inputs
            if held[lane] > peaks[lane]:
                peaks[lane] = held[lane]
        for tie in self.plan.ties:
            # A sum of tied gradients needs room for one more, once the activations are gone.
            peaks[tie.lanes[0]] = max(peaks[tie.lanes[0]], self.tie_traffic.get(tie.name, 0))
        return [resident + peak for (resident, _), peak in zip(self.weights, peaks, strict=True)]

    def _relayed_traffic(self) -> dict[Route, int]:
        """Return the bytes that cross each border when values pass only between neighbours."""
        borders = {}
        for stage in range(len(self.plan.stages) - 1):
            crossing = {
                (route.name, route.source): size
                for route, size in self.traffic.items()
                if route.source <= stage < route.target
            }
            borders[Route("", stage, stage + 1)] = sum(crossing.values())
        return borders

    @property
    def _order(self) -> Sequence[Action]:
        """The actions of all lanes in one round, each after everything that it needs."""
        return order_actions(self.plan, self.chunks, self.work.schedule, self.work.recompute)


def _stage_cost(costs: Sequence[BlockCost], inputs: int) -> StageCost:
    """Combine consecutive blocks' costs into a stage's. `inputs` is the bytes of its inputs."""
    before = list(accumulate((cost.kept for cost in costs), initial=0))
    deferred = sum(cost.deferred for cost in costs)
    # In a block's backward pass, earlier blocks hold what they kept and later ones what they defer.
    after = [deferred - upto for upto in accumulate(cost.deferred for cost in costs)]
    return StageCost(
        forward=sum(cost.forward for cost in costs),
        backward=sum(cost.backward for cost in costs),
        weights=sum(cost.weights for cost in costs),
        inference=sum(cost.inference for cost in costs),
        inputs=inputs,
        kept=before[-1],
        peak=max(before[n] + max(c.peak, c.kept) + after[n] for n, c in enumerate(costs)),
        deferred=deferred,
    )
