"""The simulated card, which the variable SIMULATED_GPU chooses.

It holds a card's name, and then any changes to that card:

    SIMULATED_GPU=V100
    SIMULATED_GPU=H100,gib=0.5,count=1
    SIMULATED_GPU=V100,cuda=13.0            under a torch that was built for newer cards
    SIMULATED_GPU=L4,capability=8.9,gib=24  a card that is not listed here

CUDA_VISIBLE_DEVICES selects among the cards by their numbers.
"""

import os
from dataclasses import dataclass
from functools import cached_property

_KNOWN = {
    "H100": {"capability": "9.0", "gib": 80},
    "A100": {"capability": "8.0", "gib": 40},
    "T4": {"capability": "7.5", "gib": 16},
    "V100": {"capability": "7.0", "gib": 16},
    "P100": {"capability": "6.0", "gib": 16},
}
# What torch's wheels for each version of CUDA are compiled for.
_ARCHITECTURES = {
    "12.6": (50, 60, 70, 75, 80, 86, 90),
    "13.0": (75, 80, 86, 90, 100, 120),
}


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    memory: int
    cuda: str
    """The version of CUDA that torch is built for."""
    visible: tuple[int, ...]
    """The machine's number for each device that this process sees."""

    @property
    def architectures(self):
        return _ARCHITECTURES[self.cuda]

    @cached_property
    def has_kernels(self):
        """A kernel runs on cards of its own major version, from its minor version on."""
        major, minor = self.capability
        return any(built // 10 == major and built % 10 <= minor for built in self.architectures)


def _describe(name, capability, gib, count=4, cuda="12.6"):
    visible = range(int(count))
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        visible = [int(n) for n in chosen.split(",") if n.isdigit() and int(n) in visible]
    major, minor = map(int, capability.split("."))
    return Card(f"Simulated {name}", (major, minor), int(float(gib) * 2**30), cuda, tuple(visible))


def _chosen_card():
    name, *changes = os.environ.get("SIMULATED_GPU", "H100").split(",")
    return _describe(name, **_KNOWN.get(name, {}) | dict(change.split("=") for change in changes))


CARD = _chosen_card()
