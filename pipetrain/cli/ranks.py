"""Running a command again in each rank of the native backend."""

import argparse
from typing import TYPE_CHECKING

from pipetrain.schema import Config

if TYPE_CHECKING:
    from pipetrain.backends.selection import Placement


def launch_ranks(
    args: argparse.Namespace, config: Config, placement: "Placement", with_input: bool = False
) -> int:
    """Run this command once for each lane and replica, and return the exit status.

    With `with_input`, the first rank gets standard input.
    """
    from pipetrain.backends.native import launch

    ranks = placement.lanes * config.pipeline.data_parallel
    return launch(args.argv, ranks, config.pipeline.timeout, with_input)
