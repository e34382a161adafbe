"""Finds the balance whose simulated update is the shortest that fits in memory."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, combinations, cycle, pairwise, permutations

from pipetrain.errors import UserError
from pipetrain.planning.blocks import Block
from pipetrain.planning.costs import BlockCost, MemoryLimit, Workload, format_bytes
from pipetrain.planning.placement import Place
from pipetrain.planning.plan import format_list, make_plan
from pipetrain.planning.schedule import ZERO_BUBBLE, chunks_in_flight, is_bounded
from pipetrain.planning.simulation import Prediction

Balance = tuple[int, ...]
Score = tuple[float, float]

_EXHAUSTIVE = 500  # Up to so many balances, all are tried: 16 blocks in 4 stages have 455.
_EFFORT = 1_000_000  # Actions that one search may simulate beyond that.
_RANDOM_STARTS = 12
_HOPELESS: Score = (math.inf, math.inf)


@dataclass(frozen=True)
class SearchGoal:
    """What the search minimises, within which memory limits."""

    limits: Sequence[MemoryLimit] = ()
    by_memory: bool = False
    """Make the fullest lane as small as can be, whatever the time."""

    def score(self, prediction: Prediction) -> Score:
        """Return the bytes that do not fit, and then the figure to minimise. Lower is better."""
        excess = sum(max(0, _bytes_used(prediction, limit) - limit.size) for limit in self.limits)
        return excess, max(prediction.peak_bytes) if self.by_memory else prediction.seconds

    def prefers(self, new: Prediction, old: Prediction, margin: float) -> bool:
        """Return whether `new` beats `old` by the share `margin`, since measurements are noisy."""
        excess, value = self.score(old)
        return self.score(new) < (excess, value * (1 - margin))

    def check(
        self, prediction: Prediction, *, fixed_balance: bool = False, fixed_chunks: bool = True
    ) -> None:
        """Refuse a split that does not fit, and suggest only what has not been tried."""
        if not self.score(prediction)[0]:
            return
        limit = max(self.limits, key=lambda limit: _bytes_used(prediction, limit) - limit.size)
        need, work, plan = _bytes_used(prediction, limit), prediction.work, prediction.plan
        lanes = [lane for lane, place in enumerate(plan.places) if place in limit.places]
        weights = sum(prediction.weights[lane][0] for lane in lanes)
        remedies = []
        if fixed_balance and len(plan.places) > 1:
            remedies.append("--pipeline-balance auto")
        if weights < limit.size:
            if work.recompute != "always":
                remedies.append("--pipeline-checkpoint always")
            if work.schedule != "1f1b":
                remedies.append("--pipeline-schedule 1f1b")
            if fixed_chunks:
                remedies.append("more --pipeline-chunks")
            remedies.append("a lower --max-tokens with a higher --update-freq")
        remedies += ["more devices", "a higher --pipeline-memory-cap"]
        raise UserError(
            f"{'this split' if fixed_balance else 'even the best split'} does not fit in memory.\n"
            f"  {format_list(plan.balance)} in {work.chunks} chunk(s) needs {format_bytes(need)} "
            f"on {limit.name}, which is {format_bytes(need - limit.size)} over the cap of "
            f"{format_bytes(limit.size)}.\n  Weights, gradients and optimiser state take "
            f"{format_bytes(weights)} of that.\n  Try {', '.join(remedies)} or a smaller model."
        )


def best_chunks(score: Callable[[int], Score], start: int, most: int) -> int:
    """Find the best chunk count, by halving or doubling `start` while that helps.

    More chunks shrink the bubble, but each has overhead.
    """
    best = start = min(start, most)
    # Memory needs more chunks, never fewer. A profile is noisy, so a change must gain clearly.
    for factor in (2,) if score(start)[0] else (0.5, 2):
        while (chunks := min(most, max(1, int(best * factor)))) != best:
            excess, time = score(best)
            if score(chunks) >= (excess, time * 0.98):
                break
            best = chunks
        if best != start:
            break
    return best


def best_split(work: Workload, places: Sequence[Place], goal: SearchGoal) -> Prediction:
    """Find the best balance, also trying layouts that put several stages on a lane.

    A repeated place shows that `places` already lists the stages, and then they are kept.
    """
    best = best_balance(work, places, goal)
    if not 1 < len(set(places)) == len(places):
        return best
    # Ending on the first lane puts an output beside the embedding that it is tied to, and lets that
    # lane make up its share from both ends of the model. Two stages on every lane, in a V or
    # interleaved, are shorter ones: the pipeline fills sooner, and is easier to balance.
    layouts = [*places, places[0]], [*places, *places[::-1]], [*places, *places]
    for layout, effort in zip(layouts, (_EFFORT, _EFFORT // 4, _EFFORT // 4), strict=True):
        if len(layout) <= len(work.blocks):
            candidate = best_balance(work, layout, goal, effort)
            best = candidate if goal.prefers(candidate, best, margin=0.05) else best
    return best


def best_balance(
    work: Workload, places: Sequence[Place], goal: SearchGoal, effort: int = _EFFORT
) -> Prediction:
    """Find the best balance with one stage at each of `places`."""
    blocks, stages = len(work.blocks), len(places)
    _check_stages(blocks, stages)
    search = _Search(work, places, goal, effort)
    starts = [_even_by_time(work, places), _even_by_memory(work, places)]
    if goal.by_memory or search.score(starts[1]) < search.score(starts[0]):
        starts.reverse()
    if math.comb(blocks - 1, stages - 1) <= _EXHAUSTIVE:
        # Promising ones first, so that most of the rest are ruled out unplayed.
        for balance in [*starts, *map(search.cut, combinations(range(1, blocks), stages - 1))]:
            search.score(balance, to_beat=search.best_score)
    else:
        draw = partial(random.Random(0).sample, range(1, blocks), stages - 1)
        for balance in [*starts, *(search.cut(sorted(draw())) for _ in range(_RANDOM_STARTS))]:
            search.descend(balance)
    return search.best


def decoding_balance(blocks: Sequence[Block], places: Sequence[Place], beam: int) -> Balance:
    """Balance stages on rough costs, counting a per-token block once for each hypothesis."""
    _check_stages(len(blocks), len(places))
    costs = [block.cost * (beam if block.per_token else 1) for block in blocks]
    return _even_balance([costs] * len(places), places)


def _check_stages(blocks: int, stages: int) -> None:
    """Refuse more stages than blocks."""
    if stages > blocks:
        raise UserError(
            f"{stages} places are named, but this model has {blocks} blocks and every stage "
            f"needs one. Name at most {blocks}."
        )


class _Search:
    """Scores balances, remembers the best, and counts the simulation effort that is left."""

    best: Prediction

    def __init__(
        self, work: Workload, places: Sequence[Place], goal: SearchGoal, effort: int
    ) -> None:
        self._work, self._places, self._goal = work, places, goal
        self.best_score = _HOPELESS
        self._scores: dict[Balance, Score] = {}
        self._effort_left = effort

    def cut(self, cuts: Sequence[int]) -> Balance:
        """Convert the positions at which stages start into a balance."""
        return tuple(b - a for a, b in pairwise((0, *cuts, len(self._work.blocks))))

    def score(self, balance: Balance, to_beat: Score = _HOPELESS) -> Score:
        """Score a balance, giving up as soon as it is known not to beat `to_beat`."""
        if balance in self._scores:
            return self._scores[balance]
        self._scores[balance] = _HOPELESS
        plan = make_plan(self._work.blocks, balance, self._places)
        prediction = Prediction(self._work, plan)
        self._effort_left -= 3 * len(self._work.blocks)
        by_time = not self._goal.by_memory
        if by_time and (0, prediction.least_seconds) >= to_beat:
            return _HOPELESS
        # Where stages share a lane, each balance needs a schedule of its own.
        scheduling = len(balance) if len(plan.places) < len(balance) else 1
        self._effort_left -= 2 * prediction.chunks * len(balance) * scheduling
        if by_time and (0, prediction.seconds) >= to_beat:
            return _HOPELESS
        score = self._scores[balance] = self._goal.score(prediction)
        if score < self.best_score:
            self.best, self.best_score = prediction, score
        return score

    def descend(self, balance: Balance) -> None:
        """Give one stage a block less and another one more, near ones first, while that helps."""
        pairs = permutations(range(len(balance)), 2)
        moves = sorted(pairs, key=lambda pair: abs(pair[0] - pair[1]))
        score, failures = self.score(balance), 0
        for giver, taker in cycle(moves):
            if failures == len(moves) or self._effort_left <= 0:
                return
            failures += 1
            moved = tuple(size - (s == giver) + (s == taker) for s, size in enumerate(balance))
            if moved[giver] and (moved_score := self.score(moved, to_beat=score)) < score:
                balance, score, failures = moved, moved_score, 0


def _bytes_used(prediction: Prediction, limit: MemoryLimit) -> int:
    """Return the peak bytes of the lanes that share a memory limit."""
    peaks = zip(prediction.plan.places, prediction.peak_bytes, strict=True)
    return sum(peak for place, peak in peaks if place in limit.places)


def _even_by_time(work: Workload, places: Sequence[Place]) -> Balance:
    """Guess a balance whose stages take about equal time."""
    # A later stage also waits for one chunk to pass through all before it, and back.
    times = [[c.forward + c.backward + c.weights for c in work.costs[place]] for place in places]
    return _even_balance(times, places, 1 / work.chunks)


def _even_by_memory(work: Workload, places: Sequence[Place]) -> Balance:
    """Guess a balance whose stages take about equal memory."""
    lane_of = [places.index(place) for place in places]
    held = [min(chunks_in_flight(lane_of, stage), work.chunks) for stage in range(len(places))]
    if work.schedule == ZERO_BUBBLE:
        held = [min(len(set(places)), work.chunks)] * len(places)
    if not is_bounded(work.schedule):
        held = [work.chunks] * len(places)
    if work.recompute != "never":
        held = [1] * len(places)

    def size(stage: int, cost: BlockCost) -> float:
        return cost.resident + sum(s[0] for s in cost.tied.values()) + held[stage] * cost.kept

    return _even_balance(
        [[size(s, cost) for cost in work.costs[p]] for s, p in enumerate(places)], places
    )


def _even_balance(
    loads: Sequence[Sequence[float]], places: Sequence[Place], waiting: float = 0.0
) -> Balance:
    """Return the balance whose lanes bear the most nearly equal loads.

    `loads[s][b]` is that of block b in stage s. `waiting` is the share of the earlier blocks' load
    that a stage bears as well.
    """
    blocks, stages = len(loads[0]), len(places)
    before = [
        list(accumulate((load * places.count(place) for load in stage_loads), initial=0.0))
        for stage_loads, place in zip(loads, places, strict=True)
    ]

    @cache
    def rest(stage: int, first: int) -> tuple[float, Balance]:
        """Return the least penalty and its balance for the stages and blocks from these on."""
        if stage == stages:
            return (0.0 if first == blocks else math.inf), ()
        options = []
        for end in range(first + 1, blocks - (stages - stage) + 2):
            later, balance = rest(stage + 1, end)
            borne = before[stage][end] - (1 - waiting) * before[stage][first]
            # A high power punishes the heaviest stage most, yet evens out the others as well.
            options.append((later + borne**16, end, balance))
        total, end, balance = min(options)
        return total, (end - first, *balance)

    return rest(0, 0)[1]
