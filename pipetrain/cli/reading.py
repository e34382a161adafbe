"""The lines of --input and --reference, as they arrive. `-` is standard input."""

import os
import stat
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from queue import Empty, Queue
from typing import TypeVar

from pipetrain.data.corpora.split import check_aligned
from pipetrain.data.text import read_lines, stream_lines
from pipetrain.errors import UserError

T = TypeVar("T")

BLOCK = 2000
"""Lines decoded together: enough to sort by length, and few enough to stream."""
_PAUSE = 0.1  # Seconds of silence after which whoever is typing or piping gets an answer.


def lines_of(name: str) -> Iterator[str]:
    if name != "-":
        yield from read_lines(Path(name).expanduser())
        return
    # Not sys.stdin, whose lock Python needs at exit even while a thread is waiting on it.
    with open(0, "rb", closefd=False) as stdin:
        yield from stream_lines(stdin, "standard input")


def pairs_of(source: str, target: str) -> Iterator[tuple[str, str]]:
    """Files of unequal length are refused at once, and pipes when one of them ends."""
    if source == target == "-":
        raise UserError("--input and --reference are both standard input. Name a file for one.")
    labels = [Path("standard input" if name == "-" else name) for name in (source, target)]
    counts = [count_lines(name) for name in (source, target)]
    if counts[0] is not None and counts[1] is not None:
        check_aligned(labels[0], counts[0], labels[1], counts[1])
    both = zip_longest(lines_of(source), lines_of(target))
    for done, (one, other) in enumerate(both):
        if one is None or other is None:
            lengths = [done, done + 1 + sum(1 for _ in both)][:: 1 if one is None else -1]
            check_aligned(labels[0], lengths[0], labels[1], lengths[1])
        yield one, other


def is_file(name: str) -> bool:
    """And not a pipe or a terminal."""
    with suppress(OSError):
        status = os.fstat(0) if name == "-" else Path(name).expanduser().stat()
        return stat.S_ISREG(status.st_mode)
    return False


def count_lines(name: str) -> int | None:
    """None for what can be read only once."""
    return sum(1 for _ in lines_of(name)) if name != "-" and is_file(name) else None


def in_blocks(items: Iterator[T]) -> Iterator[list[T]]:
    """Full blocks from a file, and whatever has arrived from a slow source."""
    queue: Queue[T | Exception] = Queue(BLOCK)

    def read() -> None:
        try:
            for item in items:
                queue.put(item)
            queue.put(EOFError())
        except Exception as error:
            queue.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        block: list[T] = []
        end = None
        with suppress(Empty):
            while len(block) < BLOCK and not end:
                item = queue.get(timeout=_PAUSE if block else None)
                if isinstance(item, Exception):
                    end = item
                else:
                    block.append(item)
        if block:
            yield block
        if isinstance(end, EOFError):
            return
        if end:
            raise end
