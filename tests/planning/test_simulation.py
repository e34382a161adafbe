import random
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipetrain.planning.costs import BlockCost, Overheads
from pipetrain.planning.placement import Place
from pipetrain.planning.schedule import make_schedule
from pipetrain.planning.search import SearchGoal, best_split
from pipetrain.planning.timeline import lane_spans, timeline
from tests.planning.synthetic import (
    RECOMPUTE,
    STYLES,
    chain,
    lanes,
    predict,
    random_costs,
    workload,
)

UNIT = BlockCost(1, 2, inference=1, resident=1000, trained=250, kept=100, peak=130, writes=[10])
THIRDS = BlockCost(1, 1, weights=1, kept=100, deferred=100)


def straight(stages, chunks, cost=UNIT, **options):
    places = lanes(range(stages))
    return predict(workload([cost] * stages, places, chunks, **options), [1] * stages, places)


@given(st.integers(1, 16), st.integers(1, 32), st.sampled_from(["1f1b", "gpipe"]), st.booleans())
def test_equal_costs_give_the_known_bubble(p, m, style, relayed):
    prediction = straight(p, m, schedule=style, relayed=relayed)
    assert prediction.bubble == pytest.approx((p - 1) / (m + p - 1))
    assert prediction.seconds == 3 * (m + p - 1)


@given(st.integers(1, 8), st.integers(0, 16), st.booleans())
def test_zero_bubble_leaves_a_third_of_the_waiting_in_the_same_memory(p, more, relayed):
    prediction = straight(p, p + more, THIRDS, schedule="zero_bubble", relayed=relayed)
    assert prediction.seconds == 3 * (p + more) + p - 1
    assert max(prediction.peak_bytes) <= 100 * p


def test_a_v_on_four_lanes_waits_only_for_the_first_chunk_and_is_chosen():
    four = lanes(range(4))
    plain = predict(workload([BlockCost(1, 2, kept=100)] * 8, four, 16), [2] * 4, four)
    work = workload([THIRDS] * 8, four, 16, schedule="zero_bubble")
    v = predict(work, [1] * 8, four + four[::-1])
    assert (plain.bubble, v.bubble) == pytest.approx((18 / 114, 3 / 99))
    assert max(v.peak_bytes) <= plain.peak_bytes[0] == 800
    assert best_split(replace(work, chunks=8), four, SearchGoal()).plan == v.plan


@given(st.lists(st.integers(0, 3), min_size=1, max_size=6), st.integers(1, 9), STYLES, RECOMPUTE)
def test_each_lane_plays_its_real_schedule_one_action_at_a_time(indices, chunks, style, recompute):
    places, costs = lanes(indices), random_costs(random.Random(chunks), len(indices))
    work = workload(costs, places, chunks, schedule=style, recompute=recompute)
    prediction = predict(work, [1] * len(places), places)
    for lane, actions in enumerate(make_schedule(prediction.plan, chunks, style, recompute)):
        spans = lane_spans(prediction, lane)
        assert tuple(span.action for span in spans) == actions
        assert all(before.end <= after.start for before, after in pairwise(spans))
        assert sum(s.end - s.start for s in spans) == pytest.approx(prediction.pass_seconds[lane])
    assert prediction.least_seconds <= max(span.end for span in prediction.spans) + 1e-9


@pytest.mark.parametrize(
    ("options", "activations"),
    [
        # Each chunk in flight holds 100 and its input of 10; the one at work holds 30 more.
        ({}, [330, 250, 140]),
        ({"schedule": "gpipe"}, [830, 910, 910]),
        ({"recompute": "always"}, [130, 150, 140]),
        ({"schedule": "gpipe", "recompute": "always"}, [130, 210, 210]),
    ],
)
def test_memory_follows_the_chunks_in_flight(options, activations):
    assert straight(3, 8, **options).peak_bytes == [1000 + size for size in activations]


def test_messages_and_the_optimiser_take_time():
    overheads = Overheads(dict.fromkeys(lanes(range(2)), 0.01), latency=0.5, transfer=0.1)
    passes, messages, optimiser, calls = 6, 2 * (0.5 + 1), 2.5, 4 * 0.5
    prediction = straight(2, 1, overheads=overheads)
    assert prediction.seconds == pytest.approx(passes + messages + optimiser + calls)
    assert prediction.busy == pytest.approx([5.5 / 13.5] * 2)


def test_only_a_bounded_schedule_without_relays_runs_through_the_batches_of_an_update():
    assert straight(2, 4, batches=3).seconds == 3 * (12 + 1)
    assert straight(2, 4, batches=3, schedule="gpipe").seconds == 3 * 3 * (4 + 1)
    assert straight(2, 4, THIRDS, batches=3, schedule="zero_bubble").seconds == 3 * 12 + 1
    assert straight(2, 4, batches=3, relayed=True).seconds == 3 * 3 * (4 + 1)


def test_a_tie_is_held_once_in_a_lane_and_summed_between_lanes():
    tied = replace(UNIT, resident=0, trained=0, tied={"w": (4000, 1000)})
    costs = [tied, UNIT, tied]
    blocks = [b._replace(shares={"weight": "w"} if b.name != "b1" else {}) for b in chain(costs)]
    work = workload(costs, lanes(range(2)), 4, blocks, overheads=Overheads(summing=0.001))
    together, apart = (predict(work, [1, 1, 1], lanes(i)) for i in ([0, 1, 0], [0, 1, 1]))
    assert (together.weights, together.closing_seconds) == ([(4000, 1000), (1000, 250)], 0)
    assert (apart.weights, apart.closing_seconds) == ([(4000, 1000), (5000, 1250)], 1)


def test_lanes_gain_nothing_when_they_share_a_gpu_or_wait_for_one_interpreter():
    sharing = [Place("cuda", 0), Place("cuda", 1, gpu=0)]
    assert predict(workload([UNIT] * 2, sharing, 8), [1, 1], sharing).seconds == 48
    assert (
        straight(2, 8, replace(UNIT, launching=3), overheads=Overheads(one_process=True)).seconds
        == 48
    )
    assert straight(2, 8, replace(UNIT, launching=3)).seconds == 27


def test_timeline():
    assert timeline(straight(2, 2), 27) == [
        "F0-F1-......B0====...B1====",
        "...F0-B0====F1-B1====......",
    ]
    assert timeline(straight(2, 2, THIRDS, schedule="zero_bubble"), 21) == [
        "F0-F1-...B0=W0+B1=W1+",
        "...F0-B0=F1-B1=W0+W1+",
    ]
    assert {len(row) for row in timeline(straight(4, 200), 50)} == {50}
