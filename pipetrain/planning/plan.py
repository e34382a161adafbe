"""A split of a model: its stages, their lanes, the routes between them and the tied weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from pipetrain.errors import UserError, did_you_mean
from pipetrain.planning.blocks import Block, describe_blocks
from pipetrain.planning.placement import Place


@dataclass(frozen=True)
class Route:
    """A value that goes from the stage that writes it straight to a stage that reads it."""

    name: str
    source: int
    target: int
    has_gradient: bool = True
    """False for a value that no trained weight has a part in."""


@dataclass(frozen=True)
class Tie:
    """One weight that several blocks use. Each of `lanes` has a copy, and the first owns it."""

    name: str
    parameters: tuple[str, ...]
    lanes: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    """Where each block runs, and what passes between the stages."""

    stages: tuple[range, ...]
    """The blocks of each stage."""
    lane_of: tuple[int, ...]
    """The lane of each stage."""
    places: tuple[Place, ...]
    """The place of each lane."""
    costs: tuple[float, ...]
    """The rough time of each stage."""
    routes: tuple[Route, ...]
    ties: tuple[Tie, ...]

    @property
    def balance(self) -> list[int]:
        """The number of blocks in each stage."""
        return [len(blocks) for blocks in self.stages]

    @property
    def devices(self) -> list[str]:
        """The place of each stage, as --pipeline-devices writes it."""
        return [str(self.places[lane]) for lane in self.lane_of]

    def stages_on(self, lane: int) -> list[int]:
        return [stage for stage in range(len(self.stages)) if self.lane_of[stage] == lane]

    def routes_into(self, stage: int) -> list[Route]:
        return [route for route in self.routes if route.target == stage]

    def routes_from(self, stage: int) -> list[Route]:
        return [route for route in self.routes if route.source == stage]


def format_list(values: Sequence[object]) -> str:
    """Format a list as a flag's value, such as `[1,3,2]`."""
    return f"[{','.join(map(str, values))}]"


def make_plan(blocks: Sequence[Block], balance: Sequence[int], places: Sequence[Place]) -> Plan:
    """Give `balance[s]` blocks to stage s, and put that stage at `places[s]`."""
    check_split(blocks, balance, len(places))
    stages = tuple(range(*ends) for ends in pairwise(accumulate(balance, initial=0)))
    lanes = tuple(dict.fromkeys(places))
    lane_of = tuple(lanes.index(place) for place in places)
    stage_of = [stage for stage, size in enumerate(balance) for _ in range(size)]
    return Plan(
        stages=stages,
        lane_of=lane_of,
        places=lanes,
        costs=tuple(sum(blocks[index].cost for index in stage) for stage in stages),
        routes=_find_routes(blocks, stage_of),
        ties=_find_ties(blocks, [lane_of[stage] for stage in stage_of]),
    )


def check_split(blocks: Sequence[Block], balance: Sequence[int], places: int) -> None:
    """Refuse a balance that does not cover the blocks, or has not one stage for each place."""
    flag = f"--pipeline-balance {format_list(balance)}"
    if any(size < 1 for size in balance):
        raise UserError(f"{flag} has an empty stage. Give every stage at least 1 block.")
    if sum(balance) != len(blocks):
        raise UserError(
            f"{flag} covers {sum(balance)} blocks, but this model has {len(blocks)}:\n"
            f"  {describe_blocks(blocks)}.\n  Try --pipeline-balance auto."
        )
    if places != len(balance):
        raise UserError(
            f"{flag} has {len(balance)} stages, but --pipeline-devices names {places}.\n"
            "  Give one place for each stage (a place may be repeated), or --pipeline-balance auto."
        )


def _find_routes(blocks: Sequence[Block], stage_of: Sequence[int]) -> tuple[Route, ...]:
    """Find the values that a stage reads from an earlier one."""
    written: dict[str, tuple[int, bool]] = {}  # By which stage, and whether it has a gradient.
    routes = []
    for block, stage in zip(blocks, stage_of, strict=True):
        for name in block.reads:
            if name not in written:
                raise UserError(
                    f"block {block.name} reads {name!r}, which no block before it writes."
                    + did_you_mean(name, written)
                )
            source, has_gradient = written[name]
            if source != stage:
                routes.append(Route(name, source, stage, has_gradient))
        trained = not block.frozen or any(written[name][1] for name in block.reads)
        written.update(dict.fromkeys(block.writes, (stage, trained)))
    return tuple(dict.fromkeys(routes))


def _find_ties(blocks: Sequence[Block], lane_of_block: Sequence[int]) -> tuple[Tie, ...]:
    """Group the blocks' shared parameters by tie, with the lanes that need a copy."""
    users: dict[str, dict[str, int]] = {}
    for block, lane in zip(blocks, lane_of_block, strict=True):
        for parameter, tie in block.shares.items():
            users.setdefault(tie, {})[f"{block.name}.{parameter}"] = lane
    return tuple(
        Tie(name, tuple(lanes), tuple(dict.fromkeys(lanes.values())))
        for name, lanes in users.items()
    )
