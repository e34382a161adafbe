"""The order in which each lane works. Three stages and four chunks, time running right:

    gpipe   F0 F1 F2 F3 .  .  .  .  B3 B2 B1 B0      1f1b   F0 F1 F2 .  .  B0 F3 B1 .  B2 .  B3
            .  F0 F1 F2 F3 .  .  B3 B2 B1 B0 .              .  F0 F1 .  B0 F2 B1 F3 B2 .  B3 .
            .  .  F0 F1 F2 F3 B3 B2 B1 B0 .  .              .  .  F0 B0 F1 B1 F2 B2 F3 B3 .  .

In these two, each stage has a fixed order of its own, and a lane that has several stages merges
their orders by playing the step out on rough costs. zero_bubble fixes nothing: in the same play, a
free lane takes the most urgent pass that is ready and that its memory allows.

Every lane's order is part of one order of all the work that respects every dependency, so no
placement can deadlock.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from enum import StrEnum
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from pipetrain.planning.plan import Plan


class PassKind(StrEnum):
    """The kinds of pass that a stage makes over a chunk."""

    FORWARD = "forward"
    RECOMPUTE = "recompute"
    BACKWARD = "backward"
    WEIGHTS = "weights"
    """The weights' gradients, where a schedule puts them off until after the backward pass."""


class Action(NamedTuple):
    """One pass of one stage over one chunk."""

    kind: PassKind
    stage: int
    chunk: int


Schedule = tuple[tuple[Action, ...], ...]
"""The actions of each lane, in order."""

FORWARD_ONLY = "forward"
ZERO_BUBBLE = "zero_bubble"


@lru_cache(maxsize=256)
def make_schedule(plan: Plan, chunks: int, style: str, recompute: str = "never") -> Schedule:
    """Return each lane's actions. `style` is `1f1b`, `gpipe`, ZERO_BUBBLE or FORWARD_ONLY."""
    lanes: list[list[Action]] = [[] for _ in plan.places]
    for action in order_actions(plan, chunks, style, recompute):
        lanes[plan.lane_of[action.stage]].append(action)
    return tuple(map(tuple, lanes))


def order_actions(plan: Plan, chunks: int, style: str, recompute: str) -> tuple[Action, ...]:
    """Return the actions of all lanes in one list, each after everything that it needs."""
    # Costs matter only where stages share a lane; elsewhere one order serves every balance.
    shared = len(plan.places) < len(plan.stages)
    costs = plan.costs if shared else (1.0,) * len(plan.stages)
    return _simulate_order(plan.lane_of, costs, chunks, style, recomputed_chunks(chunks, recompute))


def is_bounded(style: str) -> bool:
    """Return whether a style's memory does not grow with the chunks, so batches need no pause."""
    return style != "gpipe"


def recomputed_chunks(chunks: int, recompute: str) -> int:
    """Return how many chunks, from the first, are recomputed."""
    return {"never": 0, "except_last": chunks - 1, "always": chunks}[recompute]


def chunks_in_flight(lane_of: Sequence[int], stage: int) -> int:
    """Count the chunks that a stage holds under 1F1B: enough to keep the later lanes busy."""
    return 1 + sum(here != there for here, there in pairwise(lane_of[stage:]))


@lru_cache(maxsize=16)
def _simulate_order(
    lane_of: tuple[int, ...], costs: tuple[float, ...], chunks: int, style: str, recomputed: int
) -> tuple[Action, ...]:
    """Simulate a step on rough costs, and return the actions in the order that they start."""
    if style == ZERO_BUBBLE:
        return tuple(_ListScheduler(lane_of, costs, chunks, recomputed))
    pending = [_stage_order(lane_of, stage, chunks, style) for stage in range(len(lane_of))]
    order: list[Action] = []
    free_at = dict.fromkeys(lane_of, 0.0)
    done_at: dict[Action, float] = {}

    def start(action: Action) -> float:
        """Return the earliest time at which an action can start."""
        needed = _dependency(action, len(pending))
        ready = done_at.get(needed, float("inf")) if needed else 0.0
        return max(ready, free_at[lane_of[action.stage]])

    while heads := [actions[0] for actions in pending if actions]:
        # On a tie the older chunk goes first, as it is the nearer to freeing its activations.
        action = min(heads, key=lambda head: (start(head), head.chunk))
        pending[action.stage].popleft()
        passes = 1
        if action.kind is PassKind.BACKWARD:
            passes = 2
            if action.chunk < recomputed:
                # An action of its own, so that it runs while the gradient is still on its way.
                order.append(action._replace(kind=PassKind.RECOMPUTE))
                passes = 3
        order.append(action)
        end = start(action) + passes * costs[action.stage]
        done_at[action] = free_at[lane_of[action.stage]] = end
    return tuple(order)


def _stage_order(lane_of: Sequence[int], stage: int, chunks: int, style: str) -> deque[Action]:
    """Return one stage's forward and backward passes in the fixed order of a style."""
    forwards = [Action(PassKind.FORWARD, stage, chunk) for chunk in range(chunks)]
    backwards = [Action(PassKind.BACKWARD, stage, chunk) for chunk in range(chunks)]
    if style == FORWARD_ONLY:
        return deque(forwards)
    if style == "gpipe":
        return deque(forwards + backwards[::-1])
    ahead = chunks_in_flight(lane_of, stage)
    order = deque(forwards[:ahead])
    for chunk, backward in enumerate(backwards):
        order.append(backward)
        order.extend(forwards[chunk + ahead : chunk + ahead + 1])
    return order


def _dependency(action: Action, stages: int) -> Action | None:
    """Return the neighbouring stage's pass that this action waits for, if there is one."""
    stage = action.stage + (-1 if action.kind is PassKind.FORWARD else 1)
    return Action(action.kind, stage, action.chunk) if 0 <= stage < stages else None


class _ListScheduler:
    """Zero Bubble (Qi et al., 2024): no lane waits for a weights pass, so these fill the gaps.

    A chunk holds memory in a stage from its forward pass to its weights pass, as much as the stage
    costs. Each lane may hold what 1F1B's first does: its stages' share of one chunk for each lane.
    """

    _BY_URGENCY = (PassKind.FORWARD, PassKind.BACKWARD, PassKind.WEIGHTS)

    def __init__(
        self, lane_of: Sequence[int], costs: Sequence[float], chunks: int, recomputed: int
    ) -> None:
        self._lane_of, self._costs = lane_of, costs
        self._chunks, self._recomputed = chunks, recomputed
        self._free_at = dict.fromkeys(lane_of, 0.0)
        self._stages_on = {n: [s for s, lane in enumerate(lane_of) if lane == n] for n in lane_of}
        # When each stage has ended each of its passes, by urgency. Chunks go in order.
        self._ended: list[tuple[list[float], ...]] = [([], [], []) for _ in lane_of]

    def __iter__(self) -> Iterator[Action]:
        while choice := min(self._choices(), default=None):
            start, urgency, chunk, stage = choice
            kind, passes = self._BY_URGENCY[urgency], 1
            if kind is PassKind.BACKWARD and chunk < self._recomputed:
                yield Action(PassKind.RECOMPUTE, stage, chunk)
                passes = 2
            yield Action(kind, stage, chunk)
            end = self._free_at[self._lane_of[stage]] = start + passes * self._costs[stage]
            self._ended[stage][urgency].append(end)

    def _choices(self) -> Iterator[tuple[float, int, int, int]]:
        """Yield the start, urgency, chunk and stage of each pass that could come next."""
        stages = len(self._ended)
        for stage, ended in enumerate(self._ended):
            free_at = self._free_at[self._lane_of[stage]]
            forward, backward, weights = map(len, ended)
            inputs = self._ended[stage - 1][0] if stage else [0.0] * self._chunks
            gradients = self._ended[stage + 1][1] if stage < stages - 1 else ended[0]
            # To run further ahead than the later stages can follow would only delay gradients.
            ahead = forward - backward >= stages - stage
            if forward < len(inputs) and not ahead and self._has_room(stage):
                yield max(free_at, inputs[forward]), 0, forward, stage
            # Recomputing is to save memory, so what the last chunk left goes first.
            if backward < len(gradients) and not weights < backward < self._recomputed:
                yield max(free_at, gradients[backward]), 1, backward, stage
            if weights < backward:
                yield free_at, 2, weights, stage

    def _has_room(self, stage: int) -> bool:
        """Return whether the lane's memory allows another forward pass of this stage.

        Each stage keeps room for one chunk, so the oldest can always get through.
        """
        excess = 0.0
        for sharer in self._stages_on[self._lane_of[stage]]:
            forward, _, weights = map(len, self._ended[sharer])
            held = max(forward - weights + (sharer == stage), forward < self._chunks)
            excess += (held - len(self._stages_on)) * self._costs[sharer]
        forward, _, weights = map(len, self._ended[stage])
        return excess <= 0 or forward == weights
