"""Places: what users write in --pipeline-devices, and the devices that these mean here."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipetrain.errors import UserError

log = logging.getLogger(__name__)

_CHUNKS_PER_LANE = 4
_PLACE = re.compile(
    r"(?:(?P<worker>[a-z][\w-]{0,63})/)?"
    r"(?:(?P<gpu>\d{1,4})|(?P<kind>cpu|cuda)(?::(?P<index>\d{1,4}))?)",
    re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True)
class Place:
    """Where a lane runs. Stages with equal places share a lane."""

    kind: str
    index: int = 0
    worker: str | None = None
    gpu: int | None = None
    """The GPU that stands in for `index` when lanes share devices."""

    @property
    def device(self) -> str:
        """The torch device's name."""
        if self.kind == "cpu":
            return "cpu"
        return f"cuda:{self.index if self.gpu is None else self.gpu}"

    def __str__(self) -> str:
        prefix = f"{self.worker}/" if self.worker else ""
        return f"{prefix}{self.kind}:{self.index}"


def parse_place(text: str) -> Place:
    """Parse a place such as `0`, `cpu:1` or `worker1/cuda:0`."""
    match = _PLACE.fullmatch(text.strip())
    if not match:
        raise UserError(
            f"--pipeline-devices has {text!r}, which is not a place. "
            "Write each as 0, cuda:0, cpu, cpu:1 or worker1/cuda:0."
        )
    index = int(match["gpu"] or match["index"] or 0)
    return Place((match["kind"] or "cuda").lower(), index, match["worker"])


def default_places(stages: int, lanes: int, kind: str) -> list[Place]:
    """Spread the stages over at most `lanes` devices, with neighbours together."""
    lanes = min(stages, lanes)
    return [Place(kind, stage * lanes // stages) for stage in range(stages)]


def default_chunks(lanes: int) -> int:
    """Return 4 chunks for each lane, or 1 for a single lane, which has no bubble."""
    return 1 if lanes == 1 else _CHUNKS_PER_LANE * lanes


def fit_places(places: Sequence[Place], *, gpus: int, cpu: bool, share: bool) -> list[Place]:
    """Map the places to a machine with this many GPUs.

    With `cpu` or no GPU, they become CPU lanes. With `share`, GPU numbers wrap around.
    """
    wanted = [place for place in places if place.kind == "cuda"]
    if cpu or not gpus:
        if wanted and not cpu:
            log.warning("there is no GPU here, so device N means CPU lane N")
        return [replace(place, kind="cpu") for place in places]
    missing = [place for place in wanted if place.index >= gpus]
    if missing and not share:
        raise UserError(
            f"--pipeline-devices names {missing[0]}, but this machine has {gpus} GPU(s), "
            f"0 to {gpus - 1}.\n  Name only those, or add --pipeline-share-devices to let "
            "several lanes share a GPU."
        )
    return [replace(p, gpu=p.index % gpus) if p in missing else p for p in places]
