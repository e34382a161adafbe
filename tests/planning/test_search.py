import math
import random
from dataclasses import replace
from itertools import combinations, pairwise

import pytest

from pipetrain.errors import UserError
from pipetrain.planning import search
from pipetrain.planning.costs import BlockCost, MemoryLimit, Overheads
from pipetrain.planning.search import SearchGoal, best_balance, best_chunks, best_split
from tests.planning.synthetic import chain, lanes, predict, random_costs, workload

FOUR = lanes(range(4))


def every_balance(work, places):
    blocks = len(work.blocks)
    for cuts in combinations(range(1, blocks), len(places) - 1):
        yield predict(work, [b - a for a, b in pairwise([0, *cuts, blocks])], places)


def capped(places, size):
    return SearchGoal([MemoryLimit(str(place), frozenset([place]), size) for place in set(places)])


def random_work(seed, places):
    rng = random.Random(seed)
    return workload(
        random_costs(rng, 16 if seed % 2 else rng.randint(4, 16)),
        places,
        rng.choice([1, 4, 8, 16]),
        schedule=rng.choice(["1f1b", "gpipe", "zero_bubble"]),
        recompute=rng.choice(["never", "always"]),
        overheads=Overheads(dict.fromkeys(places, 0.001), latency=0.05, transfer=0.005),
    )


@pytest.mark.parametrize("seed", range(9))
def test_up_to_16_blocks_get_the_best_balance_and_the_wider_search_nearly(seed, monkeypatch):
    places = FOUR if seed % 3 else lanes([0, 1, 2, 0])
    work = random_work(seed, places)
    every = list(every_balance(work, places))
    assert best_balance(work, places, SearchGoal()).seconds == min(p.seconds for p in every)

    least = min(max(p.peak_bytes) for p in every)
    assert max(best_balance(work, places, SearchGoal(by_memory=True)).peak_bytes) == least

    chosen = best_balance(work, places, capped(places, 1.1 * least))
    assert max(chosen.peak_bytes) <= 1.1 * least
    assert chosen.seconds == min(p.seconds for p in every if max(p.peak_bytes) <= 1.1 * least)

    monkeypatch.setattr(search, "_EXHAUSTIVE", 0)
    assert best_balance(work, places, SearchGoal()).seconds <= 1.02 * min(p.seconds for p in every)


def test_100_blocks_on_16_lanes_beat_an_even_split_and_keep_to_the_cap():
    places = lanes(range(16))
    work = workload(random_costs(random.Random(0), 100), places, 32)
    even = predict(work, [7] * 4 + [6] * 12, places)
    cap = 0.8 * max(even.peak_bytes)
    chosen = best_balance(work, places, capped(places, cap))
    assert chosen.seconds < even.seconds
    assert max(chosen.peak_bytes) <= cap


def test_a_faster_lane_gets_more_blocks():
    slow, fast = places = lanes(range(2))
    costs = {slow: [BlockCost(3, 6)] * 8, fast: [BlockCost(1, 2)] * 8}
    work = replace(workload(costs[slow], places, 16), costs=costs)
    assert best_balance(work, places, SearchGoal()).plan.balance == [2, 6]


def test_the_stages_return_to_the_first_lane_only_when_that_is_faster():
    two = lanes(range(2))
    costs = [BlockCost(1, 2, tied={"w": (4, 1)})] + [BlockCost(1, 2)] * 4
    costs.append(costs[0])
    blocks = [
        b._replace(shares={"weight": "w"} if c.tied else {})
        for b, c in zip(chain(costs), costs, strict=True)
    ]
    cheap, dear = (
        workload(costs, two, 32, blocks, overheads=Overheads(summing=s)) for s in (0, 99)
    )
    assert best_split(cheap, two, SearchGoal()).plan.devices == ["cpu:0", "cpu:1"]
    assert best_split(dear, two, SearchGoal()).plan.devices == ["cpu:0", "cpu:1", "cpu:0"]
    assert best_split(dear, lanes([0, 1, 1]), SearchGoal()).plan.lane_of == (0, 1, 1)


def test_stages_are_interleaved_when_only_that_shares_the_work_evenly():
    two = lanes(range(2))
    costs = [BlockCost(n, 2 * n) for n in (4, 7, 5, 2)]
    assert best_split(workload(costs, two, 32), two, SearchGoal()).plan.lane_of == (0, 1, 0, 1)


def test_when_nothing_fits_the_error_says_by_how_much_and_what_helps():
    two, mib = lanes(range(2)), 2**20
    work = workload([BlockCost(1, 2, resident=4 * mib, kept=mib)] * 4, two, 4)
    for goal, size, helps in [
        (capped(two, 10 * mib), "2.0 MiB over", True),
        (capped(two, 7 * mib), "5.0 MiB over", False),
        (SearchGoal([MemoryLimit("cpu", frozenset(two), 20 * mib)]), "1.0 MiB over", True),
    ]:
        with pytest.raises(UserError, match=size) as refusal:
            goal.check(best_balance(work, two, goal))
        assert ("--pipeline-checkpoint always" in str(refusal.value)) == helps


def test_more_places_than_blocks_are_refused():
    with pytest.raises(UserError, match=r"4 places.*3 blocks"):
        best_balance(workload([BlockCost(1, 2)] * 3, FOUR, 4), FOUR, SearchGoal())


@pytest.mark.parametrize(
    ("fastest", "fewest", "most", "chosen"),
    [(1, 1, 99, 1), (8, 1, 99, 8), (32, 1, 99, 32), (64, 1, 20, 20), (2, 30, 99, 32), (8, 1, 3, 3)],
)
def test_chunks_are_the_fastest_that_fit(fastest, fewest, most, chosen):
    def score(chunks):
        return max(0, fewest - chunks), 1 + abs(math.log(chunks / fastest))

    assert best_chunks(score, 8, most) == chosen
