"""`pipetrain translate`."""

import argparse
import gzip
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import Empty, Queue
from typing import TYPE_CHECKING, Any

from pipetrain.cli.commands import add_model_argument
from pipetrain.cli.ranks import launch_ranks
from pipetrain.schema import Config

if TYPE_CHECKING:
    from pipetrain.inference.session import Session

log = logging.getLogger(__name__)

_BLOCK = 2000  # Lines translated together: enough to sort by length, and few enough to stream.
_PAUSE = 0.1  # Seconds of silence after which whoever is typing or piping gets an answer.

Write = Callable[[str], None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--input", default="-", metavar="FILE", help="standard input by default")
    parser.add_argument("--output", default="-", metavar="FILE", help="standard output by default")


def run(args: argparse.Namespace, config: Config) -> int:
    from pipetrain.inference.session import open_session, place_for_inference

    placement = place_for_inference(config)
    if placement.needs_launch:
        return launch_ranks(args, config, placement, with_input=args.input in ("-", "/dev/stdin"))
    with open_session(args.path, config, args.given, placement) as session:
        _translate(args, session)
    return 0


def _translate(args: argparse.Namespace, session: "Session") -> None:
    """Only the leader reads and writes."""
    from pipetrain.data.corpora.report import warn_of_unknown
    from pipetrain.inference.opening import tokenizer_for
    from pipetrain.inference.translator import Translator
    from pipetrain.task import Task

    config, team = session.config, session.team
    tokenizer = team.decide(lambda: tokenizer_for(session.checkpoint, config.data, args.path))
    task, style = Task(config, tokenizer), config.generation
    limit, vocabulary = config.model.max_source_positions, tokenizer.vocabulary
    blocks = _blocks(_lines(args.input))
    done = tokens = unknown = 0
    with ExitStack() as stack:
        writers: list[Write] = []
        team.decide(lambda: writers.append(stack.enter_context(_output(args, config))))
        translator = Translator(task, stack.enter_context(session.engine(task)))
        while sources := team.decide(lambda: list(map(tokenizer.encode_source, next(blocks, [])))):
            for ids in sources:
                done += 1
                if len(ids) > limit:
                    log.warning(
                        f"line {done} has {len(ids):,} tokens; only {limit:,} are translated"
                    )
                tokens, unknown = tokens + len(ids), unknown + vocabulary.count_unknown(ids)
            decode = partial(tokenizer.decode, remove_bpe=style.remove_bpe, detok=style.detok)
            team.decide(partial(_write, writers, map(decode, translator.translate(sources))))
    warn_of_unknown("the input", unknown / max(tokens, 1))


def _write(writers: list[Write], lines: Iterator[str]) -> None:
    writers[0]("".join(f"{line}\n" for line in lines))


def _lines(name: str) -> Iterator[str]:
    from pipetrain.data.text import read_lines, stream_lines

    if name != "-":
        yield from read_lines(Path(name).expanduser())
        return
    # Not sys.stdin, whose lock Python needs at exit even while a thread is waiting on it.
    with open(0, "rb", closefd=False) as stdin:
        yield from stream_lines(stdin, "standard input")


def _blocks(lines: Iterator[str]) -> Iterator[list[str]]:
    """Full blocks from a file, and whatever has arrived from a slow source."""
    queue: Queue[str | Exception] = Queue(_BLOCK)

    def read() -> None:
        try:
            for line in lines:
                queue.put(line)
            queue.put(EOFError())
        except Exception as error:
            queue.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        block: list[str] = []
        end = None
        with suppress(Empty):
            while len(block) < _BLOCK and not end:
                item = queue.get(timeout=_PAUSE if block else None)
                if isinstance(item, str):
                    block.append(item)
                else:
                    end = item
        if block:
            yield block
        if isinstance(end, EOFError):
            return
        if end:
            raise end


@contextmanager
def _output(args: argparse.Namespace, config: Config) -> Iterator[Write]:
    """A file appears only when it is complete, so it may be --input too."""
    from pipetrain.files import streaming
    from pipetrain.inference.opening import model_files

    if args.output == "-":
        yield lambda text: print(text, end="", flush=True)
        return
    path, data = Path(args.output).expanduser(), config.data
    code = (config.model.factory or "").rpartition(":")[0]
    named = filter(None, [args.path, data.path, data.bpe_codes, args.config, code])
    inputs = [file for name in named for file in model_files(name)]
    with ExitStack() as stack:
        file: Any = stack.enter_context(streaming(path, inputs, ours=_is_text))
        if path.suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", fileobj=file))

        def write(text: str) -> None:
            file.write(text.encode())
            file.flush()

        yield write


def _is_text(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(64)
    return b"\0" not in start or start.startswith(b"\x1f\x8b")  # Or compressed text.
