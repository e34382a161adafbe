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
    parser.add_argument(
        "--input", required=True, metavar="FILE", help="the sources, or a table of pairs"
    )
    parser.add_argument("--reference", metavar="FILE", help="their translations")
    parser.add_argument("--output", default="-", metavar="FILE", help="standard output by default")


def run(args: argparse.Namespace, config: Config) -> int:
    return run_with_models(_score, [args.path], args, config, [args.input, args.reference])


def _score(args: argparse.Namespace, session: "Session") -> None:
    from pipetrain.cli.reading import count_pairs, in_blocks, pairs_of
    from pipetrain.cli.writing import inputs_of, writing
    from pipetrain.inference.forced import Scorer
    from pipetrain.inference.text import PairReader

    task, files = session.task(), (args.input, args.reference)
    table = (task.tokenizer.source_lang, task.tokenizer.target_lang), task.config.data.columns
    blocks, reader = in_blocks(pairs_of(*files, *table)), PairReader(task)
    with (
        writing(args.output, session, inputs_of([session], args.config, *files)) as write,
        session.engine(task) as engine,
        progress(
            task.config.common, "scoring", partial(count_pairs, *files, *table)
        ) as on_progress,
    ):
        scorer = Scorer(task, engine)
        while (block := session.team.decide(lambda: reader.encode(next(blocks, []))))[0]:
            write(
                json.dumps({"logprob": found and sum(found), "tokens": len(found or target)})
                for found, target in zip(scorer.score(*block, on_progress), block[1], strict=True)
            )
    reader.finish()
