"""--scorer: a command of the user's that gives a number for each translation."""

import math
import os
import re
import reprlib
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from textwrap import indent

from pipetrain.errors import UserError
from pipetrain.system.signals import exit_on_signal

_PLACEHOLDER = re.compile(r"\{(sources|hypotheses|references)\}")
_SHELL_SYNTAX = {"|", "||", "&&", ";", "<", ">", ">>", "2>", "2>&1"}
# With these, a scorer that uses torch would take itself for one of the run's ranks.
_RANK_VARIABLE = re.compile(r"(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")
_POLL_SECONDS = 0.1
_MOST_BYTES_PER_LINE = 4096
_SHOWN_ERROR_BYTES = 2000


class Interrupted(Exception):
    """The scorer was ended because the run has been asked to stop."""


def parse_command(command: str) -> list[str]:
    """Return the command's words, and refuse one that cannot score anything."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UserError(f"--scorer is not a whole command: {str(error).lower()}.") from None
    if syntax := _SHELL_SYNTAX.intersection(words):
        raise UserError(
            f"--scorer has {min(syntax)}, but is run with no shell. Put the command in a script."
        )
    if "{hypotheses}" not in command:
        raise UserError(
            "--scorer does not name the file of translations. Write it as in "
            "'python my_metric.py {sources} {hypotheses} {references}'."
        )
    return words


def run_scorer(
    command: str,
    sources: Sequence[str],
    hypotheses: Sequence[str],
    references: Sequence[str],
    should_stop: Callable[[], bool] = lambda: False,
) -> list[float]:
    """Return the command's number for each line. It is ended as soon as `should_stop` is true."""
    with exit_on_signal(), tempfile.TemporaryDirectory(prefix="pipetrain-") as scratch:
        sides = {"sources": sources, "hypotheses": hypotheses, "references": references}
        for name, lines in sides.items():
            # No reader may find a line break inside a line.
            text = "".join(f"{' '.join(line.splitlines())}\n" for line in lines)
            Path(scratch, f"{name}.txt").write_text(text, encoding="utf-8")
        words = [
            _PLACEHOLDER.sub(lambda match: str(Path(scratch, f"{match[1]}.txt")), word)
            for word in parse_command(command)
        ]
        output = _run(words, Path(scratch), len(hypotheses), should_stop)
    return _parse_scores(output, len(hypotheses))


def _run(words: list[str], scratch: Path, lines: int, should_stop: Callable[[], bool]) -> str:
    """Run the command to its end, and return what it printed."""
    output, errors = scratch / "stdout", scratch / "stderr"
    environment = {
        key: text for key, text in os.environ.items() if not _RANK_VARIABLE.fullmatch(key)
    }
    with output.open("wb") as stdout, errors.open("wb") as stderr:
        try:
            process = subprocess.Popen(
                [os.path.expanduser(word) for word in words],  # noqa: PTH111 (Not all are paths)
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=environment,
            )
        except OSError as error:
            raise UserError(
                f"--scorer cannot start {words[0]}: {error.strerror}. Name a program on the PATH, "
                "or put python or sh before a script."
            ) from None
    try:
        while process.returncode is None and not should_stop():
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
            if output.stat().st_size > _MOST_BYTES_PER_LINE * (lines + 1):
                raise _output_error(f"far more than {lines:,} numbers")
    finally:
        process.kill()
        process.wait()
    if process.returncode and should_stop():  # Ctrl-C reaches the scorer too.
        raise Interrupted
    if status := process.returncode:
        ending = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        last_words = errors.read_bytes()[-_SHOWN_ERROR_BYTES:].decode(errors="replace").strip()
        said = f" It said:\n{indent(last_words, '  ')}" if last_words else ""
        raise UserError(f"--scorer {ending}.{said}")
    return output.read_text(encoding="utf-8-sig", errors="replace")


def _parse_scores(output: str, count: int) -> list[float]:
    """Return the numbers of `output`, and refuse anything but `count` finite ones."""
    scores = []
    for number, line in enumerate(output.rstrip().splitlines(), 1):
        score = math.nan
        with suppress(ValueError):
            score = float(line)
        if not math.isfinite(score):
            raise _output_error(f"{reprlib.repr(line)} on line {number}")
        scores.append(score)
    if len(scores) != count:
        raise _output_error(f"{len(scores):,} number(s) for {count:,} translations")
    return scores


def _output_error(what: str) -> UserError:
    return UserError(
        f"--scorer printed {what}. It must print one finite number for each translation, each on "
        "a line of its own, and anything else to standard error."
    )
