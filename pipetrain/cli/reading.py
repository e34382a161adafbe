"""Reads the sentences of --input and --reference as they arrive. `-` is standard input."""

import os
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from queue import Empty, Queue
from typing import TypeVar

from pipetrain.data.corpora.bitext import (
    TABLE_ENDINGS,
    UNSUPPORTED_TABLES,
    unsupported_format_error,
)
from pipetrain.data.corpora.split import check_aligned
from pipetrain.data.tables.log import mute_table_log
from pipetrain.data.tables.request import SOURCE
from pipetrain.data.tables.table import Table
from pipetrain.data.text import name_and_ending, read_lines, stream_lines
from pipetrain.data.tokenizers.interface import Direction
from pipetrain.errors import UserError
from pipetrain.system.home import expand_home

T = TypeVar("T", str, tuple[str, str])
Columns = Sequence[str] | None
"""The value of --columns."""

BLOCK_LINES = 2000
"""So many lines are decoded together: enough to sort by length, and few enough to stream."""
_LINE_CHARACTERS = 1000  # A long line counts as one line more for each so many characters.
_PAUSE_SECONDS = 0.1  # After this much silence, whoever is typing or piping gets an answer.


def _read_plain(name: str) -> Iterator[str]:
    """Yield the lines of a file, or of standard input for `-`."""
    if name != "-":
        yield from read_lines(expand_home(name))
        return
    # Not sys.stdin, whose lock Python needs at exit even while a thread is waiting on it.
    with open(0, "rb", closefd=False) as stdin:
        yield from stream_lines(stdin, "standard input")


def read_sources(name: str, langs: Direction, columns: Columns) -> Iterator[str]:
    """Yield the lines of --input, or the source in each row of a table."""
    _check_columns(columns, name)
    return _read_side(name, langs, columns, SOURCE)


def read_pairs(
    source: str, target: str | None, langs: Direction, columns: Columns
) -> Iterator[tuple[str, str]]:
    """Yield the pairs of --input and --reference. A table may hold both, or either.

    Files of unequal length are refused at once, and pipes when one of them ends.
    """
    if source == target == "-":
        raise UserError("--input and --reference are both standard input. Name a file for one.")
    _check_columns(columns, source, target or source)
    path = expand_home(source)
    if is_table(source) and (target is None or path.resolve() == expand_home(target).resolve()):
        yield from _table_pairs(Table((path,), langs, tuple(columns or ())))
        return
    if target is None:
        raise UserError(
            f"--input {source} is no table of both languages, so it needs its translations. "
            "Give them to --reference."
        )
    names = source, target
    labels = [Path("standard input" if name == "-" else name) for name in names]
    counts = [count_lines(name, langs, columns, side) for side, name in enumerate(names)]
    if counts[0] is not None and counts[1] is not None:
        check_aligned(labels[0], counts[0], labels[1], counts[1])
    both = zip_longest(*(_read_side(name, langs, columns, side) for side, name in enumerate(names)))
    for done, (source_line, target_line) in enumerate(both):
        if source_line is None or target_line is None:
            longer = done + 1 + sum(1 for _ in both)
            lengths = (done, longer) if source_line is None else (longer, done)
            check_aligned(labels[0], lengths[0], labels[1], lengths[1])
        yield source_line, target_line


def count_pairs(source: str, target: str | None, langs: Direction, columns: Columns) -> int | None:
    """Count the pairs of --input and --reference, or return None if they can be read only once."""
    if is_table(source) and (target is None or is_table(target)):
        with mute_table_log():
            return sum(1 for _ in read_pairs(source, target, langs, columns))
    return count_lines(source, langs, columns)


def is_table(name: str) -> bool:
    """Tell by its name whether a file is a table, readable or not."""
    return name != "-" and name_and_ending(expand_home(name))[1].lower() in TABLE_ENDINGS


def is_regular_file(name: str) -> bool:
    """Tell a regular file from a pipe or a terminal."""
    with suppress(OSError):
        status = os.fstat(0) if name == "-" else expand_home(name).stat()
        return stat.S_ISREG(status.st_mode)
    return False


def count_lines(name: str, langs: Direction, columns: Columns, side: int = SOURCE) -> int | None:
    """Count a file's lines or a table's rows. Return None for what can be read only once."""
    if name == "-" or not is_regular_file(name):
        return None
    with mute_table_log():
        return sum(1 for _ in _read_side(name, langs, columns, side))


def read_in_blocks(items: Iterator[T]) -> Iterator[list[T]]:
    """Yield full blocks from a file, and whatever has arrived from a slow source."""
    queue: Queue[T | Exception] = Queue()
    room = threading.Semaphore(BLOCK_LINES)

    def read() -> None:
        try:
            for item in items:
                for _ in range(_weight(item)):
                    room.acquire()
                queue.put(item)
            queue.put(EOFError())
        except Exception as error:
            queue.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        block: list[T] = []
        end, taken = None, 0
        with suppress(Empty):
            while taken < BLOCK_LINES and not end:
                item = queue.get(timeout=_PAUSE_SECONDS if block else None)
                if isinstance(item, Exception):
                    end = item
                else:
                    block.append(item)
                    taken += _weight(item)
                    room.release(_weight(item))
        if block:
            yield block
        if isinstance(end, EOFError):
            return
        if end:
            raise end


def _weight(item: str | tuple[str, str]) -> int:
    """Return how many lines an item counts as in a block."""
    characters = len(item) if isinstance(item, str) else sum(map(len, item))
    return min(BLOCK_LINES, 1 + characters // _LINE_CHARACTERS)


def _read_side(name: str, langs: Direction, columns: Columns, side: int) -> Iterator[str]:
    """Yield the lines of a plain file, or one side of a table."""
    if not is_table(name):
        return _read_plain(name)
    table = Table((expand_home(name),), langs, tuple(columns or ()), (side,))
    return (pair[side] for pair in _table_pairs(table))


def _table_pairs(table: Table) -> Iterator[tuple[str, str]]:
    """Yield a table's pairs, after checking that it can be read and that no side is empty."""
    (path,) = table.paths
    if name_and_ending(path)[1].lower() in UNSUPPORTED_TABLES:
        raise unsupported_format_error(path)
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a regular file, but a table is read more than once.")
    # The first text of each side is looked for ahead, so that a refusal comes before any result.
    sizes, has_rows = [0, 0], False
    with mute_table_log():
        for pair in table.pairs():
            sizes, has_rows = [sizes[0] + len(pair[0]), sizes[1] + len(pair[1])], True
            if all(sizes[side] for side in table.sides):
                break
    if has_rows:
        table.check_filled(sizes)
        yield from ((source.decode(), target.decode()) for source, target in table.pairs())


def _check_columns(columns: Columns, *names: str) -> None:
    """Refuse --columns if none of the files is a table."""
    if columns and not any(map(is_table, names)):
        name = "standard input" if names[0] == "-" else names[0]
        raise UserError(
            f"--columns picks from a table, but {name} is read as plain text. Give --input a "
            "file whose name ends in .tsv, .csv, .jsonl, .parquet or .tmx."
        )
