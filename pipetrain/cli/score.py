"""`pipetrain score`."""

import argparse
import json
from functools import partial
from typing import TYPE_CHECKING

from pipetrain.cli.commands import add_model_argument
from pipetrain.cli.sessions import progress, run_with_models
from pipetrain.schema import Config

if TYPE_CHECKING:
    from pipetrain.inference.session import Session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, several=True)
    parser.add_argument("--input", required=True, metavar="FILE", help="the sources")
    parser.add_argument("--reference", required=True, metavar="FILE", help="their translations")
    parser.add_argument("--output", default="-", metavar="FILE", help="standard output by default")


def run(args: argparse.Namespace, config: Config) -> int:
    return run_with_models(_score, [args.path], args, config, [args.input, args.reference])


def _score(args: argparse.Namespace, session: "Session") -> None:
    from pipetrain.cli.reading import count_lines, in_blocks, pairs_of
    from pipetrain.cli.writing import inputs_of, writing
    from pipetrain.inference.forced import Scorer
    from pipetrain.inference.text import Reader

    task, blocks = session.task(), in_blocks(pairs_of(args.input, args.reference))
    reader, inputs = Reader(task), inputs_of([session], args.config, args.input, args.reference)
    with (
        writing(args.output, session, inputs) as write,
        session.engine(task) as engine,
        progress(task.config.common, "scoring", partial(count_lines, args.input)) as on_progress,
    ):
        scorer = Scorer(task, engine)
        while (block := session.team.decide(lambda: reader.pairs(next(blocks, []))))[0]:
            write(
                json.dumps({"logprob": found and sum(found), "tokens": len(found or target)})
                for found, target in zip(scorer.score(*block, on_progress), block[1], strict=True)
            )
    reader.finish()
