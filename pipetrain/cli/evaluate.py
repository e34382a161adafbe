"""`pipetrain evaluate`, which reports a model's loss, BLEU and chrF."""

import argparse
import logging
import math
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pipetrain.cli.commands import add_model_argument
from pipetrain.cli.sessions import run_with_models, show_progress
from pipetrain.errors import UserError
from pipetrain.planning.placement import default_chunks
from pipetrain.schema import KEYS, Config

if TYPE_CHECKING:
    from pipetrain.data.corpora.split import Split
    from pipetrain.evaluation.scores import Translations
    from pipetrain.inference.session import Session
    from pipetrain.inference.text import Pair
    from pipetrain.models.task import Task
    from pipetrain.runtime.engine import Engine

log = logging.getLogger(__name__)

_SPLIT = "{split}"


class _Outcome(NamedTuple):
    """What was measured of one model on one split."""

    losses: dict[str, float]
    text: "Translations"
    seconds: float
    cut_sources: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, several=True)
    parser.add_argument(
        "--split",
        "--gen-subset",
        "--valid-subset",
        metavar="NAMES",
        help="the split to score (test), or several, as in valid,test",
    )
    parser.add_argument(
        "--input", metavar="FILE", help="sources or a table of pairs, in the place of a split"
    )
    parser.add_argument("--reference", metavar="FILE", help="their translations")
    parser.add_argument(
        "--output", metavar="FILE", help=f"save the hypotheses; {_SPLIT} stands for a split's name"
    )
    parser.add_argument(
        "--baseline", metavar="MODEL", help="test whether the scores differ from this model's"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object for each split")


def run(args: argparse.Namespace, config: Config) -> int:
    from pipetrain.cli.reading import is_table

    if (args.input is None) != (args.reference is None) and not is_table(args.input or "-"):
        raise UserError(
            "--input and --reference go together. Give both, or a table of pairs as --input, or "
            "DATA and --split."
        )
    if args.input is not None and args.split:
        raise UserError("--input and --split both say what to score. Keep one.")
    args.splits = list(dict.fromkeys(filter(None, (args.split or "").split(",")))) or ["test"]
    if args.output == "-":
        raise UserError("standard output has the scores. Name a file for --output.")
    if args.output and len(args.splits) > 1 and _SPLIT not in args.output:
        raise UserError(
            f"--output {args.output} is one file for {len(args.splits)} splits. Put {_SPLIT} in "
            f"its name, as in 'hypotheses.{_SPLIT}.txt'."
        )
    models = [args.path, *filter(None, [args.baseline])]
    return run_with_models(_evaluate, models, args, config, [args.input, args.reference])


def _evaluate(
    args: argparse.Namespace, session: "Session", baseline: "Session | None" = None
) -> None:
    """Score each split, compare with the `baseline` if there is one, and print."""
    from pipetrain.cli.writing import check_redirection, input_files, open_output

    task, splits, pairs = _open_splits(args, session)
    baseline_inputs = baseline and _open_baseline(args, baseline, pairs, task, splits)
    subjects = {name: _describe_scoring(args, session, name) for name in splits}
    with ExitStack() as stack:
        writers = {}
        sessions = [session, baseline] if baseline else [session]
        inputs = partial(input_files, sessions, args.config, args.input, args.reference)
        if args.output:
            for name in splits:
                output = open_output(args.output.replace(_SPLIT, name), session, inputs())
                writers[name] = stack.enter_context(output)
        session.team.run_on_leader(lambda: check_redirection(inputs()))
        if args.json:
            for subject in subjects.values():
                log.info(f"scoring {subject}")
        outcomes = _measure(session, task, splits)
        for name, write in writers.items():
            write(outcomes[name].text.hypotheses)
    baseline_outcomes = {}
    if baseline and baseline_inputs:
        baseline_outcomes = _measure(baseline, *baseline_inputs)
    if not session.team.is_leader:
        return
    bleu_tokenizer = task.config.generation.sacrebleu_tokenizer
    for name, outcome in outcomes.items():
        row = _score_row(outcome, baseline_outcomes.get(name), bleu_tokenizer)
        if len(args.splits) > 1:
            row["subset"] = name
        baseline_subject = _describe_scoring(args, baseline, name) if baseline else None
        _print_row(row, name, subjects[name], baseline_subject, args.json)


def _read_pairs(args: argparse.Namespace, task: "Task") -> list["Pair"]:
    """Read all pairs of --input and --reference, and refuse an empty file."""
    from pipetrain.cli.reading import read_pairs

    langs = task.tokenizer.source_lang, task.tokenizer.target_lang
    if pairs := list(read_pairs(args.input, args.reference, langs, task.config.data.columns)):
        return pairs
    raise UserError(f"{args.input} is empty. Expected one sentence on each line.")


def _open_splits(
    args: argparse.Namespace, session: "Session", pairs: list["Pair"] | None = None
) -> tuple["Task", dict[str, "Split"], list["Pair"] | None]:
    """Return the task, the splits, and the pairs of --input, which can be read only once."""
    from pipetrain.evaluation.scores import prepare_to_score
    from pipetrain.inference.text import make_split
    from pipetrain.inference.tokenizing import check_not_swapped

    if args.input is not None:
        task, name = session.task(), Path(args.input).name
        pairs = pairs or session.team.run_on_leader(lambda: _read_pairs(args, task))
        splits = {name: make_split(task, name, pairs)}
    else:
        if session.checkpoint.is_from_fairseq:
            check_not_swapped(session.checkpoint, session.config.data, session.path)
        corpus = session.corpus(args.splits)
        task, splits = session.task_with_tokenizer(corpus.tokenizer), corpus.splits
    for split in splits.values():
        prepare_to_score(split, task.tokenizer, task.config.generation)
    return task, splits, pairs


def _open_baseline(
    args: argparse.Namespace,
    baseline: "Session",
    pairs: list["Pair"] | None,
    task: "Task",
    splits: dict[str, "Split"],
) -> tuple["Task", dict[str, "Split"]]:
    """Open the same text in the same direction, in the baseline's own ids."""
    from pipetrain.evaluation.scores import MOST_COMPARED

    for name, split in splits.items():
        if len(split) > MOST_COMPARED:
            raise UserError(
                f"{name} has {len(split):,} sentences, but --baseline takes at most "
                f"{MOST_COMPARED:,}. Compare the models on a part of it."
            )
    data, tokenizer = baseline.config.data, task.tokenizer
    data.path = task.config.data.path
    data.source_lang, data.target_lang = tokenizer.source_lang, tokenizer.target_lang
    for member in baseline.members:
        member.check_direction(tokenizer, args.path)
    return _open_splits(args, baseline, pairs)[:2]


def _measure(session: "Session", task: "Task", splits: dict[str, "Split"]) -> dict[str, _Outcome]:
    """Start the model, and return its losses and translations for each split."""
    from pipetrain.evaluation.splits import translate_for_scoring
    from pipetrain.inference.generator import SequenceGenerator

    outcomes, common = {}, task.config.common
    with session.engine(task) as engine:
        for name, split in splits.items():
            losses, started = _measure_losses(session, task, engine, split), time.perf_counter()
            with show_progress(common, f"translating {name}", split.__len__) as on_progress:
                text, lost = translate_for_scoring(
                    task, SequenceGenerator(task, engine), split, on_progress, session.extends_limit
                )
            seconds = time.perf_counter() - started
            outcomes[name] = _Outcome(losses, text, seconds, len(lost.cut_sources))
            if session.team.is_leader:
                lost.warn(task.config, name)
    return outcomes


def _measure_losses(
    session: "Session", task: "Task", engine: "Engine", split: "Split"
) -> dict[str, float]:
    """Return loss, nll_loss and ppl, or nothing if every pair is too long to score whole."""
    from pipetrain.data.corpora.batching import too_long_mask
    from pipetrain.evaluation.validation import measure_loss
    from pipetrain.inference.forced import Scorer
    from pipetrain.loading.batches import Loader

    model, truncates = task.config.model, task.config.data.truncate_source
    long = too_long_mask(split, model.max_source_positions, model.max_target_positions, truncates)
    if len(split) and long.all():
        return {}
    loader = Loader(split, task, training=False)
    if len(session.members) > 1:
        lines = [line for batch in loader.batches_of(1) for line in batch]
        sides = ([side[line] for line in lines] for side in (split.source, split.target))
        meter = Scorer(task, engine).loss(*sides)
    else:
        meter = measure_loss(engine, loader, default_chunks(session.placement.lanes))
    losses = meter.summary()
    if not math.isfinite(losses["loss"]):
        raise UserError(
            f"the loss of {session.path} is not finite, so it has probably diverged. Use an "
            "earlier checkpoint, or --bf16 in the place of --fp16."
        )
    return {key: losses[key] for key in ("loss", "nll_loss", "ppl")}


def _score_row(outcome: _Outcome, baseline: _Outcome | None, tokenizer: str) -> dict[str, Any]:
    """Return a split's row of scores, with the comparison if there is a baseline."""
    text, count = outcome.text, len(outcome.text.hypotheses)
    bleu, signature = text.bleu(tokenizer)
    row = {**outcome.losses, "bleu": bleu, "chrf": text.chrf(), "signature": signature}
    row |= {"sentences": count, "sentences_per_second": count / outcome.seconds}
    if outcome.cut_sources:
        row["cut_sources"] = outcome.cut_sources
    if not baseline:
        return row
    spaced = [[line.split() for line in side.references] for side in (text, baseline.text)]
    if spaced[0] != spaced[1]:
        log.warning(
            "the two models write text in different forms, and the baseline is scored in the "
            "other's. Give --remove-bpe and --detok, so that they hold for both."
        )
    return row | text.compare(baseline.text.hypotheses, tokenizer)._asdict()


def _print_row(
    row: dict[str, Any], name: str, subject: str, baseline: str | None, as_json: bool
) -> None:
    """Print a split's row. `subject` and `baseline` describe the two models."""
    from pipetrain.reporting.reporter import format_values, to_json

    if as_json:
        print(to_json(row))
        return
    keys = ("loss", "nll_loss", "ppl", "bleu", "chrf", "cut_sources")
    scores = format_values({key: row[key] for key in keys if key in row})
    speed = f"{row['sentences']} sentences, {row['sentences_per_second']:.0f} a second"
    print(f"{name} | {scores} | {speed}")
    print(f"BLEU signature: {row['signature']}")
    print(f"Scored: {subject}")
    if baseline:
        print(
            f"baseline | bleu {row['baseline_bleu']:.2f}, p = {row['p_value']:.4f} | "
            f"chrf {row['baseline_chrf']:.3f}, p = {row['chrf_p_value']:.4f}"
        )
        print(f"Paired bootstrap signature: {row['paired_signature']}")
        print(f"Baseline: {baseline}")


def _describe_scoring(args: argparse.Namespace, session: "Session", name: str) -> str:
    """Describe what is scored: the model, the text, and the flags of the search."""
    config, always = session.config, ("beam", "lenpen", "max_len_a", "max_len_b")
    keys = {KEYS[f"generation.{field}"]: value for field, value in vars(config.generation).items()}
    flags = [
        key.as_flag(value)
        for key, value in keys.items()
        if key.field in always or (value != key.default and key.flags)
    ]
    if config.generation.sampling:
        flags.append(f"--seed {config.common.seed}")
    text = f"{name} of {config.data.path}" if args.input is None else args.input
    return f"{session.path} on {text}, {' '.join(flags)}"
