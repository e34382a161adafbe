"""Ending a process when the one that started it has gone."""

import os
import select
import shutil
import signal
from collections.abc import Callable
from pathlib import Path
from threading import Thread


def end_with_parent(folder: Path, end: Callable[[], object]) -> Thread:
    """Standard input is a pipe that closes however the parent ends. Its `folder` is then removed.

    Once the folder is gone, torch's file store waits for it and holds the interpreter's lock, so
    that no Python code could end the process any more.
    """

    def watch() -> None:
        os.read(0, 1)
        signal.alarm(1)
        shutil.rmtree(folder, ignore_errors=True)
        end()

    if select.select([0], [], [], 0)[0]:  # A sibling may have removed the folder already.
        watch()
    thread = Thread(target=watch, daemon=True)
    thread.start()
    return thread
