"""--log-file: appending a command's log to a file, and never to one that holds something else."""

import argparse
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipetrain.errors import UserError
from pipetrain.reporting.run_files import LOG, run_file
from pipetrain.reporting.run_log import LogFile, failure_record
from pipetrain.schema import Config
from pipetrain.system.atomic_files import refuse_unwritable
from pipetrain.system.environment import is_first_rank
from pipetrain.system.home import expand_home

_FORMAT = "%(asctime)s | %(levelname)s | %(message)s"
_LOG_LINE = re.compile(rb"^\d{4}-\d\d-\d\d [\d:,]+ \| [A-Z]+ \| ", re.MULTILINE)
_RUN_FILE_NAME = re.compile(
    r"(config|metrics|trace|worst_sentences)(\.pipetrain|\.\d+)?\.(yaml|jsonl|json)"
    r"|\.lock|\.pipetrain-.*|.*\.(safetensors|pt)"
)
_PLAIN_SUFFIXES = ("", ".txt", ".out", ".err")


@contextmanager
def logging_to_file(args: argparse.Namespace, config: Config) -> Iterator[None]:
    """Append what the block logs, and any error that ends it, to --log-file."""
    path = Path(config.common.log_file) if config.common.log_file else None
    if path is None or _is_written_already(path, args, config):
        yield
        return
    with refuse_unwritable(path):
        if path.is_file() or not path.exists():  # A device or a pipe holds nothing to damage.
            _check_safe_to_append(Path(os.path.realpath(path)), _named_paths(args, config))
        path.parent.mkdir(parents=True, exist_ok=True)
        file = LogFile(path, _FORMAT)
    if is_first_rank():
        for record in args.notes:
            file.handle(record)
    else:
        file.setLevel(logging.ERROR)
    logger = logging.getLogger("pipetrain")
    logger.addHandler(file)
    try:
        yield
    except Exception as error:
        file.handle(failure_record(error))
        raise
    finally:
        logger.removeHandler(file)
        file.close()


def _is_written_already(path: Path, args: argparse.Namespace, config: Config) -> bool:
    """Return whether the file is standard error or a run's log, which need no second writer."""
    if _is_open_as(2, path):
        return True
    save_dir = Path(config.checkpoint.save_dir)
    if args.argv[0] == "train" and _is_same_file(path, run_file(save_dir, LOG)):
        return True
    path = Path(os.path.realpath(path))
    is_run_log = _is_same_file(path, run_file(path.parent, LOG))
    if not (is_run_log and path.is_file() and path.stat().st_size):
        return False
    if any(word.startswith(("--log-file", "common.log_file=")) for word in args.argv):
        raise _refusal(path, "is the log of another run")
    return True  # The setting came with that run's config.yaml.


def _check_safe_to_append(path: Path, named: list[Path]) -> None:
    """Refuse a file that may be an input, an output, a model or part of a corpus."""
    is_output = path.is_file() and _is_open_as(1, path)
    if is_output or _is_open_as(0, path) or any(_is_same_file(path, other) for other in named):
        raise _refusal(path, "is a file that this command reads or writes")
    if _RUN_FILE_NAME.fullmatch(path.name):
        raise _refusal(path, "has the name of a model or of a run's own file")
    start = b""
    if path.exists():
        with path.open("rb") as file:
            start = file.read(1 << 16)
    if b"\0" in start[:1024]:
        raise _refusal(path, "is not a text file")
    if _LOG_LINE.search(start) or "log" in re.split(r"[^a-z]+", path.name.lower()):
        return
    # A folder or a prefix stands for files that the command does not name, and so does a model.
    is_plain = "".join(path.suffixes) in _PLAIN_SUFFIXES
    may_be_read = any(path.parent == other or str(path).startswith(f"{other}.") for other in named)
    if (may_be_read and (start or not is_plain)) or (start and not is_plain):
        raise _refusal(path, "may be part of a corpus or a model")


def _named_paths(args: argparse.Namespace, config: Config) -> list[Path]:
    """Return every argument and setting that could be a path, as an absolute one."""
    values = [value for name, value in vars(args).items() if name != "argv"]
    values += [*vars(config.data).values(), config.model.factory]
    values += [config.checkpoint.restore_file, config.checkpoint.finetune_from_model]
    values += [corpus.get("path") for corpus in config.data.corpora or ()]
    texts = [value for value in values if isinstance(value, str)]
    texts += [part for text in texts for part in re.split("[:,]", text)]  # A:B, file.py:function
    return [Path(os.path.realpath(expand_home(text))) for text in texts if text]


def _is_same_file(path: Path, other: Path) -> bool:
    """Return whether two paths lead to one file, which need not exist yet."""
    with suppress(OSError):
        return path.samefile(other)
    return os.path.realpath(path) == os.path.realpath(other)


def _is_open_as(descriptor: int, path: Path) -> bool:
    """Return whether a file descriptor refers to `path`."""
    with suppress(OSError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False


def _refusal(path: Path, why: str) -> UserError:
    return UserError(
        f"--log-file {path} {why}, and the log would be written into it. "
        "Name a new file that ends in .log."
    )
