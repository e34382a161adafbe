"""`pipetrain train`."""

import argparse
from pathlib import Path

from pipetrain.cli.ranks import launch_ranks
from pipetrain.config import to_yaml
from pipetrain.errors import RunError
from pipetrain.schema import Config
from pipetrain.system.environment import launched_world_size

MULTIRUN = ("-m", "--multirun")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "train once for each combination of key=a,b, in folders under --save-dir"
    parser.add_argument(*MULTIRUN, action="store_true", help=meaning)


def run(args: argparse.Namespace, config: Config) -> int:
    """Train in this process, or launch the ranks that do. Return the exit status."""
    from pipetrain.backends.selection import place_training
    from pipetrain.models.task import check_balance
    from pipetrain.reporting.run_log import append_failure
    from pipetrain.training.run import TrainCommand, train

    settings, is_rank = args.settings, bool(launched_world_size())
    placement = place_training(config)
    if not is_rank:  # Ranks meet first, so that all of them learn of an error.
        if not config.checkpoint.finetune_from_model:  # A base model decides the blocks.
            check_balance(config, len(placement.places))
        if settings.problem:
            raise settings.problem
    if placement.needs_launch:
        args.argv[1:1] = settings.placement_overrides
        try:
            return launch_ranks(args, config, placement)
        except RunError as error:  # A rank that was killed cannot say so itself.
            append_failure(Path(config.checkpoint.save_dir), error)
            raise
    command = TrainCommand(config, args.given, settings.as_fairseq, settings.announce, to_yaml)
    return train(command, placement, args.notes)
