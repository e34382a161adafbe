"""A run's numbers in Weights & Biases. Nothing that is sent names a path, a host or a variable."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipetrain.schema import Config
from pipetrain.schema.keys import public_settings
from pipetrain.system.extras import import_extra

log = logging.getLogger(__name__)

# By default wandb also sends the command line, folders, host, git state, packages and disks.
_NUMBERS_ONLY = {
    "console": "off",
    "host": "",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
# A worker's name within a lane's, such as node3 in busy/node3/cuda:0.
_WORKER = re.compile(r"(?<=[/ ])[\w-]+(?=/(cpu|cuda):)")
_USUAL_GROUP = re.compile(r"train(_inner)?(_lanes)?|(valid|dev|test)\d*")


class WandbRun:
    """Sends metrics to wandb. A failure only warns, since metrics.jsonl has them too."""

    def __init__(self, config: Config, run_id: str) -> None:
        """Start the run, or go on in the charts of an earlier one with the same `run_id`."""
        self._run: Any = None
        self._aliases: dict[str, dict[str, str]] = {"valid": {}, "worker": {}}
        folder = Path(config.checkpoint.save_dir).absolute()
        with self._disable_on_error():
            wandb = import_extra("wandb", "wandb")
            self._run = wandb.init(
                project=config.common.wandb_project,
                id=run_id,
                resume="allow",
                dir=os.environ.get("WANDB_DIR", folder),
                config=public_settings(config),
                allow_val_change=True,
                settings=wandb.Settings(**_NUMBERS_ONLY),
            )
            # wandb's own step may never go back, as the update does after a kill.
            self._run.define_metric("*", step_metric="num_updates")

    def scalars(self, group: str, values: dict[str, float], update: int) -> None:
        """Send numbers, with aliases for workers and for sets named after folders or files."""
        if not _USUAL_GROUP.fullmatch(group):
            group = self._alias("valid", group)
        named = {
            f"{group}/{_WORKER.sub(lambda name: self._alias('worker', name[0]), key)}": value
            for key, value in values.items()
        }
        if self._run:
            with self._disable_on_error():
                self._run.log({**named, "num_updates": update})

    def _alias(self, kind: str, name: str) -> str:
        """Return a stable name such as valid_2, which gives nothing away."""
        aliases = self._aliases[kind]
        return aliases.setdefault(name, f"{kind}_{len(aliases) + 1}")

    def close(self) -> None:
        if self._run:
            with self._disable_on_error():
                self._run.finish()

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        """Turn an error in the block into a warning, and send nothing more."""
        try:
            yield
        except Exception as error:
            log.warning(f"going on without --wandb-project: {error}")
            self._run = None
