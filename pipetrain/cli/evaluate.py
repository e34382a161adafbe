"""`pipetrain evaluate`."""

import argparse
import logging
import math
import shlex
import time
from typing import TYPE_CHECKING

from pipetrain.cli.commands import add_model_argument
from pipetrain.cli.ranks import launch_ranks
from pipetrain.errors import UserError
from pipetrain.planning.placement import default_chunks
from pipetrain.schema import KEYS, Config

if TYPE_CHECKING:
    from pipetrain.inference.session import Session

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "--split",
        "--gen-subset",
        "--valid-subset",
        default="test",
        help="the split to score (test)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace, config: Config) -> int:
    from pipetrain.inference.session import open_session, place_for_inference

    placement = place_for_inference(config)
    if placement.needs_launch:
        return launch_ranks(args, config, placement)
    with open_session(args.path, config, args.given, placement) as session:
        _evaluate(args, session)
    return 0


def _evaluate(args: argparse.Namespace, session: "Session") -> None:
    from pipetrain.checkpoints.fit import check_dictionaries
    from pipetrain.data.corpora.report import report
    from pipetrain.data.opening import open_corpus
    from pipetrain.inference.translator import Translator
    from pipetrain.runtime.team import leader_first
    from pipetrain.task import Task
    from pipetrain.training.loader import Loader
    from pipetrain.training.reporting.reporter import format_values, to_json
    from pipetrain.training.validation import measure_loss, translate_split

    config, checkpoint = session.config, session.checkpoint
    if not config.data.path and checkpoint.tokenizer:
        config.data.path = session.training_data()
        log.info(f"DATA is {config.data.path}, as in training")
    corpus = leader_first(
        session.team, lambda: open_corpus(config.data, [args.split], checkpoint.tokenizer)
    )
    if not checkpoint.tokenizer:
        check_dictionaries(checkpoint, corpus.tokenizer, args.path)
    limits = config.model.max_source_positions, config.model.max_target_positions
    report(corpus, "", *limits, config.data.truncate_source)

    task, split = Task(config, corpus.tokenizer), corpus.splits[args.split]
    loader = Loader(split, task, training=False)
    subject = f"{session.path} on {args.split} of {config.data.path}, {_decoding(config)}"
    if args.json:
        log.info(f"scoring {subject}")
    with session.engine(task) as engine:
        chunks = default_chunks(session.placement.lanes)
        losses = measure_loss(engine, loader, chunks).summary()
        if not math.isfinite(losses["loss"]):
            raise UserError(
                f"the loss of {session.path} is not finite, so it has probably diverged. Use an "
                "earlier checkpoint, or --bf16 in the place of --fp16."
            )
        started = time.perf_counter()
        text = translate_split(task, Translator(task, engine), split)
        speed = len(split) / (time.perf_counter() - started)
    if not session.team.is_leader:
        return

    scores = {key: losses[key] for key in ("loss", "nll_loss", "ppl")}
    scores["bleu"], signature = text.bleu(config.generation.sacrebleu_tokenizer)
    scores["chrf"] = text.chrf()
    if args.json:
        rest = {"signature": signature, "sentences": len(split), "sentences_per_second": speed}
        print(to_json({**scores, **rest}))
    else:
        print(
            f"{args.split} | {format_values(scores)} | {len(split)} sentences, {speed:.0f} a second"
        )
        print(f"BLEU signature: {signature}")
        print(f"Scored: {subject}")


def _decoding(config: Config) -> str:
    """As flags: the beam, the length penalty and limit, and whatever else is not the default."""
    always = ("beam", "lenpen", "max_len_a", "max_len_b")
    keys = {KEYS[f"generation.{name}"]: value for name, value in vars(config.generation).items()}
    return " ".join(
        f"{key.flags[0]} {shlex.quote(str(value))}"
        for key, value in keys.items()
        if key.field in always or value != key.default
    )
