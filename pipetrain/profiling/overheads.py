"""Measures what an update costs besides its blocks: the optimiser, and messages between lanes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from statistics import median
from time import perf_counter

import torch
from torch import nn

from pipetrain.planning.blocks import Block
from pipetrain.planning.costs import BlockCost, Overheads
from pipetrain.planning.placement import Place
from pipetrain.planning.plan import make_plan
from pipetrain.profiling.bench import Bench, TimedWork
from pipetrain.runtime.building import build_modules, named_tensors
from pipetrain.runtime.link import Mailbox
from pipetrain.runtime.optimizer import Optimizer, OptimizerStep, WeightRole
from pipetrain.runtime.weights import Weights

_MOST_BYTES = 1 << 24  # With gradients and moments, more than caches hold.
_TENSORS_IN_A_BLOCK = 12
# Assumed, since the processes do not exist yet: a message between two takes a few wake-ups, and
# its bytes are copied into the kernel and out again.
_PROCESS_LATENCY = 3e-4
_PROCESS_COPIES = 4


def measure_overheads(
    benches: Mapping[Place, Bench],
    costs: Sequence[BlockCost],
    optimizer: Optimizer,
    one_process: bool,
) -> Overheads:
    """Measure the optimizer and copies on the benches, and derive the cost of messages."""
    tied = {tie: size for cost in costs for tie, (_, size) in cost.tied.items()}
    trained = max(4, sum(cost.trained for cost in costs) + sum(tied.values()))
    # As much as one lane will have, in tensors of the model's usual size.
    size = min(_MOST_BYTES, max(4, trained // len(benches)))
    tensors = max(1, _TENSORS_IN_A_BLOCK * len(costs) * size // trained)
    work = optimizer, size, tensors
    update = matrix_update = {
        bench: _time_update(bench, *work, WeightRole()) for bench in set(benches.values())
    }
    matrix, role = torch.empty(2, 2), WeightRole(is_matrix=True)
    if optimizer.state_shapes(matrix, role) != optimizer.state_shapes(matrix, WeightRole()):
        matrix_update = {bench: _time_update(bench, *work, role) for bench in update}

    first = min(benches.values(), key=lambda bench: bench.place.kind == "cpu")
    devices = list(dict.fromkeys(place.device for place in benches))
    copying = _time_copy(first, first.place.device)
    if devices == ["cpu"]:
        transfer = 0.0 if one_process else _PROCESS_COPIES * copying
    else:
        others = [
            d for d in devices if d != first.place.device and one_process and _device_exists(d)
        ]
        # A GPU that is not here, or is another process's, is taken to be as far as the host.
        transfer = _time_copy(first, others[0] if others else "cpu" if devices[1:] else devices[0])
    return Overheads(
        update={place: update[bench] for place, bench in benches.items()},
        matrix_update={place: matrix_update[b] - update[b] for place, b in benches.items()},
        latency=_time_wake_up() if one_process else _PROCESS_LATENCY,
        transfer=transfer,
        summing=2 * transfer + 3 * copying,  # There and back; add, keep the sum, take the sum.
        one_process=one_process,
    )


def _device_exists(device: str) -> bool:
    return device == "cpu" or torch.device(device).index < torch.cuda.device_count()


def _time_update(
    bench: Bench, optimizer: Optimizer, size: int, tensors: int, role: WeightRole
) -> float:
    """Return the seconds of an optimizer update for each byte, on `size` bytes of matrices."""
    side = max(1, math.isqrt(size // 4 // tensors))
    blocks = [Block(lambda: nn.ParameterList(torch.ones(tensors, side, side).unbind()), reads=())]
    plan = make_plan(blocks, [1], [bench.place])

    def matrices() -> Weights:
        """Make the Weights to step, all with this role."""
        modules = build_modules(blocks, 0, bench.place.device)
        roles = dict.fromkeys(named_tensors(modules, plan).values(), role)
        return Weights(modules, plan, 0, optimizer, roles)

    def update(weights: Weights) -> Iterator[None]:
        weights.zero_gradients()
        weights.gradient_norm()
        weights.step(OptimizerStep(1, lr=1e-3, divisor=1.0))
        yield

    tasks: list[TimedWork] = [partial(update, matrices()) for _ in range(bench.at_once)]
    bench.run(*(partial(list, task()) for task in tasks))  # The first step allocates its state.
    return bench.time(tasks)[0][0] / (4 * side * side * tensors)


def _time_copy(bench: Bench, device: str) -> float:
    """Return the seconds for each byte that is copied from the bench's device to `device`."""
    source = torch.ones(_MOST_BYTES // 4, device=bench.place.device)
    target = torch.ones_like(source, device=device)

    def copy() -> Iterator[None]:
        target.copy_(source)
        yield

    return bench.time([copy])[0][0] / source.nbytes


def _time_wake_up() -> float:
    """Return the seconds that a message takes to wake another thread."""
    boxes = Mailbox(), Mailbox()

    def round_trips(side: int) -> float:
        """Play one side of a ping-pong, and return half of the median round trip."""
        times = []
        for turn in range(20):
            start = perf_counter()
            if side == 0:
                boxes[1].put(turn, None)
            boxes[side].take_any([turn])
            if side == 1:
                boxes[0].put(turn, None)
            times.append(perf_counter() - start)
        return median(times) / 2

    return Bench(Place("cpu")).run(partial(round_trips, 0), partial(round_trips, 1))[0]
