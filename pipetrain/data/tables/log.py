"""The table readers' logger, which can be muted because a command reads a table several times."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_quiet = ContextVar("is_quiet", default=False)

log = logging.getLogger(__package__)
log.addFilter(lambda record: not _is_quiet.get())


@contextmanager
def mute_table_log() -> Iterator[None]:
    """Drop the table readers' log lines in this thread, for the block."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)
