"""`pipetrain average`."""

import argparse
import logging
from pathlib import Path

from pipetrain.schema import Config

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoints",
        nargs="+",
        metavar="CHECKPOINT",
        help="pipetrain's, fairseq's or Hugging Face's",
    )
    parser.add_argument("--output", required=True, metavar="FILE", help="the checkpoint to write")


def run(args: argparse.Namespace, config: Config) -> None:
    from pipetrain.checkpoints.average import average
    from pipetrain.checkpoints.format import write_checkpoint
    from pipetrain.inference.opening import open_model

    mean = average([(name, open_model(name)) for name in args.checkpoints])
    write_checkpoint(mean, Path(args.output).expanduser())
    log.info(f"wrote the mean of {len(args.checkpoints)} checkpoints to {args.output}")
