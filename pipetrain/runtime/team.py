"""The processes that run the same command. The leader alone writes and decides."""

from collections.abc import Callable
from typing import Protocol, TypeVar

T = TypeVar("T")


class Team(Protocol):
    is_leader: bool

    def decide(self, function: Callable[[], T]) -> T:
        """Run `function` in the leader, and give every process its result or its error."""

    def highest(self, value: int) -> int:
        """The largest value that any process passed."""


class Solo:
    """The team of a backend in which one process runs the command."""

    is_leader = True

    def decide(self, function: Callable[[], T]) -> T:
        return function()

    def highest(self, value: int) -> int:
        return value


def leader_first(team: Team, function: Callable[[], T]) -> T:
    """Each process's own result. The leader alone fills a cache, or reports what is wrong."""
    found: list[T] = []
    team.decide(lambda: found.append(function()))
    return found[0] if found else function()
