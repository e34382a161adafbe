"""Lines of results, to standard output or to a file that appears only when it is complete."""

import gzip
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from tqdm import tqdm

from pipetrain.data.corpora.bitext import TABLES
from pipetrain.data.opening import folder_of
from pipetrain.files import streaming
from pipetrain.inference.opening import model_files
from pipetrain.inference.session import Session
from pipetrain.schema import DataConfig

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
    """The files that no output may replace: the models', and those that are named."""
    for session in sessions:
        data, code = session.config.data, (session.factory or "").rpartition(":")[0]
        members = [member.name for member in session.members]
        text = [data.path, data.bpe_codes, data.sentencepiece_model]
        for name in filter(None, [*members, *text, code, *names]):
            yield from model_files(name)


def corpus_files(data: DataConfig, source: str, target: str) -> Iterator[Path]:
    """The text in DATA: tables, and files that have a twin in the other language."""
    for file in folder_of(data).iterdir() if data.path else ():
        stem, *endings = file.name.split(".")
        swapped = [{source: target, target: source}.get(end, end) for end in endings]
        has_twin = swapped != endings and file.with_name(".".join([stem, *swapped])).exists()
        if has_twin or set(endings) & set(TABLES):
            yield file


@contextmanager
def _opened(name: str, inputs: Iterable[Path]) -> Iterator[Callable[[str], None]]:
    if name == "-":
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
