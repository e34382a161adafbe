"""Lines of results, to standard output or to a file that appears only when it is complete."""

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

from pipetrain.data.corpora.bitext import TABLES
from pipetrain.data.text import name_and_ending
from pipetrain.data.training_data import folders
from pipetrain.errors import UserError
from pipetrain.inference.session import Session
from pipetrain.loading.models import model_files
from pipetrain.system.files import streaming

_USUAL_SPLIT = re.compile(r"(train|valid|validation|val|dev|test)\d*")

Write = Callable[[Iterable[str]], None]


@contextmanager
def writing(name: str, session: Session, inputs: Iterable[Path]) -> Iterator[Write]:
    """Every rank calls the result, and only the leader goes through the lines."""
    sinks: list[Callable[[str], None]] = []

    def write(lines: Iterable[str]) -> None:
        session.team.decide(lambda: sinks[0]("".join(f"{line}\n" for line in lines)))

    with ExitStack() as stack:
        session.team.decide(lambda: sinks.append(stack.enter_context(_opened(name, inputs))))
        yield write


def inputs_of(sessions: Sequence[Session], *names: str | None) -> Iterator[Path]:
    """Yield the files that no output may replace: the models, their corpora, and those named."""
    for name in filter(None, names):
        yield from [Path("/dev/stdin")] if name == "-" else model_files(name)
    for session in sessions:
        data, code = session.config.data, (session.factory or "").rpartition(":")[0]
        members = [member.name for member in session.members]
        for name in filter(
            None, [*members, data.path, data.bpe_codes, data.sentencepiece_model, code]
        ):
            yield from model_files(name)
        yield from _corpora_of(session)


def check_redirection(inputs: Iterable[Path]) -> None:
    """Refuse standard output that the shell has pointed at one of the inputs."""
    try:
        output = os.fstat(sys.stdout.fileno())
    except (OSError, ValueError):  # A program has put something else in its place.
        return
    for file in inputs if stat.S_ISREG(output.st_mode) else ():
        if file.is_file() and os.path.samestat(output, file.stat()):
            name = "standard input" if file == Path("/dev/stdin") else file
            raise UserError(
                f"standard output is redirected to {name}, which is an input of this command. "
                "Redirect it to another file."
            )


def _corpora_of(session: Session) -> Iterator[Path]:
    """Yield the text of DATA, and of the corpora that the session's models were trained on."""
    settings = [session.config.data]
    for member in session.members:
        trained = member.checkpoint.config.data
        settings += [trained, replace(trained, path=session.training_data(member), corpora=None)]
    each = [one for data in settings for one in folders(data)]
    directions = [(data.source_lang, data.target_lang) for data in each]
    for tokenizer in filter(None, (member.checkpoint.tokenizer for member in session.members)):
        directions.append((tokenizer.source_lang, tokenizer.target_lang))
    langs = {lang for direction in directions for lang in direction if lang}
    for folder in {Path(data.path).expanduser() for data in each if data.path}:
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
        is_table = name_and_ending(file)[1].lower() in TABLES
        is_kept_text = len(endings) == 3 and endings[1] in endings[0].split("-")  # By `prepare`.
        if is_side or is_table or is_kept_text or any(twin in files for twin in twins):
            yield file


@contextmanager
def _opened(name: str, inputs: Iterable[Path]) -> Iterator[Callable[[str], None]]:
    if name == "-":
        check_redirection(inputs)
        yield _print
        return
    path = Path(name).expanduser()
    with ExitStack() as stack:
        file: Any = stack.enter_context(streaming(path, list(inputs), ours=_is_text))
        if path.suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", fileobj=file))

        def write(text: str) -> None:
            file.write(text.encode())
            file.flush()

        yield write


def _print(text: str) -> None:
    with tqdm.external_write_mode() if sys.stdout.isatty() else nullcontext():  # Above any bar.
        print(text, end="", flush=True)


def _is_text(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(64)
    return b"\0" not in start or start.startswith(b"\x1f\x8b")  # Or compressed text.
