from collections import deque
from itertools import accumulate

from hypothesis import given
from hypothesis import strategies as st

from pipetrain.planning.costs import BlockCost
from pipetrain.planning.plan import make_plan
from pipetrain.planning.schedule import (
    FORWARD_ONLY,
    Action,
    PassKind,
    chunks_in_flight,
    make_schedule,
)
from tests.planning.synthetic import RECOMPUTE, STYLES, chain, lanes

CHUNKS = st.integers(1, 12)


@st.composite
def plans(draw):
    stages = draw(st.lists(st.tuples(st.integers(0, 3), st.floats(0, 9)), min_size=1, max_size=7))
    blocks = chain([BlockCost(cost, cost) for _, cost in stages])
    return make_plan(blocks, [1] * len(stages), lanes(lane for lane, _ in stages))


def needs(action, stages, planned):
    kind, stage, chunk = action
    if kind is PassKind.FORWARD:
        return {Action(kind, earlier, chunk) for earlier in range(stage)}
    needed = {Action(PassKind.FORWARD, stage, chunk)}
    if kind is PassKind.RECOMPUTE:
        return needed
    if kind is PassKind.WEIGHTS:
        return {Action(PassKind.BACKWARD, stage, chunk)}
    needed |= {Action(PassKind.RECOMPUTE, stage, chunk)} & planned
    return needed | {Action(kind, later, chunk) for later in range(stage + 1, stages)}


@given(plans(), CHUNKS, STYLES | st.just(FORWARD_ONLY), RECOMPUTE)
def test_lanes_that_wait_for_each_other_finish_all_work_once(plan, chunks, style, recompute):
    schedule, stages = make_schedule(plan, chunks, style, recompute), len(plan.stages)
    counts = {PassKind.FORWARD: chunks}
    if style != FORWARD_ONLY:
        counts[PassKind.BACKWARD] = chunks
        counts[PassKind.RECOMPUTE] = {"never": 0, "except_last": chunks - 1}.get(recompute, chunks)
    if style == "zero_bubble":
        counts[PassKind.WEIGHTS] = chunks
    expected = {Action(k, s, c) for k, n in counts.items() for s in range(stages) for c in range(n)}
    assert sorted(action for lane in schedule for action in lane) == sorted(expected)
    assert all(
        plan.lane_of[a.stage] == lane for lane, actions in enumerate(schedule) for a in actions
    )

    queues, done = [deque(lane) for lane in schedule], set()
    while ready := [q for q in queues if q and needs(q[0], stages, expected) <= done]:
        done.update(queue.popleft() for queue in ready)
    assert done == expected


@given(plans(), CHUNKS)
def test_1f1b_bounds_the_chunks_that_a_stage_holds(plan, chunks):
    schedule = make_schedule(plan, chunks, "1f1b")
    for stage, lane in enumerate(plan.lane_of):
        actions = [action for action in schedule[lane] if action.stage == stage]
        held = accumulate(1 if action.kind is PassKind.FORWARD else -1 for action in actions)
        assert (
            max(held)
            == min(chunks, chunks_in_flight(plan.lane_of, stage))
            <= len(plan.stages) - stage
        )


@given(plans(), CHUNKS, RECOMPUTE)
def test_zero_bubble_holds_a_chunk_for_each_lane_and_keeps_chunks_in_order(plan, chunks, recompute):
    changes = {PassKind.FORWARD: 1, PassKind.WEIGHTS: -1}
    costs = plan.costs if len(plan.places) < len(plan.stages) else [1] * len(plan.stages)
    for lane, actions in enumerate(make_schedule(plan, chunks, "zero_bubble", recompute)):
        held = accumulate(changes.get(kind, 0) * costs[stage] for kind, stage, _ in actions)
        assert max(held) <= len(plan.places) * sum(costs[s] for s in plan.stages_on(lane)) + 1e-9
        for stage in plan.stages_on(lane):
            passes = [(kind, chunk) for kind, s, chunk in actions if s == stage]
            assert [chunk for kind, chunk in passes if kind is PassKind.WEIGHTS] == [*range(chunks)]
            if recompute == "always":
                changed = [
                    (kind is PassKind.RECOMPUTE) - (kind is PassKind.WEIGHTS) for kind, _ in passes
                ]
                assert max(accumulate(changed)) == 1


def test_three_stages_follow_the_textbook_order():
    plan = make_plan(chain([BlockCost(1, 1)] * 3), [1, 1, 1], lanes(range(3)))
    rows = [" ".join(f"{k[0]}{c}" for k, _, c in lane) for lane in make_schedule(plan, 4, "1f1b")]
    assert rows == [
        "f0 f1 f2 b0 f3 b1 b2 b3",
        "f0 f1 b0 f2 b1 f3 b2 b3",
        "f0 b0 f1 b1 f2 b2 f3 b3",
    ]
