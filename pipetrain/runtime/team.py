"""The processes that run the same command. The leader alone writes and decides."""

from collections.abc import Callable
from typing import Protocol, TypeVar

T = TypeVar("T")


class Team(Protocol):
    """All the processes that run one command. Rank 0 is the leader."""

    is_leader: bool

    def run_on_leader(self, function: Callable[[], T]) -> T:
        """Run `function` in the leader, and give every process its result or its error."""

    def highest(self, value: int) -> int:
        """Return the largest value that any process passed."""


class SoloTeam:
    """The team of a backend in which one process runs the command."""

    is_leader = True

    def run_on_leader(self, function: Callable[[], T]) -> T:
        return function()

    def highest(self, value: int) -> int:
        return value


def run_leader_first(team: Team, function: Callable[[], T]) -> T:
    """Call `function` in the leader, then in the others, and return each process's result.

    So the leader alone fills a cache, or reports what is wrong.
    """
    results: list[T] = []
    team.run_on_leader(lambda: results.append(function()))
    return results[0] if results else function()
