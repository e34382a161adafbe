"""Predicts the memory of decoding on GPUs, from a model's config alone."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from pipetrain.backends.selection import count_gpus
from pipetrain.errors import UserError
from pipetrain.inference.batches import BatchLimits
from pipetrain.inference.generator import cached_tokens, length_limits, likely_lengths
from pipetrain.inference.job import inference_job
from pipetrain.inference.memory import LaneMemory
from pipetrain.inference.settings import decoding_config, given_quantize
from pipetrain.loading.models import ensemble_member_names, open_outline
from pipetrain.models.families import family_of
from pipetrain.models.task import Task
from pipetrain.models.tuning import for_decoding
from pipetrain.planning.costs import format_bytes
from pipetrain.planning.placement import Place, default_places, parse_place
from pipetrain.runtime.building import build_meta_modules
from pipetrain.runtime.decoding import Capacity
from pipetrain.runtime.footprint import Footprint
from pipetrain.runtime.job import Job
from pipetrain.runtime.memory import device_capacity
from pipetrain.schema import Config


class LaneForecast(NamedTuple):
    """One lane's bytes."""

    place: Place
    weights: int
    caches: int
    peak: int
    """The weights, the caches, and the logits or activations beside them."""


@dataclass(frozen=True)
class DecodingForecast:
    """The batches that `translate` would make of equally long sentences, and their memory."""

    job: Job
    beam: int
    source_length: int
    target_length: int
    sentences: int
    """The sentences of one batch."""
    lanes: Sequence[LaneForecast]
    cap: float
    """The bytes that a lane may take, which are infinite if no GPU or cap is known."""

    def check_memory(self) -> None:
        """Raise a UserError with remedies if not even the smallest batch fits."""
        if (lane := max(self.lanes, key=lambda lane: lane.peak)).peak > self.cap:
            remedy = "" if self.job.dtype else "--bf16 or --fp16, "
            raise UserError(
                f"decoding does not fit in memory.\n  {self.sentences} sentence(s) at a time need "
                f"{format_bytes(lane.peak)} on {lane.place}, which is "
                f"{format_bytes(lane.peak - self.cap)} over the cap of {format_bytes(self.cap)}.\n"
                f"  The weights take {format_bytes(lane.weights)} of that.\n"
                f"  Try {remedy}more devices, a lower --beam or a smaller model."
            )


def forecast_decoding(
    name: str, config: Config, given: Collection[str], length: int
) -> DecodingForecast:
    """Forecast `translate` with the model or ensemble `name`, for sources of `length` tokens."""
    tasks = _outline_tasks(name, config, given)
    config, family = tasks[0].config, tasks[0].family
    if length > (limit := config.model.max_source_positions):
        raise UserError(
            f"--sentence-length is {length}, but this model takes at most {limit} tokens."
        )
    job, cap = inference_job(tasks, _places(config)), _memory_cap(config)
    footprints = _footprints(job)
    lanes = [
        Capacity(1, math.inf, ((each, cap - each.weights - each.casts - each.dequantized),))
        for each in footprints
    ]
    capacity = Capacity.of(lanes, len(lanes))
    if math.isinf(cap):
        capacity = capacity._replace(gpus=())

    generation, sizes = config.generation, np.array([length])
    beam = 1 if generation.sampling else generation.beam
    lengths = likely_lengths(generation, sizes, length_limits(config, sizes, extended=False))
    cost = cached_tokens(sizes, beam, lengths)
    limits = BatchLimits.of(tasks[0], job.plan.places, capacity, beam)
    plenty = [np.repeat(each, limits.sentences) for each in (cost, sizes, np.array([True]))]
    sentences = len(limits.split(*plenty)[0])

    def forecast_lane(place: Place, footprint: Footprint) -> LaneForecast:
        memory = LaneMemory.of(footprint, family, capacity.in_flight, beam)
        batch = sentences * beam, sentences * int(cost[0])
        weights = footprint.weights + footprint.casts
        peak = weights + footprint.dequantized + memory.peak(*batch, sentences * length)
        return LaneForecast(place, weights, int(memory.caches(*batch)), int(peak))

    forecasts = list(map(forecast_lane, job.plan.places, footprints))
    return DecodingForecast(job, beam, length, int(lengths[0]), sentences, forecasts, cap)


def _outline_tasks(name: str, config: Config, given: Collection[str]) -> list[Task]:
    """Return each member's task, which can list its blocks but has no tokenizer."""
    outlines = [open_outline(member, config.data) for member in ensemble_member_names(name)]
    quantize = given_quantize(config, given)
    members = [
        replace(stored, model=for_decoding(stored.model, quantize)) for stored, _ in outlines
    ]
    if not all(family_of(member.model).has_outline for member in members):
        raise UserError(
            f"{name} is from --model-factory, so its config does not tell its memory. "
            "pipetrain translate sizes its batches once the model is built."
        )
    config = decoding_config(config, given, members, as_trained=True)
    tokenizers: list[Any] = [SimpleNamespace(vocabulary=vocabulary) for _, vocabulary in outlines]
    models = [config.model, *(member.model for member in members[1:])]
    return [
        Task(replace(config, model=model), tokenizer)
        for model, tokenizer in zip(models, tokenizers, strict=True)
    ]


def _places(config: Config) -> list[Place]:
    """Return the GPUs that the flags name, whether or not this machine has them."""
    pipeline = config.pipeline
    stages = len(pipeline.balance) if isinstance(pipeline.balance, list) else 1
    if pipeline.balance and not isinstance(pipeline.balance, list):
        stages = max(1, count_gpus(config))
    places = list(map(parse_place, pipeline.devices or [])) or default_places(
        stages, stages, "cuda"
    )
    if config.common.cpu or any(place.kind == "cpu" for place in places):
        raise UserError(
            "plan --path predicts the memory of GPUs, and needs none here. Leave out --cpu, and "
            "name no CPU in --pipeline-devices."
        )
    return places


def _memory_cap(config: Config) -> float:
    """Return --pipeline-memory-cap in bytes, or else what this machine's first GPU allows."""
    if cap := config.pipeline.memory_cap:
        return cap * 2**30
    return device_capacity("cuda:0") if count_gpus(config) else math.inf


def _footprints(job: Job) -> list[Footprint]:
    """Size each lane on modules that have shapes and no contents."""
    blocks, plan, footprints = job.make_blocks(), job.plan, []
    for lane in range(len(plan.places)):
        own = [blocks[index] for stage in plan.stages_on(lane) for index in plan.stages[stage]]
        footprints.append(Footprint.of(blocks, build_meta_modules(own), job.dtype))
    return footprints
