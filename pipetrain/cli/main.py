"""The entry point: picks the command, and turns every failure into a message and a status."""

import contextlib
import importlib
import io
import logging
import os
import select
import sys
import traceback
from collections.abc import Iterator, Sequence

from pipetrain import __version__
from pipetrain.cli.commands import COMMANDS, overview
from pipetrain.cli.flags import parse_arguments
from pipetrain.config import to_yaml
from pipetrain.environment import is_first_rank
from pipetrain.errors import RunError, UserError, did_you_mean


def main(argv: Sequence[str] | None = None) -> int:
    for stream, errors in [(sys.stdout, "surrogateescape"), (sys.stderr, "backslashreplace")]:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors)
    try:
        with _logging_to_stderr():
            status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except UserError as error:
        return _fail(error, 2)
    except RunError as error:
        return _fail(error, 1)
    except OSError as error:
        reader_left = isinstance(error, BrokenPipeError) and _stdout_has_no_reader()
        _drop_unwritable_output()
        if reader_left:
            return 141
        where = f"{error.filename}: " if error.filename else ""
        return _fail(f"{where}{error.strerror or error}", 1)
    except KeyboardInterrupt:
        return 130
    except Exception:
        traceback.print_exc()
        return 1


def _dispatch(argv: list[str]) -> int:
    name = argv[0] if argv else ""
    if name == "--version":
        print(f"pipetrain {__version__}")
        return 0
    if name in ("-h", "--help"):
        print(overview())
        return 0
    if name not in COMMANDS:
        found = f"{name} is not a command.{did_you_mean(name, COMMANDS)}" if name else "no command."
        raise UserError(f"{found}\n\n{overview()}")
    module = importlib.import_module(f"pipetrain.cli.{name}")
    try:
        args, config = parse_arguments(COMMANDS[name], module.add_arguments, argv[1:])
    except SystemExit:  # argparse has printed the help.
        return 0
    args.argv = argv
    if args.print_config:
        print(to_yaml(config), end="")
        return 0
    return module.run(args, config) or 0


def _fail(message: object, status: int) -> int:
    sys.stderr.write(f"error: {message}\n")  # One write, since several ranks may fail at once.
    return status


def _stdout_has_no_reader() -> bool:
    """Tells `| head` from a broken pipe to some other process, which is a failure."""
    poll = select.poll()
    poll.register(1, select.POLLERR)
    return bool(poll.poll(0))


def _drop_unwritable_output() -> None:
    """Otherwise Python fails on it again when it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Console(logging.StreamHandler):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        formatter = logging.Formatter(f"%(asctime)s {prefix}%(message)s", "%H:%M:%S")
        return formatter.format(record)

    def emit(self, record: logging.LogRecord) -> None:
        if not self.stream.isatty():
            return super().emit(record)
        from tqdm import tqdm

        with tqdm.external_write_mode(self.stream):  # The line goes above any progress bar.
            super().emit(record)


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    console = _Console(sys.stderr)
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
