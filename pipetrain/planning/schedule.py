"""The order in which each lane works. Three stages and four chunks, time running right:

    gpipe   F0 F1 F2 F3 .  .  .  .  B3 B2 B1 B0      1f1b   F0 F1 F2 .  .  B0 F3 B1 .  B2 .  B3
            .  F0 F1 F2 F3 .  .  B3 B2 B1 B0 .              .  F0 F1 .  B0 F2 B1 F3 B2 .  B3 .
            .  .  F0 F1 F2 F3 B3 B2 B1 B0 .  .              .  .  F0 B0 F1 B1 F2 B2 F3 B3 .  .

Each stage has a fixed order of its own. A lane that has several stages merges their orders by
playing the step out on rough costs. Every lane's order is then part of one order of all the work
that respects every dependency, so no placement can deadlock.
"""

from collections import deque
from enum import StrEnum
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from pipetrain.planning.plan import Plan


class Kind(StrEnum):
    FORWARD = "forward"
    RECOMPUTE = "recompute"
    BACKWARD = "backward"


class Action(NamedTuple):
    kind: Kind
    stage: int
    chunk: int


Schedule = tuple[tuple[Action, ...], ...]
"""The actions of each lane, in order."""

FORWARD_ONLY = "forward"


@lru_cache(maxsize=256)
def make_schedule(plan: Plan, chunks: int, style: str, recompute: str = "never") -> Schedule:
    """`style` is `1f1b`, `gpipe` or FORWARD_ONLY."""
    pending = [_stage_order(plan, stage, chunks, style) for stage in range(len(plan.stages))]
    recomputed = {"never": 0, "except_last": chunks - 1, "always": chunks}[recompute]
    lanes: list[list[Action]] = [[] for _ in plan.places]
    free_at = [0.0] * len(lanes)
    done_at: dict[Action, float] = {}

    def start(action: Action) -> float:
        needed = _dependency(action, len(pending))
        ready = done_at.get(needed, float("inf")) if needed else 0.0
        return max(ready, free_at[plan.lane_of[action.stage]])

    while heads := [order[0] for order in pending if order]:
        # On a tie the older chunk goes first, as it is the nearer to freeing its activations.
        action = min(heads, key=lambda head: (start(head), head.chunk))
        pending[action.stage].popleft()
        lane, passes = plan.lane_of[action.stage], 1
        if action.kind is Kind.BACKWARD:
            passes = 2
            if action.chunk < recomputed:
                # An action of its own, so that it runs while the gradient is still on its way.
                lanes[lane].append(action._replace(kind=Kind.RECOMPUTE))
                passes = 3
        lanes[lane].append(action)
        done_at[action] = free_at[lane] = start(action) + passes * plan.costs[action.stage]
    return tuple(map(tuple, lanes))


def in_flight(plan: Plan, stage: int) -> int:
    """Chunks whose activations a stage holds under 1F1B: enough to keep the later lanes busy."""
    return 1 + sum(here != there for here, there in pairwise(plan.lane_of[stage:]))


def _stage_order(plan: Plan, stage: int, chunks: int, style: str) -> deque[Action]:
    forwards = [Action(Kind.FORWARD, stage, chunk) for chunk in range(chunks)]
    backwards = [Action(Kind.BACKWARD, stage, chunk) for chunk in range(chunks)]
    if style == FORWARD_ONLY:
        return deque(forwards)
    if style == "gpipe":
        return deque(forwards + backwards[::-1])
    ahead = in_flight(plan, stage)
    order = deque(forwards[:ahead])
    for chunk, backward in enumerate(backwards):
        order.append(backward)
        order.extend(forwards[chunk + ahead : chunk + ahead + 1])
    return order


def _dependency(action: Action, stages: int) -> Action | None:
    """The same pass of the same chunk in the stage that it comes from."""
    stage = action.stage + (-1 if action.kind is Kind.FORWARD else 1)
    return Action(action.kind, stage, action.chunk) if 0 <= stage < stages else None
