"""A run's numbers in Weights & Biases."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipetrain.extras import import_extra
from pipetrain.schema import Config

log = logging.getLogger(__name__)


class WandbRun:
    """They are in metrics.jsonl too, so a failure here is only a warning."""

    def __init__(self, config: Config, run: str) -> None:
        """With the same `run`, a resumed run goes on in the same charts."""
        self._run: Any = None
        folder = Path(config.checkpoint.save_dir).absolute()
        with self._trying():
            wandb = import_extra("wandb", "wandb")
            self._run = wandb.init(
                project=config.common.wandb_project,
                id=run,
                resume="allow",
                name=os.environ.get("WANDB_NAME", folder.name),
                dir=os.environ.get("WANDB_DIR", folder),
                config=asdict(config),
                allow_val_change=True,
                settings=wandb.Settings(console="off"),
            )
            # Its own step may never go back, as the update does after a kill.
            self._run.define_metric("*", step_metric="num_updates")

    def scalars(self, values: dict[str, float], update: int) -> None:
        if self._run:
            with self._trying():
                self._run.log({**values, "num_updates": update})

    def close(self) -> None:
        if self._run:
            with self._trying():
                self._run.finish()

    @contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning(f"going on without --wandb-project: {error}")
            self._run = None
