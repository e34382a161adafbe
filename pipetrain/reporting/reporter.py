"""What a run tells its user: the console, train.log, metrics.jsonl and TensorBoard."""

import html
import json
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipetrain.checkpoints.progress import Progress
from pipetrain.reporting.lane_usage import LaneUsage, Trace, name_lanes
from pipetrain.reporting.run_files import (
    CONFIG,
    METRICS,
    list_run_file,
    run_file_to_write,
    write_run_file,
)
from pipetrain.reporting.summary import validation_line
from pipetrain.reporting.tensorboard_events import TensorBoardWriter
from pipetrain.reporting.wandb_run import WandbRun
from pipetrain.reporting.worst_sentences import WorstSentences, write_worst_sentences
from pipetrain.runtime.clock import LaneReport
from pipetrain.schema import Config
from pipetrain.schema.metrics import DECIMALS
from pipetrain.system.terminal import on_terminal

log = logging.getLogger(__name__)

Example = tuple[str, str, str]
"""A source, its translation and its reference."""

_FORMATS = {f"{best}{key}": f".{DECIMALS[key]}f" for key in DECIMALS for best in ("", "best_")}
_FORMATS |= {"wps": ".0f", "wpb": ".0f", "bsz": ".1f", "train_wall": ".0f", "wall": ".0f"}
_FORMATS |= {"ups": ".2f", "lr": ".3g", "num_updates": "d", "loss_scale": "g"}


def format_values(values: Mapping[str, Any]) -> str:
    """Return metrics as the log shows them: `loss 4.210 | ppl 18.51`."""
    return " | ".join(f"{key} {value:{_FORMATS.get(key, '.3f')}}" for key, value in values.items())


def to_json(values: Mapping[str, Any]) -> str:
    """Return one line of JSON, with null for NaN and infinity."""
    return json.dumps(
        {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in values.items()
        }
    )


class Reporter:
    """A reporter that says nothing, for the processes that are not the leader."""

    def log_event(self, event: str, epoch: int, values: Mapping[str, Any]) -> None:
        """Report the metrics of a `train_inner`, `train` or `valid` event."""

    def log_samples(self, samples: Sequence[Example], update: int, subset: str = "valid") -> None:
        """Report some translations of a validation set."""

    def log_worst_sentences(self, find: Callable[[], Sequence[WorstSentences]]) -> None:
        """Record what `find` returns, for a model that has just become the best."""

    def log_lanes(self, reports: Sequence[LaneReport], seconds: float, update: int) -> None:
        """Note what the lanes did in an update that took `seconds`."""

    def sync(self) -> int:
        """Put everything on the disk, and return the length of metrics.jsonl."""
        return 0

    def on_save(self) -> None:
        """Bring config.yaml up to date, after a checkpoint has been written."""

    def close(self) -> None:
        pass


class FolderReporter(Reporter):
    """The leader's reporter, which writes to the console, the run's folder and wandb."""

    def __init__(
        self, config: Config, progress: Progress, config_text: str, keep_all_metrics: bool
    ) -> None:
        """Unless `keep_all_metrics`, drop the rows that follow the checkpoint of `progress`."""
        self._common, self._config_text, self._progress = config.common, config_text, progress
        self._folder = Path(config.checkpoint.save_dir)
        self._prints_samples = config.validation.eval_bleu_print_samples
        self._metrics = run_file_to_write(self._folder, METRICS).open("ab", buffering=0)
        if not keep_all_metrics:
            self._metrics.truncate(min(progress.metrics_bytes, self._metrics.tell()))
        logdir = self._common.tensorboard_logdir or self._folder / "tensorboard"
        self._tensorboard = TensorBoardWriter(Path(logdir), progress.num_updates + 1)
        self._wandb = WandbRun(config, progress.run) if self._common.wandb_project else None
        self._trace = Trace(self._folder)
        self._usage = {"train_inner": LaneUsage(), "train": LaneUsage()}
        self._usage_logged = False

    def log_event(self, event: str, epoch: int, values: Mapping[str, Any]) -> None:
        row = to_json({"event": event, "epoch": epoch, **values})
        self._append_row(f"{row}\n".encode())
        short = on_terminal(validation_line(values, self._progress) if event == "valid" else "")
        values = dict(values)
        name = values.pop("subset", event)
        scalars = {key: value for key, value in values.items() if key != "num_updates"}
        self._plot(name, scalars, values["num_updates"])
        style = self._common.log_format
        if style == "json":
            log.info(row)
        elif style != "none" or event != "train_inner":
            label = {"train_inner": "", "train": " | summary", "valid": f" | {name}"}[event]
            log.info(f"epoch {epoch:03d}{label} | {format_values(values)}", extra=short)
        if usage := self._usage.get(event):
            self._usage[event] = LaneUsage()
            self._plot(f"{event}_lanes", usage.scalars(), values["num_updates"])
            # Once early, since an epoch may take hours.
            if event == "train" or not (self._usage_logged or style == "none"):
                log.info(f"lanes: {usage}", extra=on_terminal(""))
                self._usage_logged = True

    def log_lanes(self, reports: Sequence[LaneReport], seconds: float, update: int) -> None:
        lanes = name_lanes(reports)
        self._trace.add(lanes, update)
        for usage in self._usage.values():
            usage.add(lanes, seconds)

    def log_samples(self, samples: Sequence[Example], update: int, subset: str = "valid") -> None:
        text = "\n\n".join(
            f"  source       {source}\n  translation  {translation}\n  reference    {reference}"
            for source, translation, reference in samples
        )
        self._tensorboard.text(f"{subset}/samples", f"<pre>{html.escape(text)}</pre>", update)
        if self._prints_samples:
            log.info(f"sample translations:\n{text}")

    def log_worst_sentences(self, find: Callable[[], Sequence[WorstSentences]]) -> None:
        write_worst_sentences(self._folder, find())

    def sync(self) -> int:
        os.fsync(self._metrics.fileno())
        return os.fstat(self._metrics.fileno()).st_size

    def on_save(self) -> None:
        write_run_file(self._folder, CONFIG, self._config_text)

    def close(self) -> None:
        self._metrics.close()
        self._trace.write()
        if self._wandb:
            self._wandb.close()

    def _plot(self, group: str, values: dict[str, float], update: int) -> None:
        """Send numbers to TensorBoard and wandb."""
        self._tensorboard.scalars(
            {f"{group}/{key}": value for key, value in values.items()}, update
        )
        if self._wandb:
            self._wandb.scalars(group, values, update)

    def _append_row(self, row: bytes) -> None:
        """Append a row to metrics.jsonl, whole or not at all."""
        length = os.fstat(self._metrics.fileno()).st_size
        if not length:
            list_run_file(Path(self._metrics.name), row)
        try:
            while row:
                row = row[self._metrics.write(row) :]
        except OSError as error:
            self._metrics.truncate(length)
            error.filename = str(self._metrics.name)
            raise
