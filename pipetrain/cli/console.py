"""The log on standard error: whole lines for a file, and short ones for a person at a terminal."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from pipetrain.system.environment import is_first_rank
from pipetrain.system.terminal import SHORT_FORM, fold


class _Console(logging.StreamHandler):
    """Prints log lines, with the level from warnings up."""

    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self.is_brief = self.stream.isatty()

    def filter(self, record: logging.LogRecord) -> bool:
        return not (self.is_brief and getattr(record, SHORT_FORM, None) == "")

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        if self.is_brief:
            return fold(prefix + getattr(record, SHORT_FORM, record.getMessage()), self.stream)
        return logging.Formatter(f"%(asctime)s {prefix}%(message)s", "%H:%M:%S").format(record)

    def emit(self, record: logging.LogRecord) -> None:
        if not self.stream.isatty():
            return super().emit(record)
        from tqdm import tqdm

        with tqdm.external_write_mode(self.stream):  # The line goes above any progress bar.
            super().emit(record)


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Send the package's log to standard error. Ranks after the first show only errors."""
    console = _Console()
    if not is_first_rank():
        console.setLevel(logging.ERROR)
    logger = logging.getLogger("pipetrain")
    logger.setLevel(logging.INFO)
    logger.addHandler(console)
    logger.propagate = False  # A library that gives the root logger a handler would double lines.
    try:
        yield
    finally:
        logger.removeHandler(console)
        logger.propagate = True


def follow_log_format(log_format: str | None) -> None:
    """Give a terminal the whole lines too, if --log-format asks for them."""
    for handler in logging.getLogger("pipetrain").handlers:
        if isinstance(handler, _Console):
            handler.is_brief = handler.stream.isatty() and log_format not in ("simple", "json")
