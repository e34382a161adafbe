"""`pipetrain translate`."""

import argparse
import json
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

from pipetrain.cli.commands import add_model_argument
from pipetrain.cli.sessions import progress, run_with_models
from pipetrain.errors import UserError
from pipetrain.schema import Config

if TYPE_CHECKING:
    from pipetrain.inference.beam import Hypothesis
    from pipetrain.inference.session import Session
    from pipetrain.task import Task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, several=True)
    parser.add_argument("--input", default="-", metavar="FILE", help="standard input by default")
    parser.add_argument("--output", default="-", metavar="FILE", help="standard output by default")
    parser.add_argument(
        "--json", action="store_true", help="write each line's hypotheses with their scores"
    )


def run(args: argparse.Namespace, config: Config) -> int:
    if config.generation.nbest > 1 and not args.json:
        raise UserError(
            f"--nbest {config.generation.nbest} does not fit in one line of text for each line. "
            "Add --json, or use pipetrain generate for fairseq's H- lines."
        )
    return run_with_models(_translate, [args.path], args, config, [args.input])


def _translate(args: argparse.Namespace, session: "Session") -> None:
    """Only the leader reads and writes. The output may be the input, as it appears last."""
    from pipetrain.cli.reading import count_lines, in_blocks, is_file, lines_of
    from pipetrain.cli.writing import inputs_of, writing
    from pipetrain.inference.text import Reader
    from pipetrain.inference.translator import Translator, unwatched

    task, blocks, done = session.task(), in_blocks(lines_of(args.input)), 0
    reader = Reader(task)
    bar = progress(task.config.common, "translating", partial(count_lines, args.input))
    with (
        writing(args.output, session, inputs_of([session], args.config)) as write,
        session.engine(task) as engine,
        bar if is_file(args.input) else nullcontext(unwatched) as on_progress,
    ):
        translator = Translator(task, engine)
        while sources := session.team.decide(lambda: reader.sources(next(blocks, []))):
            found = translator.search(sources, on_progress, first_line=done)
            write(_line(task, hypotheses, args.json) for hypotheses in found)
            done += len(sources)
    reader.finish()


def _line(task: "Task", hypotheses: list["Hypothesis"], as_json: bool) -> str:
    from pipetrain.inference.text import as_text

    if not as_json:
        return as_text(task, hypotheses[0].tokens)
    rows = [{"text": as_text(task, found.tokens), "score": found.score} for found in hypotheses]
    return json.dumps({"hypotheses": rows}, ensure_ascii=False)
