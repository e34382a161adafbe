"""`pipetrain translate`, which writes one line for each line of text."""

import argparse
import json
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

from pipetrain.cli.commands import add_model_argument
from pipetrain.cli.sessions import run_with_models, show_progress
from pipetrain.errors import UserError
from pipetrain.schema import Config

if TYPE_CHECKING:
    from pipetrain.inference.lines.translator import Translation
    from pipetrain.inference.session import Session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, several=True)
    parser.add_argument(
        "--input", default="-", metavar="FILE", help="text or a table; standard input by default"
    )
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
    """Translate the input block by block. Only the leader reads and writes."""
    from pipetrain.cli.reading import count_lines, is_regular_file, read_in_blocks, read_sources
    from pipetrain.cli.writing import input_files, open_output
    from pipetrain.inference.generator import SequenceGenerator, ignore_progress
    from pipetrain.inference.lines.translator import LineTranslator

    task = session.task()
    langs = task.tokenizer.source_lang, task.tokenizer.target_lang
    columns, common = task.config.data.columns, task.config.common
    blocks = read_in_blocks(read_sources(args.input, langs, columns))
    bar = show_progress(common, "translating", partial(count_lines, args.input, langs, columns))
    with (
        open_output(args.output, session, input_files([session], args.config, args.input)) as write,
        session.engine(task) as engine,
        bar if is_regular_file(args.input) else nullcontext(ignore_progress) as on_progress,
    ):
        translator = LineTranslator(task, SequenceGenerator(task, engine), session.extends_limit)
        while lines := session.team.run_on_leader(lambda: next(blocks, list[str]())):
            results = translator.translate(lines, on_progress)
            write(_format_line(hypotheses, args.json) for hypotheses in results)
            if session.team.is_leader:
                translator.warn_of_losses()
    if session.team.is_leader:
        translator.warn_of_unknown()


def _format_line(hypotheses: list["Translation"], as_json: bool) -> str:
    """Return the best hypothesis's text, or all hypotheses as one line of JSON."""
    if not as_json:
        return hypotheses[0].text
    rows = [hypothesis._asdict() for hypothesis in hypotheses]
    return json.dumps({"hypotheses": rows}, ensure_ascii=False)
