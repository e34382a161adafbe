"""Profiles any list of blocks on the lanes that will run it, and chooses its balance."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from pipetrain.optimizers.adam import Adam
from pipetrain.planning.blocks import Block
from pipetrain.planning.costs import BlockCost, MemoryLimit, Overheads, Workload
from pipetrain.planning.placement import Place
from pipetrain.planning.plan import make_plan
from pipetrain.planning.schedule import ZERO_BUBBLE
from pipetrain.planning.search import SearchGoal, best_balance
from pipetrain.profiling.bench import Bench
from pipetrain.profiling.block_costs import Sample, profile_blocks
from pipetrain.profiling.estimates import estimate_blocks
from pipetrain.profiling.overheads import measure_overheads
from pipetrain.runtime.cores import core_share, usable_cores
from pipetrain.runtime.job import Chunk, DeviceCheck
from pipetrain.runtime.memory import device_capacity
from pipetrain.runtime.optimizer import Optimizer

_MOST_AT_ONCE = 4  # Lanes that are timed at once. Each needs a copy of the block.


def choose_balance(
    blocks: Sequence[Block],
    sample: Sequence[Chunk],
    places: Sequence[Place],
    *,
    schedule: str = "1f1b",
    recompute: str = "never",
    dtype: torch.dtype | None = None,
) -> list[int]:
    """Profile `sample`, a batch's chunks, and return the best balance for these places."""
    if len(places) == 1:
        return [len(blocks)]
    profiler = Profiler(blocks, places, schedule, recompute, dtype)
    work = profiler.measure(Sample([sample[len(sample) // 2]], sample[0]), len(sample))
    goal = SearchGoal(profiler.limits(None))
    best = best_balance(work, places, goal)
    goal.check(best)
    return best.plan.balance


@dataclass
class Profiler:
    """Measures blocks for some places. A GPU that this machine lacks is measured on another."""

    blocks: Sequence[Block]
    places: Sequence[Place]
    schedule: str = "1f1b"
    recompute: str = "never"
    dtype: torch.dtype | None = None
    batches: int = 1
    replicas: int = 1
    processes: int = 0
    """The processes on this host, each with one lane; 0 when the lanes are threads of this one."""
    relayed: bool = False
    optimizer: Optimizer = field(default_factory=Adam)
    estimating: bool = False
    """Whether to estimate from shapes, without building or running any block for real."""
    check_device: DeviceCheck | None = None
    _overheads: Overheads | None = field(default=None, init=False)

    def measure(self, sample: Sample, chunks: int) -> Workload:
        """Measure the blocks and the overheads, for a batch of `chunks` chunks."""
        make_plan(self.blocks, [len(self.blocks)], self.places[:1])  # Refuses a broken model.
        benches = self._benches()
        by_bench = {bench: self._costs(sample, bench) for bench in dict.fromkeys(benches.values())}
        costs = {place: by_bench[bench] for place, bench in benches.items()}
        if self._overheads is None:
            self._overheads = measure_overheads(
                benches, costs[self.places[0]], self.optimizer, not self.processes
            )
        for device in {b.place.device for b in benches.values() if b.place.kind == "cuda"}:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)  # A run reports its own peak.
        return Workload(
            self.blocks,
            costs,
            chunks,
            self.schedule,
            self.recompute,
            self.batches,
            self.replicas,
            self._overheads,
            self.relayed,
        )

    def limits(self, cap: float | None) -> list[MemoryLimit]:
        """Return the memory limit of each device. With a `cap`, each CPU lane counts as one."""
        sharing: dict[str, set[Place]] = {}
        for place in self.places:
            name = str(place) if cap and place.kind == "cpu" else place.device
            sharing.setdefault(name, set()).add(place)
        limits = []
        for name, places in sharing.items():
            place = next(iter(places))
            size = cap or device_capacity(_stand_in(place).device)
            if not cap and place.kind == "cpu" and self.processes:
                size *= len(places) / self.processes  # Other replicas are here, or lanes elsewhere.
            limits.append(MemoryLimit(name, frozenset(places), size))
        return limits

    def _costs(self, sample: Sample, bench: Bench) -> list[BlockCost]:
        """Measure or estimate every block on one bench."""
        recomputing, deferring = self.recompute != "never", self.schedule == ZERO_BUBBLE
        setting = bench, self.optimizer, self.dtype
        if self.estimating:
            return estimate_blocks(self.blocks, sample.largest, *setting, deferring)
        if self.check_device:
            self.check_device(bench.place.device, self.dtype)
        return profile_blocks(self.blocks, sample, *setting, recomputing, deferring)

    def _benches(self) -> dict[Place, Bench]:
        """Return the bench for each lane. Lanes with the same hardware share one."""
        lanes = list(dict.fromkeys(self.places))
        on_cpu = [place for place in lanes if place.kind == "cpu"]
        on_gpus = [place for place in lanes if place.kind == "cuda"]
        cores, sharers = usable_cores(), self.processes or len(on_cpu)
        at_once = 1 if self.processes else min(len(on_cpu), cores, _MOST_AT_ONCE)
        by_gpu_model: dict[str, Bench] = {}
        benches = {}
        for place in lanes:
            if place.kind == "cpu":
                threads = core_share(cores, sharers, on_cpu.index(place))
                benches[place] = Bench(on_cpu[0], threads, at_once)
            else:
                # A context on another process's GPU would take memory there for the whole run.
                here = _stand_in(on_gpus[0] if self.processes else place)
                model = torch.cuda.get_device_name(here.device)
                benches[place] = by_gpu_model.setdefault(model, Bench(here))
        return benches


def _stand_in(place: Place) -> Place:
    """Return the place on a GPU that this machine has, if it names one that is missing."""
    if place.kind == "cpu" or place.gpu is not None:
        return place
    return replace(place, gpu=place.index % torch.cuda.device_count())
