"""`pipetrain evaluate`, which reports a model's loss and the scores of its translations."""

import argparse
import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pipetrain.cli.commands import add_model_argument
from pipetrain.cli.sessions import run_with_models, show_progress
from pipetrain.errors import RunError, UserError
from pipetrain.planning.placement import default_chunks
from pipetrain.schema import KEYS, Config
from pipetrain.schema.metrics import SCORER
from pipetrain.system.home import expand_home

if TYPE_CHECKING:
    from pipetrain.cli.evaluate_output import SplitResult
    from pipetrain.cli.writing import Write
    from pipetrain.data.corpora.split import Split
    from pipetrain.evaluation.metrics import MetricSettings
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
        "--sentence-scores", metavar="FILE", help="save each sentence's scores, as JSON lines"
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
    _check_outputs(args)
    models = [args.path, *filter(None, [args.baseline])]
    return run_with_models(_evaluate, models, args, config, [args.input, args.reference])


def _check_outputs(args: argparse.Namespace) -> None:
    """Refuse outputs that would end up in one file."""
    outputs = {"--output": args.output, "--sentence-scores": args.sentence_scores}
    for flag, name in outputs.items():
        if name == "-":
            raise UserError(f"standard output has the scores. Name a file for {flag}.")
        if name and len(args.splits) > 1 and _SPLIT not in name:
            raise UserError(
                f"{flag} {name} is one file for {len(args.splits)} splits. Put {_SPLIT} in "
                f"its name, as in 'hypotheses.{_SPLIT}.txt'."
            )
    names = [
        name.replace(_SPLIT, split) for name in outputs.values() if name for split in args.splits
    ]
    if len({expand_home(name).resolve() for name in names}) < len(names):
        raise UserError("--output and --sentence-scores name the same file. Give each its own.")


def _evaluate(
    args: argparse.Namespace, session: "Session", baseline: "Session | None" = None
) -> None:
    """Score each split, compare with the `baseline` if there is one, and print."""
    from pipetrain.cli.evaluate_output import print_row
    from pipetrain.cli.writing import check_redirection, input_files, open_output
    from pipetrain.evaluation.splits import check_scoring

    task, splits, pairs = _open_splits(args, session)
    baseline_inputs = baseline and _open_baseline(args, baseline, pairs, task, splits)
    subjects = {name: _describe_scoring(args, session, name) for name in splits}
    metrics, on_leader = _metric_settings(session), session.team.run_on_leader
    sessions = [session, baseline] if baseline else [session]
    inputs = partial(input_files, sessions, args.config, args.input, args.reference)

    def open_outputs(stack: ExitStack, pattern: str | None) -> dict[str, "Write"]:
        files = {name: pattern.replace(_SPLIT, name) for name in splits} if pattern else {}
        outputs = {name: open_output(file, session, inputs()) for name, file in files.items()}
        return {name: stack.enter_context(output) for name, output in outputs.items()}

    results: dict[str, SplitResult] = {}
    with ExitStack() as until_scored:
        score_writers = open_outputs(until_scored, args.sentence_scores)
        with ExitStack() as until_translated:  # A metric that fails must not cost the translations.
            writers = open_outputs(until_translated, args.output)
            on_leader(lambda: check_redirection(inputs()))
            on_leader(lambda: check_scoring(task, next(iter(splits.values())), metrics))
            if args.json:
                for subject in subjects.values():
                    log.info(f"scoring {subject}")
            outcomes = _measure(session, task, splits)
            for name, write in writers.items():
                write(outcomes[name].text.hypotheses)
        try:
            on_leader(lambda: results.update(_score(session, task, splits, outcomes, metrics)))
        except UserError as error:  # Status 2 would say that nothing has been written.
            raise RunError(str(error)) from None
        for name, write in score_writers.items():
            write(results[name].sentence_rows() if results else ())
    rivals = _measure(baseline, *baseline_inputs) if baseline and baseline_inputs else {}

    def print_results() -> None:
        for name, result in results.items():
            row = result.row() | (_compare(result, rivals[name].text) if rivals else {})
            if len(args.splits) > 1:
                row["subset"] = name
            baseline_subject = _describe_scoring(args, baseline, name) if baseline else None
            print_row(row, name, subjects[name], baseline_subject, args.json)

    on_leader(print_results)


def _score(
    session: "Session",
    task: "Task",
    splits: dict[str, "Split"],
    outcomes: dict[str, _Outcome],
    metrics: "MetricSettings",
) -> Iterator[tuple[str, "SplitResult"]]:
    """Yield each split's name with its scores."""
    from pipetrain.cli.evaluate_output import SplitResult
    from pipetrain.evaluation.metrics import Evaluation
    from pipetrain.evaluation.training_overlap import training_overlap

    for name, (losses, text, seconds, cut_sources) in outcomes.items():
        overlap = training_overlap(session, splits[name], task.tokenizer)
        yield name, SplitResult(losses, Evaluation(text, metrics), seconds, cut_sources, overlap)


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
    from pipetrain.evaluation.metrics import MOST_COMPARED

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


def _metric_settings(session: "Session") -> "MetricSettings":
    """Return the metrics to compute: those asked for, or else BLEU, chrF and the run's own."""
    from pipetrain.evaluation.metrics import MetricSettings

    trained = MetricSettings.of(session.checkpoint.config).names
    defaults = ["bleu", "chrf", *(name for name in trained if name != SCORER)]
    return MetricSettings.of(session.config, defaults)


def _compare(result: "SplitResult", baseline: "Translations") -> dict[str, Any]:
    """Return the baseline's scores against the same references, with the p-values."""
    sides = result.evaluation.text, baseline
    spaced = [[line.split() for line in side.references] for side in sides]
    if spaced[0] != spaced[1]:
        log.warning(
            "the two models write text in different forms, and the baseline is scored in the "
            "other's. Give --remove-bpe and --detok, so that they hold for both."
        )
    return result.evaluation.compare(baseline.hypotheses)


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
