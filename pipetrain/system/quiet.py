"""Silences the log for work that is only a trial, and is done again with its messages."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_logging() -> Iterator[None]:
    """Drop all that the block logs, apart from errors."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
