"""Profiles in a process that then ends, since nothing else frees a CUDA context's memory."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from pipetrain.planning.blocks import Block
from pipetrain.planning.costs import Workload
from pipetrain.profiling.block_costs import Sample
from pipetrain.profiling.profiler import Profiler
from pipetrain.runtime.job import configure_torch
from pipetrain.system.parent_process import exit_with_pool_owner

_profilers: list[Profiler] = []
"""In the child process, its one profiler."""


@contextmanager
def profile_in_subprocess(
    profiler: Profiler, make_blocks: Callable[[], Sequence[Block]], tf32: bool
) -> Iterator[Callable[[Sample, int], Workload]]:
    """Yield a function that does what `profiler.measure` does, in a child process."""
    arguments = replace(profiler, blocks=()), make_blocks, tf32
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, arguments) as pool:
        yield lambda *given: replace(pool.submit(_measure, *given).result(), blocks=profiler.blocks)


def _start(profiler: Profiler, make_blocks: Callable[[], Sequence[Block]], tf32: bool) -> None:
    """Set the child process up, and build its blocks."""
    exit_with_pool_owner()
    configure_torch(tf32)
    _profilers.append(replace(profiler, blocks=make_blocks()))


def _measure(sample: Sample, chunks: int) -> Workload:
    """Profile in the child process. The blocks are left out, since they may not pickle."""
    return replace(_profilers[0].measure(sample, chunks), blocks=())
