"""Shows how far a teacher has come, and how long it still needs."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from pipetrain.inference.generator import OnProgress
from pipetrain.reporting.bars import progress_bar
from pipetrain.schema import CommonConfig

log = logging.getLogger(__name__)

_LOG_INTERVAL = 60.0  # Seconds


@contextmanager
def show_teacher_progress(common: CommonConfig, total: int, before: int) -> Iterator[OnProgress]:
    """Yield a callback that logs a line each minute, and draws a bar on a terminal.

    `before` of the `total` sentences were translated earlier.
    """
    done, started = before, time.monotonic()
    logged = started

    def update(sentences: int) -> None:
        nonlocal done, logged
        done += sentences
        bar.update(sentences)
        now = time.monotonic()
        if now >= logged + _LOG_INTERVAL and before < done < total and common.log_format != "none":
            rate, logged = (done - before) / (now - started), now
            log.info(
                f"teacher: {done:,} of {total:,} sentences | {rate:,.1f} a second | "
                f"{tqdm.format_interval((total - done) / rate)} left"
            )

    with progress_bar(common, "teacher", total, before) as bar:
        yield update
    seconds = time.monotonic() - started
    log.info(f"the teacher translated {done - before:,} sentences in {seconds:,.1f} seconds")
