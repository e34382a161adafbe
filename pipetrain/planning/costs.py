"""What a profile found, and the work that it is asked about. Times are seconds, sizes bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pipetrain.planning.blocks import Block
from pipetrain.planning.placement import Place


@dataclass(frozen=True)
class BlockCost:
    """The time and memory of one block on one chunk."""

    forward: float
    backward: float
    inference: float = 0.0
    """A forward pass without gradients: the first pass of a chunk that is recomputed."""
    weights: float = 0.0
    """The weights pass, if the schedule has one. `backward` is then the rest."""
    launching: float = 0.0
    """The host's time to give a GPU both passes."""
    resident: int = 0
    """Weights and buffers, with their gradients, optimiser state and lower-precision copies."""
    trained: int = 0
    """The bytes of the weights that the optimizer steps."""
    matrices: int = 0
    """The part of `trained` that is a layer's matrices."""
    tied: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """Each tie's `resident` and `trained`, which are not in those two: a lane holds them once."""
    kept: int = 0
    """Activations held from the forward pass to the backward pass, the writes included."""
    peak: int = 0
    """The most that is held during either pass, `kept` included."""
    deferred: int = 0
    """What is held from the backward pass to the weights pass."""
    writes: Sequence[int] = ()
    """The bytes of each value that the block writes."""


@dataclass(frozen=True)
class Overheads:
    """What a step costs besides its blocks."""

    update: Mapping[Place, float] = field(default_factory=dict)
    """Seconds a byte of weights, to clear its gradient, take the norm and run the optimizer."""
    matrix_update: Mapping[Place, float] = field(default_factory=dict)
    """What a byte of a layer's matrix takes beyond that, as with Muon."""
    latency: float = 0.0
    """Seconds for a message to wake another lane."""
    transfer: float = 0.0
    """Seconds for each byte that goes to another lane."""
    summing: float = 0.0
    """Seconds for each byte of a gradient that two lanes sum."""
    one_process: bool = False
    """The lanes share an interpreter, so they take turns to launch kernels."""


@dataclass(frozen=True)
class Workload:
    """One update of a model whose split is still open."""

    blocks: Sequence[Block]
    costs: Mapping[Place, Sequence[BlockCost]]
    chunks: int
    """The number of chunks in each batch."""
    schedule: str = "1f1b"
    recompute: str = "never"
    batches: int = 1
    replicas: int = 1
    overheads: Overheads = Overheads()
    relayed: bool = False
    """As in the native backend: values pass through every stage on their way, a recomputation
    waits for its gradient, and the pipeline drains after each batch."""


@dataclass(frozen=True)
class MemoryLimit:
    """Memory that some lanes have between them."""

    name: str
    places: frozenset[Place]
    size: float


def format_bytes(size: float) -> str:
    """Return a size such as `1.5 GiB`."""
    for unit, scale in [("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)]:
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"
