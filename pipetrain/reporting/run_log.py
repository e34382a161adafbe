"""train.log: all that the console shows of a run, its last error too."""

import logging
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from logging.handlers import MemoryHandler
from pathlib import Path

from pipetrain.errors import UserError, explain

log = logging.getLogger(__name__)


class LogFile(logging.FileHandler):
    """Appends to a file. If that fails, it warns once and the command goes on."""

    def __init__(self, path: Path, layout: str = "%(asctime)s %(levelname)s %(message)s") -> None:
        super().__init__(path, encoding="utf-8", errors="replace")
        self.setFormatter(logging.Formatter(layout))
        self._failed = False

    def handleError(self, record: logging.LogRecord) -> None:
        error = sys.exception()
        if not isinstance(error, OSError):
            super().handleError(record)
        elif not self._failed:
            self._failed = True
            log.warning(f"cannot write {self.baseFilename}: {error.strerror}")

    def close(self) -> None:
        with suppress(OSError):
            super().close()


class RunLog(MemoryHandler):
    """Keeps lines until it is opened, so that a refused run writes none."""

    def __init__(self) -> None:
        super().__init__(capacity=1)

    def open(self, path: Path) -> None:
        if not self.target:
            self.setTarget(LogFile(path))
        self.flush()

    def flush(self) -> None:
        if self.target:
            records, self.buffer = self.buffer, []  # Writing one may log another.
            for record in records:
                self.target.handle(record)


@contextmanager
def held_log(earlier: Sequence[logging.LogRecord] = ()) -> Iterator[RunLog]:
    handler = RunLog()
    handler.buffer += earlier
    logging.getLogger("pipetrain").addHandler(handler)
    try:
        yield handler
    finally:
        logging.getLogger("pipetrain").removeHandler(handler)
        if handler.target:
            handler.target.close()


@contextmanager
def opened_by_failure(held: RunLog, path: Path) -> Iterator[None]:
    """A run that fails while it starts has a log too, unless it is refused."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit):
        with suppress(OSError):
            held.open(path)
        raise


def append_failure(path: Path, error: Exception) -> None:
    """Whichever process learns the cause adds it."""
    with suppress(OSError):
        if path.is_file():
            file = LogFile(path)
            file.handle(failure_record(error))
            file.close()


def failure_record(error: Exception) -> logging.LogRecord:
    message = explain(error) or "".join(traceback.format_exception(error)).rstrip()
    return logging.makeLogRecord({"levelname": "ERROR", "msg": message})
