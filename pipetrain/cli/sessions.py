"""What the commands that use a trained model share: launching, opening it, showing progress."""

import argparse
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pipetrain.cli.commands import COMMANDS
from pipetrain.cli.ranks import launch_ranks
from pipetrain.schema import CommonConfig, Config

if TYPE_CHECKING:
    from pipetrain.inference.generator import OnProgress

log = logging.getLogger(__name__)

_LOG_INTERVAL = 60.0  # Seconds


def run_with_models(
    work: Callable[..., object],
    names: Sequence[str],
    args: argparse.Namespace,
    config: Config,
    files: Sequence[str | None] = (),
) -> int:
    """Open the named models and call `work(args, *sessions)` in every rank. Return the status.

    `files` are those that the command reads, which may include standard input.
    """
    from pipetrain.inference.session import open_sessions, place_for_inference

    placement = place_for_inference(config)
    if placement.needs_launch:
        return launch_ranks(args, config, placement, bool({"-", "/dev/stdin"} & set(files)))
    if "common.seed" in args.given and not (config.generation.sampling or args.config):
        log.info("flags that make no difference without --sampling: --seed")
    as_trained = COMMANDS[args.argv[0]].decodes_as_trained
    with open_sessions(names, config, args.given, placement, as_trained) as sessions:
        work(args, *sessions)
    return 0


@contextmanager
def show_progress(
    common: CommonConfig, title: str, count: Callable[[], int | None]
) -> Iterator["OnProgress"]:
    """Yield a callback that draws a bar on a terminal, and elsewhere logs a line now and then.

    `count` gives the total, and is called only for a bar.
    """
    from pipetrain.reporting.bars import progress_bar

    done, logged = 0, time.monotonic()

    def update(sentences: int) -> None:
        nonlocal done, logged
        done += sentences
        bar.update(sentences)
        is_due = time.monotonic() > logged + _LOG_INTERVAL
        if is_due and bar.disable and common.log_format != "none":
            log.info(f"{title}: {done:,} sentences so far")
            logged = time.monotonic()

    with progress_bar(common, title, None) as bar:
        if not bar.disable:
            bar.reset(count())
        yield update
