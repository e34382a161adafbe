"""Runs a function over a stream of lines, on several cores when that pays."""

import itertools
import multiprocessing
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from tqdm import tqdm

from pipetrain.errors import RunError
from pipetrain.system.parent_process import exit_with_pool_owner

Result = TypeVar("Result")

MAX_DEFAULT_WORKERS = 8  # One process reads for all of them, and each holds the dictionaries.
_BLOCK_CHARACTERS = 1 << 18
# Starting processes pays from about a second's work, which is this many blocks.
_BLOCKS_FOR_A_POOL, _SLOW_BLOCKS_FOR_A_POOL = 24, 4

_function: Callable[[list[str]], Any]  # A worker process runs this.


def map_lines(
    function: Callable[[list[str]], Result],
    lines: Iterable[str],
    *,
    label: str,
    total: int | None,
    workers: int | None,
    slow: bool = False,
) -> Iterator[Result]:
    """Yield `function` of each block of lines, in order, under a progress bar with `label`.

    `slow` says that the function runs Moses, so that worker processes pay sooner.
    """
    import joblib  # Slow to import, and the workers do without.

    workers = workers or min(joblib.cpu_count(), MAX_DEFAULT_WORKERS)
    blocks = _blocks(tqdm(lines, label, total, leave=False, unit=" lines", disable=None))
    enough = _SLOW_BLOCKS_FOR_A_POOL if slow else _BLOCKS_FOR_A_POOL
    first = list(itertools.islice(blocks, enough))
    blocks = itertools.chain(first, blocks)
    if workers == 1 or len(first) < enough or multiprocessing.current_process().daemon:
        yield from map(function, blocks)
        return
    # Forking is unsafe in a trainer that has started threads.
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (function,))
    pending: deque[Future[Result]] = deque()
    try:
        for block in blocks:
            pending.append(pool.submit(_run_block, block))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise RunError(
            f"a worker process died while {label}, perhaps for lack of memory. "
            "Try pipetrain prepare --workers 1."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _blocks(lines: Iterable[str]) -> Iterator[list[str]]:
    """Group lines into lists of about equal numbers of characters."""
    block, size = [], 0
    for line in lines:
        block.append(line)
        size += len(line) + 1
        if size >= _BLOCK_CHARACTERS:
            yield block
            block, size = [], 0
    if block:
        yield block


def _start_worker(function: Callable[[list[str]], Any]) -> None:
    """Set up a worker process, which gets the function once and not with each block."""
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    exit_with_pool_owner()


def _run_block(block: list[str]) -> Any:
    return _function(block)
