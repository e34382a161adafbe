"""Ending a process when the one that started it has gone."""

import multiprocessing
import os
import select
import shutil
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Thread


@contextmanager
def parent_pipe() -> Iterator[int]:
    """Yield the read end of a pipe for children to inherit, which closes when this process ends."""
    watched, held = os.pipe()
    os.set_inheritable(watched, True)
    try:
        yield watched
    finally:
        os.close(watched)
        os.close(held)


def exit_with_parent(pipe: int, folder: Path, end: Callable[[], object]) -> Thread:
    """When the pipe from the parent closes, remove the parent's `folder` and call `end`.

    An alarm ends the process if `end` cannot: once the folder is gone, torch's file store may wait
    for it while holding the interpreter's lock.
    """

    def watch() -> None:
        os.read(pipe, 1)
        signal.alarm(1)
        shutil.rmtree(folder, ignore_errors=True)
        end()

    if select.select([pipe], [], [], 0)[0]:  # A sibling may have removed the folder already.
        watch()
    thread = Thread(target=watch, daemon=True)
    thread.start()
    return thread


def exit_with_pool_owner() -> None:
    """Make a pool's worker exit when its parent dies, or it would wait for work for ever."""
    parent = multiprocessing.parent_process()
    assert parent

    def watch() -> None:
        parent.join()
        os._exit(1)

    Thread(target=watch, daemon=True).start()
