"""What a terminal shows of a validation, and of a run that has ended."""

import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipetrain.checkpoints.folder import BEST, latest_checkpoint, stored_update
from pipetrain.checkpoints.progress import Progress
from pipetrain.schema import Config
from pipetrain.schema.metrics import LENGTH_RATIO, METRIC_OF_SCORE, format_score
from pipetrain.system.terminal import columns, fold_command, on_terminal

log = logging.getLogger(__name__)


def validation_line(values: Mapping[str, Any], progress: Progress) -> str:
    """Return the short form of a `valid` event."""
    keys = dict.fromkeys(["loss", progress.best_metric, *METRIC_OF_SCORE])
    scores = [f"{key} {format_score(key, values[key])}" for key in keys if key in values]
    if LENGTH_RATIO in values:
        scores.append(f"length {values[LENGTH_RATIO]:.2f}")
    is_best = (
        f"best_{progress.best_metric}" in values and progress.best_update == progress.num_updates
    )
    title = f"{values.get('subset', 'valid')}, update {progress.num_updates}"
    return f"{title}: {', '.join(scores)}{' (best)' if is_best else ''}"


def log_ending(config: Config, progress: Progress, reason: str) -> None:
    """Log why the run has ended and its best score. A terminal also gets the next commands."""
    done, best = f"done after update {progress.num_updates}: {reason}", _best_line(config, progress)
    if best:
        log.info(best, extra=on_terminal(""))
    note = ""
    if progress.best_update == 0:
        note = f"no update improved on the first weights, so {BEST} holds those"
    closing = "\n".join(filter(None, [done, best, note, _next_commands(config)]))
    log.info(done, extra=on_terminal(closing))
    if note:
        log.info(note, extra=on_terminal(""))


def _best_line(config: Config, progress: Progress) -> str:
    """Return the best score with its update and its checkpoint, or nothing if there is none."""
    if progress.best is None or not progress.best_metric:
        return ""
    line = f"best {progress.best_metric} {format_score(progress.best_metric, progress.best)}"
    if progress.best_update is not None:
        line += f" after update {progress.best_update}"
    best = Path(config.checkpoint.save_dir, BEST)
    is_saved = stored_update(best) == progress.best_update
    return f"{line}, in {_short_path(best)}" if is_saved else line


def _next_commands(config: Config) -> str:
    """Return the commands that use the finished run."""
    folder = Path(config.checkpoint.save_dir)
    commands = [["report", _short_path(folder)]]
    if latest_checkpoint(folder):
        translate = ["translate", "--path", _short_path(folder)]
        if corpora := config.data.corpora:
            target = corpora[0].get("target_lang") or config.data.target_lang
            translate += ["-t", target] if target else []
        if factory := config.model.origin.factory:
            translate += ["--model-factory", factory]
        commands.insert(0, translate)
    lines = (fold_command(["pipetrain", *words], columns(sys.stderr)) for words in commands)
    return "\n".join(["next:", *lines])


def _short_path(path: Path) -> str:
    """Return a path from the working folder, if it lies in that."""
    if path.is_absolute() and path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return f".{os.sep}{path}" if str(path).startswith("-") else str(path)
