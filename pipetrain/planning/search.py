"""Finds the balance whose simulated update is the shortest that fits in memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, combinations, pairwise, permutations

from pipetrain.errors import UserError
from pipetrain.planning.costs import BlockCost, Limit, Workload, format_bytes
from pipetrain.planning.placement import Place
from pipetrain.planning.plan import as_flag, make_plan
from pipetrain.planning.schedule import in_flight
from pipetrain.planning.simulation import Prediction

Balance = tuple[int, ...]
Score = tuple[float, float]

_EXHAUSTIVE = 500  # Up to so many balances, all are tried: 16 blocks in 4 stages have 455.
_EFFORT = 1_500_000  # Actions that one search may simulate beyond that.


@dataclass(frozen=True)
class Goal:
    limits: Sequence[Limit] = ()
    by_memory: bool = False
    """Make the fullest lane as small as can be, whatever the time."""

    def score(self, prediction: Prediction) -> Score:
        """The bytes that do not fit, and then what is to be minimised. Lower is better."""
        excess = sum(max(0, _use(prediction, limit) - limit.size) for limit in self.limits)
        return excess, max(prediction.peak_bytes) if self.by_memory else prediction.seconds

    def prefers(self, new: Prediction, old: Prediction, margin: float) -> bool:
        """`margin` is the share by which `new` must win, since measurements are noisy."""
        excess, value = self.score(old)
        return self.score(new) < (excess, value * (1 - margin))

    def check(self, prediction: Prediction) -> None:
        """Refuse the best split that was found, if even that does not fit."""
        if not self.score(prediction)[0]:
            return
        limit = max(self.limits, key=lambda limit: _use(prediction, limit) - limit.size)
        need, work, plan = _use(prediction, limit), prediction.work, prediction.plan
        lanes = [lane for lane, place in enumerate(plan.places) if place in limit.places]
        weights = sum(prediction.weights[lane][0] for lane in lanes)
        remedies = []
        if weights < limit.size:
            remedies += ["--pipeline-checkpoint always"] * (work.recompute != "always")
            remedies += ["--pipeline-schedule 1f1b"] * (work.schedule != "1f1b")
            remedies += ["more --pipeline-chunks", "a lower --max-tokens with more --update-freq"]
        remedies += ["more devices", "a smaller model"]
        raise UserError(
            f"the model does not fit in memory. At best, as {as_flag(plan.balance)} in "
            f"{work.chunks} chunk(s), it needs {format_bytes(need)} on {limit.name}:\n  "
            f"{format_bytes(need - limit.size)} over the cap of {format_bytes(limit.size)}. "
            f"Weights, gradients and Adam's state take {format_bytes(weights)} of that.\n  "
            f"Try {', '.join(remedies)}, or a higher --pipeline-memory-cap."
        )


def best_chunks(score: Callable[[int], Score], start: int, most: int) -> int:
    """Halve or double while that helps. More chunks shrink the bubble, but each has overhead."""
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


def best_split(work: Workload, places: Sequence[Place], goal: Goal) -> Prediction:
    """Choose the stages too, unless a repeated place shows that `places` already lists them."""
    best = best_balance(work, places, goal)
    if 1 < len(set(places)) == len(places) < len(work.blocks):
        # Ending on the first lane puts an output beside the embedding that it is tied to, and
        # lets that lane make up its share from both ends of the model.
        looped = best_balance(work, [*places, places[0]], goal)
        if goal.prefers(looped, best, margin=0.05):
            return looped
    return best


def best_balance(work: Workload, places: Sequence[Place], goal: Goal) -> Prediction:
    """With one stage at each of `places`."""
    blocks, stages = len(work.blocks), len(places)
    if stages > blocks:
        raise UserError(
            f"{stages} places are named, but this model has {blocks} blocks and every stage "
            f"needs one. Name at most {blocks}."
        )
    search = _Search(work, places, goal)
    if math.comb(blocks - 1, stages - 1) <= _EXHAUSTIVE:
        # Promising ones first, so that most of the rest are ruled out unplayed.
        search.offer(_even_by_time(work, places))
        for cuts in combinations(range(1, blocks), stages - 1):
            search.offer(tuple(b - a for a, b in pairwise((0, *cuts, blocks))))
    else:
        search.offer(_even_by_time(work, places))
        search.offer(_even_by_memory(work, places))
        while search.effort < _EFFORT and search.improve():
            pass
    return search.best


class _Search:
    best: Prediction

    def __init__(self, work: Workload, places: Sequence[Place], goal: Goal) -> None:
        self._work, self._places, self._goal = work, places, goal
        self._score: Score = (math.inf, math.inf)
        self._seen: set[Balance] = set()
        self.effort = 0

    def offer(self, balance: Balance) -> bool:
        """Keep the balance if it is the best so far."""
        if balance in self._seen:
            return False
        self._seen.add(balance)
        plan = make_plan(self._work.blocks, balance, self._places)
        prediction = Prediction(self._work, plan)
        self.effort += 2 * len(self._work.blocks)
        if not self._goal.by_memory and (0, prediction.floor) >= self._score:
            return False
        # Where stages share a lane, each balance needs a schedule of its own.
        scheduling = len(balance) if len(plan.places) < len(balance) else 1
        self.effort += 2 * prediction.chunks * len(balance) * scheduling
        score = self._goal.score(prediction)
        if score >= self._score:
            return False
        self.best, self._score = prediction, score
        return True

    def improve(self) -> bool:
        improved = False
        for balance in self._moves():
            improved |= self.offer(balance)
            if self.effort >= _EFFORT:
                break
        return improved

    def _moves(self) -> Iterator[Balance]:
        """One block less in one stage of the best balance and one more in another, near first."""
        pairs = permutations(range(len(self._places)), 2)
        for giver, taker in sorted(pairs, key=lambda pair: abs(pair[0] - pair[1])):
            balance = self.best.plan.balance
            balance[giver] -= 1
            balance[taker] += 1
            if balance[giver]:
                yield tuple(balance)


def _use(prediction: Prediction, limit: Limit) -> int:
    peaks = zip(prediction.plan.places, prediction.peak_bytes, strict=True)
    return sum(peak for place, peak in peaks if place in limit.places)


def _even_by_time(work: Workload, places: Sequence[Place]) -> Balance:
    return _even(work, places, lambda _, cost: cost.forward + cost.backward)


def _even_by_memory(work: Workload, places: Sequence[Place]) -> Balance:
    lane_of = [places.index(place) for place in places]
    held = [min(in_flight(lane_of, stage), work.chunks) for stage in range(len(places))]
    if work.schedule != "1f1b":
        held = [work.chunks] * len(places)
    if work.recompute != "never":
        held = [1] * len(places)

    def size(stage: int, cost: BlockCost) -> float:
        return cost.resident + sum(s[0] for s in cost.tied.values()) + held[stage] * cost.kept

    return _even(work, places, size)


def _even(
    work: Workload, places: Sequence[Place], load: Callable[[int, BlockCost], float]
) -> Balance:
    """Stages of nearly equal load, as a start. Those that share a lane share its due."""
    blocks, stages = len(work.blocks), len(places)
    before = [
        list(accumulate((load(s, c) * places.count(p) for c in work.costs[p]), initial=0.0))
        for s, p in enumerate(places)
    ]

    @cache
    def rest(stage: int, first: int) -> tuple[float, Balance]:
        if stage == stages:
            return (0.0 if first == blocks else math.inf), ()
        options = []
        for end in range(first + 1, blocks - (stages - stage) + 2):
            later, balance = rest(stage + 1, end)
            # A high power punishes the heaviest stage most, yet evens out the others as well.
            options.append((later + (before[stage][end] - before[stage][first]) ** 8, end, balance))
        total, end, balance = min(options)
        return total, (end - first, *balance)

    return rest(0, 0)[1]
