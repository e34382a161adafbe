"""`pipetrain score`, which gives the log-probability of each translation."""

import argparse
import json
from functools import partial
from typing import TYPE_CHECKING

from pipetrain.cli.commands import add_model_argument
from pipetrain.cli.sessions import run_with_models, show_progress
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
    """Write a line of JSON for each pair. An over-long target's log-probability is null."""
    from pipetrain.cli.reading import count_pairs, read_in_blocks, read_pairs
    from pipetrain.cli.writing import input_files, open_output
    from pipetrain.inference.forced import Scorer
    from pipetrain.inference.text import PairEncoder

    task, files = session.task(), (args.input, args.reference)
    langs = task.tokenizer.source_lang, task.tokenizer.target_lang
    columns, common = task.config.data.columns, task.config.common
    blocks, encoder = read_in_blocks(read_pairs(*files, langs, columns)), PairEncoder(task)
    bar = show_progress(common, "scoring", partial(count_pairs, *files, langs, columns))
    with (
        open_output(args.output, session, input_files([session], args.config, *files)) as write,
        session.engine(task) as engine,
        bar as on_progress,
    ):
        scorer = Scorer(task, engine)
        while True:
            sources, targets = session.team.run_on_leader(lambda: encoder.encode(next(blocks, [])))
            if not sources:
                break
            log_probs = scorer.score(sources, targets, on_progress)
            write(
                json.dumps({"logprob": scores and sum(scores), "tokens": len(scores or target)})
                for scores, target in zip(log_probs, targets, strict=True)
            )
    encoder.finish()
