"""Chooses a translation model's balance, stages and chunks from a profile on real batches."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Any

from pipetrain.backends.selection import count_gpus, training_backend
from pipetrain.operators.checking import check_forms
from pipetrain.optimizers import make_optimizer
from pipetrain.planning.blocks import Block
from pipetrain.planning.choice import given_balance, given_chunks
from pipetrain.planning.placement import Place, default_chunks
from pipetrain.planning.plan import check_split, make_plan
from pipetrain.planning.search import SearchGoal, best_chunks, best_split
from pipetrain.planning.simulation import Prediction
from pipetrain.profiling.block_costs import Sample
from pipetrain.profiling.child_process import profile_in_subprocess
from pipetrain.profiling.profiler import Profiler
from pipetrain.runtime.cores import usable_cores
from pipetrain.runtime.job import Chunk, compute_dtype, configure_torch
from pipetrain.runtime.memory import keep_freed_memory
from pipetrain.schema import MAX_CHUNKS, Config

log = logging.getLogger(__name__)

Cutter = Callable[[int], Sequence[Any]]
"""A batch, as a function that cuts it into the data of at most so many chunks."""


@dataclass(frozen=True)
class Forecast:
    """A chosen split with its predicted speed and memory."""

    config: Config
    prediction: Prediction
    goal: SearchGoal
    chunks: int
    """The value for --pipeline-chunks. A batch of fewer sentences has fewer chunks."""
    tokens: float
    """Target tokens in an update, over all replicas."""
    estimated: bool = False
    rivals: Sequence["Forecast"] = ()
    """Faster uses of the same devices, with no pipeline."""

    @property
    def wps(self) -> float:
        """Predicted target tokens a second."""
        return self.tokens / self.prediction.seconds

    @property
    def assumption(self) -> str:
        """A sentence that says what the prediction rests on."""
        if self.estimated:
            return (
                "A prediction from the model's shapes alone. Times are those of its matrix "
                "products on this machine's processor."
            )
        places, replicas = self.prediction.plan.places, self.prediction.work.replicas
        gpus = len({place.device for place in places if place.kind == "cuda"}) * replicas
        cores = sum(place.kind == "cpu" for place in places) * replicas
        needs = ("GPU", gpus, count_gpus(self.config)), ("core", cores, usable_cores())
        for name, needed, here in needs:
            if needed > here:
                return (
                    f"A prediction for a machine with {needed} {name}s. This one has only {here}."
                )
        return "A prediction, from a profile of each kind of block on this machine."

    def check_memory(self) -> None:
        """Raise a UserError with remedies if the split does not fit in memory."""
        pipeline, plan = self.config.pipeline, self.prediction.plan
        places = [plan.places[lane] for lane in plan.lane_of]
        self.goal.check(
            self.prediction,
            fixed_balance=isinstance(pipeline.balance, list),
            fixed_chunks=given_chunks(self.config, places) is not None,
        )


def forecast(
    config: Config,
    blocks: Sequence[Block],
    places: Sequence[Place],
    sample: Sequence[Cutter],
    estimating: bool = False,
    make_blocks: Callable[[], Sequence[Block]] | None = None,
) -> Forecast:
    """Choose all that the flags leave open, and predict the result, even if it does not fit.

    `sample` is a few typical batches, and last the largest. With `make_blocks`, which can be
    pickled, the driver of RPC workers stays off their GPUs.
    """
    pipeline = config.pipeline
    balance = given_balance(pipeline, blocks, places)
    backend, _ = training_backend(config, places)
    if balance:
        check_split(blocks, balance, len(places))
    elif backend == "streams" and len(set(places)) == len(places) > len(blocks):
        places = places[: len(blocks)]
        log.warning(f"this model has {len(blocks)} blocks, so it uses only that many devices")
    profiler = _make_profiler(config, blocks, places, backend)
    profiler.estimating = estimating
    cap = pipeline.memory_cap and pipeline.memory_cap * 2**30
    goal = SearchGoal(profiler.limits(cap), by_memory=pipeline.balance == "memory")

    @cache
    def forecast_with(chunks: int) -> Forecast:
        """Profile with this many chunks in a batch, and choose the balance if it is open."""
        log.info(
            f"{'sizing' if estimating else 'profiling'} the blocks with {chunks} chunk(s) a batch"
        )
        typical = [cut(chunks) for cut in sample[:-1] or sample]
        timed = [batch[len(batch) // 2] for batch in typical]
        largest = max(sample[-1](chunks), key=lambda p: p.source_tokens + p.target_tokens)
        probes = Sample([Chunk(pairs) for pairs in timed], Chunk(largest))
        work = measure(probes, max(map(len, typical)))
        if balance:
            prediction = Prediction(work, make_plan(blocks, balance, places))
        else:
            prediction = best_split(work, places, goal)
        count = work.chunks * work.batches * work.replicas
        tokens = count * fmean(pairs.counted_tokens for pairs in timed)
        return Forecast(config, prediction, goal, chunks, tokens, estimating)

    def score(chunks: int) -> tuple[float, float]:
        """Return the bytes that do not fit, and then the seconds a token. Lower is better."""
        return goal.score(forecast_with(chunks).prediction)[0], 1 / forecast_with(chunks).wps

    measuring: AbstractContextManager = nullcontext(profiler.measure)
    if make_blocks and backend == "rpc" and any(place.kind == "cuda" for place in places):
        measuring = profile_in_subprocess(profiler, make_blocks, config.common.tf32)
    with measuring as measure:
        if chunks := given_chunks(config, places):
            return forecast_with(chunks)
        # Even on one lane, start from several: a whole batch may be too large to profile.
        most = max(len(cut(MAX_CHUNKS)) for cut in sample)
        start = default_chunks(max(2, len(set(places))))
        return forecast_with(best_chunks(score, start, most))


def _make_profiler(
    config: Config, blocks: Sequence[Block], places: Sequence[Place], backend: str
) -> Profiler:
    """Set this process up as the lanes will be, and return a profiler for the config."""
    pipeline, processes = config.pipeline, 0
    if backend != "streams":
        everywhere = len(set(places)) * pipeline.data_parallel
        processes = int(os.environ.get("LOCAL_WORLD_SIZE", everywhere))
    if any(place.kind == "cpu" for place in places):
        keep_freed_memory()  # As the lanes will.
    configure_torch(config.common.tf32)
    return Profiler(
        blocks,
        places,
        pipeline.schedule,
        pipeline.checkpoint,
        compute_dtype(config.common),
        batches=config.optimization.update_freq[-1],
        replicas=pipeline.data_parallel,
        processes=processes,
        relayed=backend == "native",
        optimizer=make_optimizer(config.optimization),
        check_device=check_forms,
    )
