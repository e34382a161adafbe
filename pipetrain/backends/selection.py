"""Chooses a backend and a place for each stage from the pipeline flags, on this machine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from pipetrain.backends import choose_backend
from pipetrain.backends.gpus import (
    check_gpus_usable,
    check_kernels,
    warn_of_emulated_bf16,
)
from pipetrain.planning.host import is_launch_bound
from pipetrain.planning.placement import Place, default_places, fit_places, parse_place
from pipetrain.runtime.cores import usable_cores, usable_gpus
from pipetrain.schema import Config
from pipetrain.system.environment import launched_world_size

_CPU_LANES = 4  # For an automatic split; more threads than this mostly wait for the interpreter.


@dataclass(frozen=True)
class Placement:
    """A backend, the reason that it was chosen, and the place of each stage."""

    backend: str
    reason: str
    places: list[Place]

    @property
    def lanes(self) -> int:
        """The number of lanes."""
        return len(set(self.places))

    @property
    def needs_launch(self) -> bool:
        """Whether native ranks have yet to be started."""
        return self.backend == "native" and not launched_world_size()


def count_gpus(config: Config) -> int:
    """Count the GPUs that this command may use: none with --cpu."""
    return 0 if config.common.cpu else usable_gpus()


def place_stages(config: Config, alone: bool = False, cpu_lanes: int = _CPU_LANES) -> Placement:
    """Choose the backend and places. With `alone`, other tasks of torchrun or srun are ignored."""
    return _check_cards(config, _choose_placement(config, alone, cpu_lanes))


def place_training(config: Config) -> Placement:
    """Choose the backend and places for training, which may prefer a process for each GPU."""
    placement = _choose_placement(config, alone=False, cpu_lanes=_CPU_LANES)
    backend, reason = training_backend(config, placement.places)
    return _check_cards(config, replace(placement, backend=backend, reason=reason))


def training_backend(config: Config, places: Sequence[Place]) -> tuple[str, str]:
    """Choose as `choose_backend` does, but let `auto` take a process for each GPU if faster."""
    pipeline = config.pipeline
    name, reason = choose_backend(
        pipeline.backend, places, pipeline.data_parallel, launched_world_size()
    )
    free = pipeline.backend == "auto" and name != "rpc" and pipeline.data_parallel == 1
    # A factory's blocks may not declare the shapes that ranks need.
    able = not config.model.origin.is_custom and dist.is_available() and dist.is_nccl_available()
    if free and able and is_launch_bound(config, places):
        return "native", f"one process could not keep {len(set(places))} GPUs busy"
    return name, reason


def _choose_placement(config: Config, alone: bool, cpu_lanes: int) -> Placement:
    pipeline, gpus = config.pipeline, count_gpus(config)
    ranks = 0 if alone else launched_world_size()
    named = [parse_place(text) for text in pipeline.devices or []]
    if not config.common.cpu and (not named or any(place.kind == "cuda" for place in named)):
        check_gpus_usable("add --cpu")
    backend, reason = choose_backend(pipeline.backend, named, pipeline.data_parallel, ranks)
    places = named or _default_places(config, gpus, ranks, cpu_lanes)
    if backend != "native" or not gpus:  # Native ranks find their own GPUs, on any host.
        # The launcher of native ranks leaves it to rank 0 to warn that there is no GPU.
        cpu = config.common.cpu or (backend == "native" and not ranks)
        places = fit_places(places, gpus=gpus, cpu=cpu, share=pipeline.share_devices)
    return Placement(backend, reason, places)


def _check_cards(config: Config, placement: Placement) -> Placement:
    """Refuse GPUs that the run would fail on, and warn of those that --bf16 would slow."""
    numbers = {torch.device(p.device).index for p in placement.places if p.kind == "cuda"}
    if not numbers:
        return placement
    # Each replica takes the next run of GPUs.
    span, replicas = max(numbers) - min(numbers) + 1, range(config.pipeline.data_parallel)
    wanted = {number + replica * span for number in numbers for replica in replicas}
    used = [gpu for gpu in range(count_gpus(config)) if gpu in wanted]
    # A rank learns its GPU only from the others, and checks it then.
    if placement.backend != "native" or placement.needs_launch:
        check_kernels(used, "add --cpu")
    if config.common.bf16 and not placement.needs_launch:
        warn_of_emulated_bf16(used)
    return placement


def _default_places(config: Config, gpus: int, ranks: int, cpu_lanes: int) -> list[Place]:
    """Return a place for each stage, for when --pipeline-devices is not given."""
    balance, replicas = config.pipeline.balance, config.pipeline.data_parallel
    lanes = max(1, (ranks or gpus or usable_cores()) // replicas)
    if isinstance(balance, list):
        stages = len(balance)
    elif balance is None:
        stages = 1
    else:
        stages = lanes if gpus or ranks else min(lanes, cpu_lanes)
    return default_places(stages, lanes, "cuda" if gpus else "cpu")
