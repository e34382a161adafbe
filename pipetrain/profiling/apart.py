"""Profiling in a process that then ends. Nothing else frees the memory of a CUDA context."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from pipetrain.planning.blocks import Block
from pipetrain.planning.costs import Workload
from pipetrain.profiling.block_costs import Sample
from pipetrain.profiling.profiler import Profiler
from pipetrain.runtime.job import set_up_kernels
from pipetrain.system.orphans import end_with_pool_owner

_profilers: list[Profiler] = []
"""The one of that process."""


@contextmanager
def measuring_apart(
    profiler: Profiler, make_blocks: Callable[[], Sequence[Block]], tf32: bool
) -> Iterator[Callable[[Sample, int], Workload]]:
    """Gives a stand-in for `profiler.measure`."""
    arguments = replace(profiler, blocks=()), make_blocks, tf32
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, arguments) as pool:
        yield lambda *given: replace(pool.submit(_measure, *given).result(), blocks=profiler.blocks)


def _start(profiler: Profiler, make_blocks: Callable[[], Sequence[Block]], tf32: bool) -> None:
    end_with_pool_owner()
    set_up_kernels(tf32)
    _profilers.append(replace(profiler, blocks=make_blocks()))


def _measure(sample: Sample, chunks: int) -> Workload:
    return replace(_profilers[0].measure(sample, chunks), blocks=())
