"""`pipetrain average`."""

import argparse
import logging
from pathlib import Path

from pipetrain.schema import Config

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoints", nargs="+", metavar="CHECKPOINT", help="pipetrain's or fairseq's"
    )
    parser.add_argument("--output", required=True, metavar="FILE", help="the checkpoint to write")


def run(args: argparse.Namespace, config: Config) -> None:
    from pipetrain.training.average import average
    from pipetrain.training.checkpoint import write_checkpoint

    write_checkpoint(average(args.checkpoints), Path(args.output).expanduser())
    log.info(f"wrote the mean of {len(args.checkpoints)} checkpoints to {args.output}")
