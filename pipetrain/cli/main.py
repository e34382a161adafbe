"""The entry point: picks the command, and turns every failure into a message and a status."""

import atexit
import errno
import fcntl
import gc
import importlib
import io
import logging
import os
import select
import sys
import traceback
from collections.abc import Sequence
from logging.handlers import BufferingHandler

from pipetrain import __version__
from pipetrain.cli.commands import COMMANDS, overview_help
from pipetrain.cli.completion import completion_script
from pipetrain.cli.console import follow_log_format, logging_to_stderr
from pipetrain.cli.flags import parse_arguments
from pipetrain.cli.log_file import logging_to_file
from pipetrain.cli.multirun import multirun
from pipetrain.cli.train import MULTIRUN
from pipetrain.config import to_yaml
from pipetrain.errors import RunError, UserError, did_you_mean, error_message
from pipetrain.system.terminal import fold


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return the exit status."""
    if argv is None:
        # Python would search all of torch's objects for garbage on its way out, which is slow.
        atexit.register(gc.freeze)
    _reopen_closed_streams()
    for stream, errors in [(sys.stdout, "surrogateescape"), (sys.stderr, "backslashreplace")]:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors)
    with logging_to_stderr():
        return _run(list(sys.argv[1:] if argv is None else argv))


def _run(argv: list[str]) -> int:
    """Run one command, and turn any failure into a message and an exit status."""
    try:
        status = _dispatch(argv)
        sys.stdout.flush()
        return status
    except UserError as error:
        return _fail(error, 2)
    except RunError as error:
        return _fail(error, 1)
    except OSError as error:
        reader_left = isinstance(error, BrokenPipeError) and _stdout_has_no_reader()
        closed = error.errno == errno.EBADF and _closed_stream_message()
        _drop_unwritable_output()
        return 141 if reader_left else _fail(closed or error_message(error), 1)
    except KeyboardInterrupt:
        return 130
    except Exception:
        traceback.print_exc()
        return 1


def _dispatch(argv: list[str]) -> int:
    """Parse the arguments, and call the module of the command that they name."""
    for word in argv:
        if word.endswith("\r"):
            raise UserError(
                f"the argument {word!r} ends in a carriage return, as in a script with Windows "
                "(CRLF) line ends. Save the script with LF line ends, or run dos2unix on it."
            )
    name = argv[0] if argv else ""
    if name == "--version":
        print(f"pipetrain {__version__}")
        return 0
    if name in ("-h", "--help"):
        print(overview_help())
        return 0
    if name == "--completion":
        print(completion_script(argv[1:]))
        return 0
    if name == "train" and set(MULTIRUN) & set(argv) and not {"-h", "--help"} & set(argv):
        return multirun(argv[1:], _run)
    if name not in COMMANDS:
        problem = (
            f"{name} is not a command.{did_you_mean(name, COMMANDS)}" if name else "no command."
        )
        raise UserError(f"{problem}\n\n{overview_help()}")
    module = importlib.import_module(f"pipetrain.cli.{name}")
    notes = BufferingHandler(capacity=1000)  # For train.log, which opens later.
    logging.getLogger("pipetrain").addHandler(notes)
    try:
        args, config = parse_arguments(COMMANDS[name], module.add_arguments, argv[1:])
    except SystemExit:  # argparse has printed the help.
        return 0
    finally:
        logging.getLogger("pipetrain").removeHandler(notes)
    args.argv, args.notes = argv, notes.buffer
    follow_log_format(config.common.log_format)
    if args.print_config:
        print(to_yaml(config), end="")
        return 0
    with logging_to_file(args, config):
        return module.run(args, config) or 0


def _fail(message: object, status: int) -> int:
    # One write, since several ranks may fail at once.
    sys.stderr.write(fold(f"error: {message}\n", sys.stderr))
    return status


def _reopen_closed_streams() -> None:
    """Reopen closed standard streams, so that no file takes their descriptors.

    Reading or printing still fails, also in the processes that this one starts.
    """
    streams = [("stdin", os.O_WRONLY), ("stdout", os.O_RDONLY), ("stderr", os.O_WRONLY)]
    for name, access in streams:
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, access)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "r" if name == "stdin" else "w"))


def _closed_stream_message() -> str:
    """Return a message if standard input or output was closed at the start, else nothing."""
    for number, name, wrong in [(0, "input", os.O_WRONLY), (1, "output", os.O_RDONLY)]:
        if fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == wrong:
            return f"standard {name} is closed. Connect it to a file, a pipe or a terminal."
    return ""


def _stdout_has_no_reader() -> bool:
    """Return whether standard output is a pipe whose reader has left, as after `| head`."""
    poll = select.poll()
    poll.register(1, select.POLLERR)
    return bool(poll.poll(0))


def _drop_unwritable_output() -> None:
    """Discard output that cannot be flushed, or Python would fail on it again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
