"""`pipetrain generate`, which prints what fairseq-generate prints."""

import argparse
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

from pipetrain.cli.commands import add_model_argument
from pipetrain.cli.sessions import run_with_models, show_progress
from pipetrain.errors import UserError
from pipetrain.schema import KEYS, Config, Tag, keys_with
from pipetrain.system.home import expand_home

if TYPE_CHECKING:
    import numpy as np

    from pipetrain.data.corpora.indexed import Sentences
    from pipetrain.data.corpora.split import Split
    from pipetrain.inference.beam import Hypothesis
    from pipetrain.inference.generator import OnProgress
    from pipetrain.inference.session import Session
    from pipetrain.models.task import Task
    from pipetrain.runtime.engine import Engine

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, several=True)
    parser.add_argument(
        "--gen-subset", default="test", metavar="NAME", help="the split to translate (test)"
    )
    parser.add_argument(
        "--score-reference", action="store_true", help="score the references, and do not search"
    )
    parser.add_argument(
        "--scoring",
        choices=("bleu", "sacrebleu", "chrf"),
        metavar="NAME",
        help="the last line has fairseq's bleu (the default), sacrebleu or chrf",
    )
    parser.add_argument(
        "--results-path", metavar="DIR", help="write DIR/generate-SUBSET.txt, and print nothing"
    )
    parser.add_argument("--quiet", action="store_true", help="print only the last line")


def run(args: argparse.Namespace, config: Config) -> int:
    generation = config.generation
    for_sacrebleu = generation.sacrebleu_lowercase or generation.sacrebleu_tokenizer != "auto"
    args.scoring = args.scoring or ("sacrebleu" if for_sacrebleu else "bleu")
    if for_sacrebleu and args.scoring != "sacrebleu":
        raise UserError(
            "--sacrebleu-tokenizer and --sacrebleu-lowercase are for --scoring sacrebleu, not "
            f"{args.scoring}. Leave them out."
        )
    if args.score_reference:
        for name in sorted(keys_with(Tag.SAMPLING)):
            key = KEYS[name]
            if key.get(config) != key.default:
                raise UserError(f"--score-reference does not search. Leave out {key.flags[0]}.")
    return run_with_models(_generate, [args.path], args, config)


def _generate(args: argparse.Namespace, session: "Session") -> None:
    """Translate the split, and write each sentence's lines and then the score."""
    from pipetrain.cli.writing import input_files, open_output
    from pipetrain.evaluation.splits import scored_lines
    from pipetrain.inference.fairseq_output import FairseqFormatter
    from pipetrain.inference.text import decode_target
    from pipetrain.system.atomic_files import make_folder

    task, sources, split = _open_split(args, session)
    numbers = scored_lines(task.config, sources, split.target if split else None)
    formatter, hypotheses, references = FairseqFormatter(task), list[str](), list[str]()
    with ExitStack() as stack:
        output = "-"
        if args.results_path:
            folder = expand_home(args.results_path)
            session.team.run_on_leader(lambda: stack.enter_context(make_folder(folder)))
            output = str(folder / f"generate-{args.gen_subset}.txt")
        write = stack.enter_context(
            open_output(output, session, input_files([session], args.config))
        )
        engine, started = stack.enter_context(session.engine(task)), time.perf_counter()
        bar = stack.enter_context(show_progress(task.config.common, "generating", numbers.__len__))
        targets = split.target if split and args.score_reference else None
        for block in _decode_blocks(task, engine, numbers, sources, targets, bar):
            lines: list[str] = []
            if session.team.is_leader:
                for line, source, ranked in block:
                    reference = formatter.reference(split, line) if split else None
                    if reference is not None and ranked:
                        hypotheses.append(decode_target(task, ranked[0].tokens))
                        references.append(reference)
                    if not args.quiet:
                        lines += formatter.lines(line, source, reference, ranked)
            write(lines)
        seconds = time.perf_counter() - started
        log.info(f"translated {len(numbers):,} sentences in {seconds:.1f} s; scores are in base 2")
        write(_score_line(args, task, hypotheses, references))


def _open_split(
    args: argparse.Namespace, session: "Session"
) -> tuple["Task", "Sentences", "Split | None"]:
    """Return the task, the sources and the split, which is None if it has only sources."""
    from pipetrain.evaluation.scores import prepare_to_score
    from pipetrain.inference.source_only import open_source_only

    name = args.gen_subset
    if source_only := open_source_only(session, name):
        if args.score_reference:
            raise UserError(f"{name} has only sources, so --score-reference has nothing to score.")
        return *source_only, None
    corpus = session.corpus([name])
    task, split = session.task_with_tokenizer(corpus.tokenizer), corpus.splits[name]
    if not len(split):
        raise UserError(f"{name} has no sentences. Name another split with --gen-subset.")
    if args.scoring == "sacrebleu":
        prepare_to_score(split, task.tokenizer, task.config.generation)
    return task, split.source, split


def _decode_blocks(
    task: "Task",
    engine: "Engine",
    numbers: list[int],
    sources: "Sentences",
    targets: "Sentences | None",
    on_progress: "OnProgress",
) -> Iterator[Iterator[tuple[int, "np.ndarray", list["Hypothesis"]]]]:
    """Yield blocks of (line number, source, hypotheses). Given `targets`, score those instead."""
    from pipetrain.cli.reading import BLOCK_LINES
    from pipetrain.inference.beam import Hypothesis
    from pipetrain.inference.forced import Scorer
    from pipetrain.inference.generator import SequenceGenerator
    from pipetrain.inference.lost_text import LostText

    generator, scorer = SequenceGenerator(task, engine), Scorer(task, engine)
    for first in range(0, len(numbers), BLOCK_LINES):
        lines = numbers[first : first + BLOCK_LINES]
        block = [sources[line] for line in lines]
        if targets is None:
            results = generator.search(block, on_progress, lines)
            outputs = zip(lines, block, results, strict=True)
            cut = {line + 1 for line, ids, best in outputs if generator.is_cut(ids, best)}
            LostText(cut_translations=cut).warn(task.config)
        else:
            given = [targets[line] for line in lines]
            log_probs = scorer.score(block, given, on_progress)
            results = [
                [Hypothesis(target.tolist(), sum(scores) / len(scores), scores)] if scores else []
                for target, scores in zip(given, log_probs, strict=True)
            ]
        yield zip(lines, block, results, strict=True)


def _score_line(
    args: argparse.Namespace, task: "Task", hypotheses: list[str], references: list[str]
) -> Iterator[str]:
    """Yield the line with the corpus's score, unless there are no references."""
    from pipetrain.evaluation.scores import Translations
    from pipetrain.inference.fairseq_output import fairseq_bleu

    if not references:
        return
    generation = task.config.generation
    if args.scoring == "bleu":
        score = fairseq_bleu(hypotheses, references)
    else:
        text = Translations.from_text(hypotheses, references, task.tokenizer, generation)
        score = text.summary(args.scoring, generation.sacrebleu_tokenizer)
    yield f"Generate {args.gen_subset} with beam={generation.beam}: {score}"
