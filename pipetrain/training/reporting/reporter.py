"""What a run tells its user: the console, train.log, metrics.jsonl and TensorBoard."""

import html
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any

from tqdm import tqdm

from pipetrain.checkpoints.progress import Progress
from pipetrain.environment import is_first_rank
from pipetrain.runtime.clock import LaneReport
from pipetrain.schema import CommonConfig, Config
from pipetrain.training.reporting.lanes import Trace, Usage, by_name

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


@contextmanager
def held_log() -> Iterator[MemoryHandler]:
    """Keeps log lines until it has a file for them, so that a refused run writes none."""
    handler = MemoryHandler(capacity=1)
    logging.getLogger("pipetrain").addHandler(handler)
    try:
        yield handler
    finally:
        logging.getLogger("pipetrain").removeHandler(handler)
        if handler.target:
            handler.flush()
            handler.target.close()


class Reporter:
    """Says nothing; the processes that are not the leader have this one."""

    def event(self, event: str, epoch: int, values: Mapping[str, Any]) -> None:
        pass

    def samples(self, samples: Sequence[Example], update: int) -> None:
        pass

    def lanes(self, reports: Sequence[LaneReport], seconds: float, update: int) -> None:
        pass

    def bar(self, title: str, total: int, done: int) -> tqdm:
        return tqdm(disable=True)

    def sync(self) -> int:
        """Put everything on the disk, and return the length of metrics.jsonl."""
        return 0

    def close(self) -> None:
        pass


class FolderReporter(Reporter):
    def __init__(self, config: Config, progress: Progress, held: MemoryHandler) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder, self._common = Path(config.checkpoint.save_dir), config.common
        self._log_samples = config.validation.eval_bleu_print_samples
        file = logging.FileHandler(folder / "train.log", encoding="utf-8", errors="replace")
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        held.setTarget(file)
        self._metrics = (folder / "metrics.jsonl").open("ab", buffering=0)
        self._metrics.truncate(min(progress.metrics_bytes, self._metrics.tell()))
        board = Path(self._common.tensorboard_logdir or folder / "tensorboard").absolute()
        self._board = SummaryWriter(board, purge_step=progress.num_updates + 1, flush_secs=10)
        self._trace = Trace(folder / "trace.json")
        self._usage = {"train_inner": Usage(), "train": Usage()}
        self._usage_logged = False

    def event(self, event: str, epoch: int, values: Mapping[str, Any]) -> None:
        row = to_json({"event": event, "epoch": epoch, **values})
        self._metrics.write(f"{row}\n".encode())
        for key, value in values.items():
            if key != "num_updates":
                self._board.add_scalar(f"{event}/{key}", value, values["num_updates"])
        style = self._common.log_format
        if style == "json":
            log.info(row)
        elif style != "none" or event != "train_inner":
            label = {"train_inner": "", "train": " | summary", "valid": " | valid"}[event]
            log.info(f"epoch {epoch:03d}{label} | {format_values(values)}")
        if usage := self._usage.get(event):
            self._usage[event] = Usage()
            for key, value in usage.scalars().items():
                self._board.add_scalar(f"{event}_lanes/{key}", value, values["num_updates"])
            # Once early, since an epoch may take hours.
            if event == "train" or not (self._usage_logged or style == "none"):
                log.info(f"lanes: {usage}")
                self._usage_logged = True

    def lanes(self, reports: Sequence[LaneReport], seconds: float, update: int) -> None:
        lanes = by_name(reports)
        self._trace.add(lanes, update)
        for usage in self._usage.values():
            usage.add(lanes, seconds)

    def samples(self, samples: Sequence[Example], update: int) -> None:
        text = "\n\n".join(
            f"  source       {source}\n  translation  {translation}\n  reference    {reference}"
            for source, translation, reference in samples
        )
        self._board.add_text("valid/samples", f"<pre>{html.escape(text)}</pre>", update)
        if self._log_samples:
            log.info(f"sample translations:\n{text}")

    def bar(self, title: str, total: int, done: int) -> tqdm:
        return progress_bar(self._common, title, total, done)

    def sync(self) -> int:
        self._board.flush()
        os.fsync(self._metrics.fileno())
        return os.fstat(self._metrics.fileno()).st_size

    def close(self) -> None:
        self._metrics.close()
        self._board.close()
        self._trace.write()
