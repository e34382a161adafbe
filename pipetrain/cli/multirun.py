"""`pipetrain train --multirun`: a run for each combination of values, and a table of results."""

import itertools
import json
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from pipetrain.cli import train
from pipetrain.cli.commands import COMMANDS
from pipetrain.cli.flags import FLAGS, is_override, override_key, parse_arguments
from pipetrain.config import to_yaml
from pipetrain.config.sweeps import MAX_RUNS, sweep_values
from pipetrain.errors import UserError
from pipetrain.reporting.run_files import METRICS, run_file
from pipetrain.schema import Config
from pipetrain.schema.metrics import METRIC_OF_SCORE, format_score
from pipetrain.system.environment import launched_world_size
from pipetrain.system.quiet import without_logging
from pipetrain.system.text_table import format_table

log = logging.getLogger(__name__)

_SCORES = ("loss", "ppl", *METRIC_OF_SCORE)
_LONGEST_NAME = 255


@dataclass(frozen=True)
class _SweepRun:
    """One run of a sweep, with the `values` that it has for the swept keys."""

    values: dict[str, str]
    arguments: list[str]
    config: Config


def multirun(argv: Sequence[str], run_command: Callable[[list[str]], int]) -> int:
    """Train each combination in turn, print a table, and return the exit status.

    A run that fails leaves the others to go on. A signal stops them all.
    """
    if launched_world_size() > 1:
        raise UserError(
            "--multirun starts its own runs, so it cannot run under torchrun or srun. "
            "Submit a job for each value."
        )
    runs = _expand_sweep([word for word in argv if word not in train.MULTIRUN])
    if "--print-config" in argv:
        print("---\n".join(to_yaml(run.config) for run in runs), end="")
        return 0
    statuses: list[int] = []
    for number, run in enumerate(runs, 1):
        log.info(f"run {number} of {len(runs)}, in {run.config.checkpoint.save_dir}")
        statuses.append(run_command(["train", *run.arguments]))
        if statuses[-1] > 128:
            break
    print(_results_table(runs, statuses))
    if statuses[-1] > 128 or set(statuses) == {2}:  # A signal came, or every run was refused.
        return statuses[-1]
    return 1 if any(statuses) else 0


def _expand_sweep(argv: list[str]) -> list[_SweepRun]:
    """Return a run for each combination of values, with all its flags checked."""
    sweeps, fixed = {}, []
    for before, word in zip(["", *argv], argv, strict=False):
        is_a_value = before in FLAGS and not FLAGS[before].is_switch
        values = sweep_values(word) if is_override(word) and not is_a_value else None
        name = override_key(word)
        if values and name in sweeps:
            raise UserError(f"{name} is swept twice. Put its values in one list.")
        if values:
            sweeps[name] = values
        else:
            fixed.append(word)
    if not sweeps:
        raise UserError("--multirun needs a key with several values, such as common.seed=1,2,3")
    if math.prod(map(len, sweeps.values())) > MAX_RUNS:
        raise UserError(f"this sweep has over {MAX_RUNS:,} runs, which is the limit.")
    for word in fixed:
        if is_override(word) and override_key(word) in sweeps:
            raise UserError(f"{word} would undo the sweep over that key. Keep one.")

    runs = []
    for combination in itertools.product(*sweeps.values()):
        chosen = dict(zip(sweeps, combination, strict=True))
        arguments = [*(f"{name}={value}" for name, value in chosen.items()), *fixed]
        config, name = _parse_quietly(arguments), _folder_name(chosen)
        folders = {"checkpoint.save_dir": config.checkpoint.save_dir}
        if config.common.tensorboard_logdir:
            folders["common.tensorboard_logdir"] = config.common.tensorboard_logdir
        arguments = [word for word in arguments if override_key(word) not in folders]
        arguments[:0] = [f"{key}={Path(folder, name)}" for key, folder in folders.items()]
        runs.append(_SweepRun(chosen, arguments, _parse_quietly(arguments)))
    return runs


def _parse_quietly(arguments: list[str]) -> Config:
    with without_logging():  # Each run says these things itself.
        return parse_arguments(COMMANDS["train"], train.add_arguments, arguments)[1]


def _folder_name(values: dict[str, str]) -> str:
    """Name a run's folder by its values, so that a wider sweep still finds its earlier runs."""
    name = ",".join(
        f"{key.rpartition('.')[2]}={quote(value, safe=',')}" for key, value in values.items()
    )
    if len(name) > _LONGEST_NAME:
        raise UserError(f"{name} is too long for a folder's name. Sweep over shorter values.")
    return name


def _results_table(runs: Sequence[_SweepRun], statuses: Sequence[int]) -> str:
    """Return a table with the values, best scores and folder of each run that was started."""
    results = [
        _best_scores(run.config) if s == 0 else {} for run, s in zip(runs, statuses, strict=False)
    ]
    scores = [key for key in _SCORES if any(key in result for result in results)]
    titles, rows = [*runs[0].values, "update", *scores, "folder"], []
    for run, status, result in zip(runs, statuses, results, strict=False):
        state = "stopped" if status > 128 else "failed" if status else "-"
        update = f"{result['num_updates']:.0f}" if result else state
        shown = [format_score(key, result[key]) if key in result else "-" for key in scores]
        rows.append([*run.values.values(), update, *shown, run.config.checkpoint.save_dir])
    return format_table(titles, "<" * len(titles), rows)


def _best_scores(config: Config) -> dict[str, float]:
    """Return the scores of the validation that found the run's best model."""
    best = f"best_{config.checkpoint.best_checkpoint_metric}"
    with run_file(Path(config.checkpoint.save_dir), METRICS).open("rb") as file:
        rows = [row for row in map(json.loads, file) if best in row]
    if not rows:
        return {}
    update = next(row["num_updates"] for row in rows if row[best] == rows[-1][best])
    sets = [row for row in rows if row["num_updates"] == update]
    keys = [
        key for key in ("num_updates", *_SCORES) if all(row.get(key) is not None for row in sets)
    ]
    return {key: sum(row[key] for row in sets) / len(sets) for key in keys}
