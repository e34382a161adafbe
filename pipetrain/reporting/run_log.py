"""train.log: all that the console shows of a run, its last error too."""

import logging
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from logging.handlers import MemoryHandler
from pathlib import Path

from pipetrain.checkpoints.lock import LOCK
from pipetrain.errors import UserError, error_message
from pipetrain.reporting.run_files import LOG, list_run_file, run_file, run_file_to_write

log = logging.getLogger(__name__)


class LogFile(logging.FileHandler):
    """A handler that appends to a file. If that fails, it warns once and the command goes on."""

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
    """A handler that buffers lines until it is opened, so that a refused run writes none."""

    def __init__(self) -> None:
        super().__init__(capacity=1)

    def open(self, folder: Path) -> None:
        """Start writing to the log of the run in `folder`, with the lines buffered so far."""
        if not self.target:
            path = run_file_to_write(folder, LOG)
            file = LogFile(path)
            self.setTarget(file)
            if self.buffer and not path.stat().st_size:
                list_run_file(path, f"{file.format(self.buffer[0])}\n".encode(errors="replace"))
        self.flush()

    def flush(self) -> None:
        if self.target:
            records, self.buffer = self.buffer, []  # Writing one may log another.
            for record in records:
                self.target.handle(record)


@contextmanager
def capture_run_log(earlier: Sequence[logging.LogRecord]) -> Iterator[RunLog]:
    """Yield a handler that gets the `earlier` records, and all that are logged in the block."""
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
def open_log_on_failure(run_log: RunLog, folder: Path) -> Iterator[None]:
    """Open the log if the block fails by anything but a refusal, so that the cause is kept."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit):
        with suppress(OSError, UserError):
            run_log.open(folder)
        raise


def append_failure(folder: Path, error: Exception) -> None:
    """Append an error to the run's log, if it has begun. Any process may call this."""
    with suppress(OSError, UserError):
        # A leader that holds the lock may be stuck in NCCL, and so never open the log itself.
        if run_file(folder, LOG).is_file() or (folder / LOCK).exists():
            run_log = RunLog()
            run_log.handle(failure_record(error))
            run_log.open(folder)
            assert run_log.target
            run_log.target.close()


def failure_record(error: Exception) -> logging.LogRecord:
    """Return a log record with an error's message, or with its traceback if it is a bug."""
    message = error_message(error) or "".join(traceback.format_exception(error)).rstrip()
    return logging.makeLogRecord({"levelname": "ERROR", "msg": message})
