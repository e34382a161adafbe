"""`pipetrain translate`."""

import argparse
import gzip
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import Empty, Queue
from typing import TextIO

from pipetrain.cli.commands import add_model_argument
from pipetrain.errors import UserError
from pipetrain.schema import Config

log = logging.getLogger(__name__)

_BLOCK = 2000  # Lines translated together: enough to sort by length, and few enough to stream.
_PAUSE = 0.1  # Seconds of silence after which whoever is typing or piping gets an answer.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--input", default="-", metavar="FILE", help="standard input by default")
    parser.add_argument("--output", default="-", metavar="FILE", help="standard output by default")


def run(args: argparse.Namespace, config: Config) -> None:
    from pipetrain.data.corpus import read_codec
    from pipetrain.data.dictionary import UNK
    from pipetrain.data.report import warn_of_unknown
    from pipetrain.training.inference import inference_config, loaded
    from pipetrain.training.models import check_dictionaries, check_direction, open_model
    from pipetrain.training.task import Task

    checkpoint = open_model(args.path)
    config = inference_config(config, args.given, checkpoint, args.path)
    if checkpoint.codec:
        check_direction(checkpoint.codec, config.data, args.path, "Leave the flags out.")
        codec = checkpoint.codec.with_tokenizers(config.data)
    elif config.data.path:
        codec = read_codec(config.data)
        check_dictionaries(checkpoint, codec, args.path)
    else:
        raise UserError(
            f"{args.path} comes from fairseq, which keeps dictionaries with the data. "
            "Give DATA: the folder that has its dict.*.txt files."
        )

    task, style = Task(config, codec), config.generation
    limit = config.model.max_source_positions
    done = tokens = unknown = 0
    with _output(args.output) as output, loaded(task, checkpoint) as engine:
        translator = task.translator(engine.modules())
        for block in _blocks(_lines(args.input)):
            sources = []
            for line in block:
                ids, done = codec.encode_source(line), done + 1
                if len(ids) > limit:
                    log.warning(
                        f"line {done} has {len(ids):,} tokens; only {limit:,} are translated"
                    )
                tokens, unknown = tokens + len(ids), unknown + int((ids == UNK).sum())
                sources.append(ids)
            for best in translator.translate(sources):
                print(
                    codec.decode(best, remove_bpe=style.remove_bpe, detok=style.detok), file=output
                )
            output.flush()
    warn_of_unknown("the input", unknown / max(tokens, 1))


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
def _output(name: str) -> Iterator[TextIO]:
    """A file appears only when it is complete, so it may be the input too."""
    from pipetrain.training.atomic import replacing

    if name in ("-", "/dev/stdout"):
        yield sys.stdout
        return
    path = Path(name).expanduser()
    with ExitStack() as stack:
        opener = gzip.open if path.suffix == ".gz" else open
        if not (path.is_fifo() or path.is_char_device()):
            path = stack.enter_context(replacing(path))
        yield stack.enter_context(opener(path, "wt", encoding="utf-8"))
