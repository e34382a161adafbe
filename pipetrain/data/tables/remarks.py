"""Log lines about a table. A command may read one several times, and says each thing once."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_quiet = ContextVar("is_quiet", default=False)

log = logging.getLogger(__package__)
log.addFilter(lambda record: not _is_quiet.get())


@contextmanager
def quietly() -> Iterator[None]:
    """Read a table without remarks, in this thread."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)
