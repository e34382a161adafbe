"""`pipetrain evaluate`."""

import argparse
import logging
import time

from pipetrain.cli.commands import add_model_argument
from pipetrain.schema import Config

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


def run(args: argparse.Namespace, config: Config) -> None:
    from pipetrain.data.corpus import open_corpus
    from pipetrain.data.report import report
    from pipetrain.training.inference import inference_config, loaded
    from pipetrain.training.loader import Loader
    from pipetrain.training.models import check_dictionaries, open_model
    from pipetrain.training.reporting import format_values, to_json
    from pipetrain.training.task import Task
    from pipetrain.training.validation import measure_loss, translate_split

    checkpoint = open_model(args.path)
    config = inference_config(config, args.given, checkpoint, args.path)
    if not config.data.path and checkpoint.codec:
        config.data.path = checkpoint.config.data.path
        log.info(f"DATA is {config.data.path}, as in training")
    corpus = open_corpus(config.data, [args.split], checkpoint.codec)
    if not checkpoint.codec:
        check_dictionaries(checkpoint, corpus.codec, args.path)
    report(corpus, "", config.model.max_source_positions, config.model.max_target_positions)

    task, split = Task(config, corpus.codec), corpus.splits[args.split]
    loader = Loader(split, config, training=False)
    with loaded(task, checkpoint) as engine:
        losses = measure_loss(engine, loader, chunks=1, replicas=1).summary()
        started = time.perf_counter()
        text = translate_split(task, task.translator(engine.modules()), split)
        speed = len(split) / (time.perf_counter() - started)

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
