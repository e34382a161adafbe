"""`pipetrain train`."""

import argparse

from pipetrain.config import to_yaml
from pipetrain.schema import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Every flag of this command is a key of the config."""


def run(args: argparse.Namespace, config: Config) -> int:
    from pipetrain.backends import launched_ranks
    from pipetrain.training.places import place_stages
    from pipetrain.training.run import train

    placement = place_stages(config)
    if placement.backend == "native" and not launched_ranks():
        from pipetrain.backends.native import launch

        ranks = placement.lanes * config.pipeline.data_parallel
        return launch(args.argv, ranks, config.pipeline.timeout)
    return train(config, placement, to_yaml)
