"""From the pipeline flags to a backend and a place for each stage, on this machine."""

from dataclasses import dataclass

import torch

from pipetrain.backends import choose_backend, launched_ranks
from pipetrain.model.transformer import transformer_blocks
from pipetrain.planning.placement import Place, default_places, fit_places, parse_place
from pipetrain.planning.plan import check_split
from pipetrain.runtime.cores import usable_cores
from pipetrain.schema import Config

_CPU_LANES = 4  # For an automatic split; more threads than this mostly wait for the interpreter.


@dataclass(frozen=True)
class Placement:
    backend: str
    reason: str
    places: list[Place]

    @property
    def lanes(self) -> int:
        return len(set(self.places))


def count_gpus(config: Config) -> int:
    return torch.cuda.device_count() if not config.common.cpu and torch.cuda.is_available() else 0


def place_stages(config: Config) -> Placement:
    """Needs no data, so an impossible split is refused before any work."""
    pipeline, gpus = config.pipeline, count_gpus(config)
    named = [parse_place(text) for text in pipeline.devices or []]
    backend, reason = choose_backend(pipeline.backend, named, pipeline.data_parallel)
    places = named or _default_places(config, gpus)
    if isinstance(pipeline.balance, list) and not config.model.factory:
        check_split(transformer_blocks(config.model, 0, 0, 0), pipeline.balance, len(places))
    if backend != "native" or not gpus:  # Its ranks may be on other hosts, and find their own GPUs.
        # The launcher of native ranks leaves it to rank 0 to warn that there is no GPU.
        cpu = config.common.cpu or (backend == "native" and not launched_ranks())
        places = fit_places(places, gpus=gpus, cpu=cpu, share=pipeline.share_devices)
    return Placement(backend, reason, places)


def _default_places(config: Config, gpus: int) -> list[Place]:
    balance, replicas = config.pipeline.balance, config.pipeline.data_parallel
    lanes = max(1, (launched_ranks() or gpus or usable_cores()) // replicas)
    if isinstance(balance, list):
        stages = len(balance)
    elif balance is None:
        stages = 1
    else:
        stages = lanes if gpus or launched_ranks() else min(lanes, _CPU_LANES)
    return default_places(stages, lanes, "cuda" if gpus else "cpu")
