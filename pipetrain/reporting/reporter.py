"""What a run tells its user: the console, train.log, metrics.jsonl and TensorBoard."""

import html
import json
import logging
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from pipetrain.checkpoints.progress import Progress
from pipetrain.reporting.board import Board
from pipetrain.reporting.lanes import Trace, Usage, by_name
from pipetrain.reporting.records import Records
from pipetrain.reporting.wandb_run import WandbRun
from pipetrain.runtime.clock import LaneReport
from pipetrain.schema import CommonConfig, Config
from pipetrain.system.environment import is_first_rank

log = logging.getLogger(__name__)

Example = tuple[str, str, str]
"""A source, its translation and its reference."""

_FORMATS = {"ppl": ".2f", "bleu": ".2f", "best_bleu": ".2f", "ups": ".2f", "lr": ".3g"}
_FORMATS |= {"wps": ".0f", "wpb": ".0f", "bsz": ".1f", "train_wall": ".0f", "wall": ".0f"}
_FORMATS |= {"num_updates": "d", "loss_scale": "g"}


def progress_bar(common: CommonConfig, title: str, total: int | None, done: int = 0) -> tqdm:
    """It shows only on a terminal."""
    hidden = None if common.log_format in (None, "tqdm") and is_first_rank() else True
    return tqdm(desc=title, total=total, initial=done, disable=hidden, leave=False, unit="")


def format_values(values: Mapping[str, Any]) -> str:
    return " | ".join(f"{key} {value:{_FORMATS.get(key, '.3f')}}" for key, value in values.items())


def to_json(values: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    return json.dumps(
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}
    )


class Reporter:
    """Says nothing; the processes that are not the leader have this one."""

    def event(self, event: str, epoch: int, values: Mapping[str, Any]) -> None:
        pass

    def samples(self, samples: Sequence[Example], update: int, subset: str = "valid") -> None:
        pass

    def lanes(self, reports: Sequence[LaneReport], seconds: float, update: int) -> None:
        pass

    def bar(self, title: str, total: int, done: int) -> tqdm:
        return tqdm(disable=True)

    def sync(self) -> int:
        """Put everything on the disk, and return the length of metrics.jsonl."""
        return 0

    def saved(self) -> None:
        """A checkpoint has been written."""

    def close(self) -> None:
        pass


class FolderReporter(Reporter):
    def __init__(
        self, config: Config, progress: Progress, records: Records, config_text: str
    ) -> None:
        self._common, self._records, self._config_text = config.common, records, config_text
        self._log_samples = config.validation.eval_bleu_print_samples
        self._metrics = records.metrics.open("ab", buffering=0)
        self._metrics.truncate(min(progress.metrics_bytes, self._metrics.tell()))
        board = self._common.tensorboard_logdir or records.log.with_name("tensorboard")
        self._board = Board(Path(board), progress.num_updates + 1)
        self._wandb = None
        if self._common.wandb_project:
            self._wandb = WandbRun(config, progress.run)
        self._trace = Trace(records.trace)
        self._usage = {"train_inner": Usage(), "train": Usage()}
        self._usage_logged = False

    def event(self, event: str, epoch: int, values: Mapping[str, Any]) -> None:
        row = to_json({"event": event, "epoch": epoch, **values})
        self._append(f"{row}\n".encode())
        values = dict(values)
        name = values.pop("subset", event)
        scalars = {key: value for key, value in values.items() if key != "num_updates"}
        self._scalars(name, scalars, values["num_updates"])
        style = self._common.log_format
        if style == "json":
            log.info(row)
        elif style != "none" or event != "train_inner":
            label = {"train_inner": "", "train": " | summary", "valid": f" | {name}"}[event]
            log.info(f"epoch {epoch:03d}{label} | {format_values(values)}")
        if usage := self._usage.get(event):
            self._usage[event] = Usage()
            self._scalars(f"{event}_lanes", usage.scalars(), values["num_updates"])
            # Once early, since an epoch may take hours.
            if event == "train" or not (self._usage_logged or style == "none"):
                log.info(f"lanes: {usage}")
                self._usage_logged = True

    def lanes(self, reports: Sequence[LaneReport], seconds: float, update: int) -> None:
        lanes = by_name(reports)
        self._trace.add(lanes, update)
        for usage in self._usage.values():
            usage.add(lanes, seconds)

    def samples(self, samples: Sequence[Example], update: int, subset: str = "valid") -> None:
        text = "\n\n".join(
            f"  source       {source}\n  translation  {translation}\n  reference    {reference}"
            for source, translation, reference in samples
        )
        self._board.text(f"{subset}/samples", f"<pre>{html.escape(text)}</pre>", update)
        if self._log_samples:
            log.info(f"sample translations:\n{text}")

    def bar(self, title: str, total: int, done: int) -> tqdm:
        return progress_bar(self._common, title, total, done)

    def sync(self) -> int:
        os.fsync(self._metrics.fileno())
        return os.fstat(self._metrics.fileno()).st_size

    def saved(self) -> None:
        self._records.write_config(self._config_text)

    def close(self) -> None:
        self._metrics.close()
        self._trace.write()
        if self._wandb:
            self._wandb.close()

    def _scalars(self, group: str, values: dict[str, float], update: int) -> None:
        self._board.scalars({f"{group}/{key}": value for key, value in values.items()}, update)
        if self._wandb:
            self._wandb.scalars(group, values, update)

    def _append(self, row: bytes) -> None:
        """All of the row or none of it."""
        length = os.fstat(self._metrics.fileno()).st_size
        try:
            while row:
                row = row[self._metrics.write(row) :]
        except OSError as error:
            self._metrics.truncate(length)
            error.filename = str(self._records.metrics)
            raise
