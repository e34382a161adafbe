"""Writes lines to standard output, or to a file that appears only when it is complete."""

import gzip
import os
import re
import stat
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from typing import Any

from tqdm import tqdm

from pipetrain.data.corpora.bitext import TABLE_ENDINGS
from pipetrain.data.folders import folder_configs
from pipetrain.data.text import name_and_ending
from pipetrain.errors import UserError
from pipetrain.inference.session import Session
from pipetrain.loading.models import model_files
from pipetrain.system.atomic_files import stream_to_file
from pipetrain.system.home import expand_home

_USUAL_SPLIT = re.compile(r"(train|valid|validation|val|dev|test)\d*")

Write = Callable[[Iterable[str]], None]


@contextmanager
def open_output(name: str, session: Session, inputs: Iterable[Path]) -> Iterator[Write]:
    """Yield a function that writes lines to `name`. All ranks call it, and the leader writes."""
    sinks: list[Callable[[str], None]] = []

    def write(lines: Iterable[str]) -> None:
        session.team.run_on_leader(lambda: sinks[0]("".join(f"{line}\n" for line in lines)))

    with ExitStack() as stack:
        session.team.run_on_leader(
            lambda: sinks.append(stack.enter_context(_open_sink(name, inputs)))
        )
        yield write


def input_files(sessions: Sequence[Session], *names: str | None) -> Iterator[Path]:
    """Yield the files that no output may replace: the models, their corpora, and those named."""
    for name in filter(None, names):
        yield from ([Path("/dev/stdin")] if name == "-" else model_files(name))
    for session in sessions:
        data, code = session.config.data, (session.factory or "").rpartition(":")[0]
        members = [member.name for member in session.members]
        named = [*members, data.path, data.bpe_codes, data.sentencepiece_model, code]
        for name in filter(None, named):
            yield from model_files(name)
        yield from _session_corpus_files(session)


def check_redirection(inputs: Iterable[Path]) -> None:
    """Refuse standard output that the shell has pointed at one of the inputs."""
    try:
        output = os.fstat(sys.stdout.fileno())
    except (OSError, ValueError):  # A program has put something else in its place.
        return
    if not stat.S_ISREG(output.st_mode):
        return
    for file in inputs:
        if file.is_file() and os.path.samestat(output, file.stat()):
            name = "standard input" if file == Path("/dev/stdin") else file
            raise UserError(
                f"standard output is redirected to {name}, which is an input of this command. "
                "Redirect it to another file."
            )


def _session_corpus_files(session: Session) -> Iterator[Path]:
    """Yield the text of DATA, and of the corpora that the session's models were trained on."""
    settings = [session.config.data]
    for member in session.members:
        trained = member.checkpoint.config.data
        settings += [trained, replace(trained, path=session.training_data(member), corpora=None)]
    corpora = [corpus for data in settings for corpus in folder_configs(data)]
    directions = [(data.source_lang, data.target_lang) for data in corpora]
    for tokenizer in filter(None, (member.checkpoint.tokenizer for member in session.members)):
        directions.append((tokenizer.source_lang, tokenizer.target_lang))
    langs = {lang for direction in directions for lang in direction if lang}
    for folder in {expand_home(data.path) for data in corpora if data.path}:
        with suppress(OSError):  # The run may come from another machine.
            yield from _corpus_files(folder, langs)


def _corpus_files(folder: Path, langs: Collection[str]) -> Iterator[Path]:
    """Yield the tables, the usual splits, and the files with a twin in another language."""
    files = {file.name: file for file in folder.iterdir()}
    for name, file in files.items():
        stem, *endings = name.split(".")
        twins = (
            ".".join([stem, *(other if ending == lang else ending for ending in endings)])
            for lang, other in permutations(langs, 2)
            if lang in endings
        )
        is_side = _USUAL_SPLIT.fullmatch(stem) and name_and_ending(file)[1] in langs
        is_table = name_and_ending(file)[1].lower() in TABLE_ENDINGS
        is_kept_text = len(endings) == 3 and endings[1] in endings[0].split("-")  # By `prepare`.
        if is_side or is_table or is_kept_text or any(twin in files for twin in twins):
            yield file


@contextmanager
def _open_sink(name: str, inputs: Iterable[Path]) -> Iterator[Callable[[str], None]]:
    """Yield a function that writes text to a file, or for `-` to standard output."""
    if name == "-":
        check_redirection(inputs)
        yield _print
        return
    path = expand_home(name)
    with ExitStack() as stack:
        file: Any = stack.enter_context(stream_to_file(path, list(inputs), ours=_is_text))
        if path.suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", fileobj=file))

        def write(text: str) -> None:
            file.write(text.encode())
            file.flush()

        yield write


def _print(text: str) -> None:
    """Print the text, above any progress bar."""
    with tqdm.external_write_mode() if sys.stdout.isatty() else nullcontext():
        print(text, end="", flush=True)


def _is_text(path: Path) -> bool:
    """Return whether the file is text, plain or gzipped, and so may be replaced."""
    with path.open("rb") as file:
        start = file.read(64)
    return b"\0" not in start or start.startswith(b"\x1f\x8b")
