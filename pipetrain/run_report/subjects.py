"""Opening RUN_OR_MODEL: its checkpoint's header, and the files of the run that made it."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pipetrain.checkpoints.folder import latest_checkpoint, read_metadata
from pipetrain.checkpoints.format import Checkpoint
from pipetrain.config.compose import ConfigRequest
from pipetrain.data.text import refuse_unreadable
from pipetrain.data.tokenizers.interface import Vocabulary
from pipetrain.errors import UserError
from pipetrain.interop.huggingface.repository import HUB, is_huggingface
from pipetrain.loading.models import open_model, open_outline, resolve_checkpoint
from pipetrain.reporting.run_files import CONFIG, FILE_LIST, METRICS, run_file
from pipetrain.run_report.metrics_log import MetricsLog, Row, read_metrics_log
from pipetrain.schema import Config
from pipetrain.system.home import expand_home


@dataclass(frozen=True)
class Subject:
    """A run or a model. No weight has been read."""

    name: str
    """The argument as it was typed."""
    config: Config
    model: Checkpoint | None = None
    """What --path would take. None for a run that has saved nothing."""
    file: Path | None = None
    """The model's file, if it is one file."""
    latest: Checkpoint | None = None
    """The latest checkpoint of a run's folder, and otherwise `model`."""
    folder: Path | None = None
    """The folder of the run that made the model, if the model is still there."""
    metrics_log: MetricsLog = field(default_factory=MetricsLog)
    outline_vocabulary: Vocabulary | None = None
    """A Hugging Face model's sizes. Its tokenizer gives none until it has been told languages."""

    @property
    def is_huggingface(self) -> bool:
        """Whether the model is in Hugging Face's format, and so has no record of its training."""
        return self.model is not None and self.file is None

    @property
    def is_fairseq(self) -> bool:
        """Whether the model is a file that fairseq wrote."""
        return bool(self.model and self.model.is_from_fairseq and not self.model.progress.averaged)

    def validations(self) -> dict[str, list[Row]]:
        """Return the logged rows of each validation set."""
        stored = self.latest.progress.last_validation if self.latest else []
        subsets = [scores.subset for scores in stored] or self.config.data.valid_subsets
        return self.metrics_log.validations(subsets[0])

    def find_run_file(self, name: str) -> Path | None:
        """Return the run's file with this usual name, if it has one."""
        return self.folder and _find_run_file(self.folder, name)


def open_subject(name: str) -> Subject:
    """Open anything that --path takes, or the folder of a run that has saved nothing yet."""
    path = expand_home(name)
    with refuse_unreadable(path):
        is_folder = path.is_dir()
        latest = latest_checkpoint(path) if is_folder else None
        if is_folder and not latest and not is_huggingface(name) and (run := _open_unsaved(name)):
            return run
        if is_folder and not latest and any(path.glob(f"*/{FILE_LIST}")):
            raise UserError(f"{name} is no run, but its folders are. For all of them: {path}/*")
    resolved = resolve_checkpoint(name)
    model = open_model(resolved, with_weights=False)
    file = expand_home(resolved)
    if resolved.startswith(HUB) or file.is_dir():
        _, vocabulary = open_outline(resolved)
        return Subject(name, model.config, model, latest=model, outline_vocabulary=vocabulary)
    if latest:
        last = model if latest == file else open_model(latest)
        return Subject(name, last.config, model, file, last, path, _read_run_metrics(path))
    if not _lies_in_its_run(model, file):
        return Subject(name, model.config, model, file, model)
    metrics_log = _read_run_metrics(file.parent).until(model.progress.num_updates)
    return Subject(name, model.config, model, file, model, file.parent, metrics_log)


def short_labels(names: Sequence[str]) -> list[str]:
    """Name each subject by as few of its path's last parts as tell it from the others."""
    paths = [_path_parts(name) for name in names]
    labels = []
    for name, parts in zip(names, paths, strict=True):
        count = 2 if expand_home(name).is_file() and parts[-1].startswith("checkpoint") else 1
        others = [other for other in paths if other != parts]
        while any(other[-count:] == parts[-count:] for other in others):
            count += 1
        labels.append("/".join(parts[-count:]))
    seen: Counter[str] = Counter()
    numbered = []
    for label in labels:
        seen[label] += 1
        numbered.append(label if seen[label] == 1 else f"{label} ({seen[label]})")
    return numbered


def _path_parts(name: str) -> list[str]:
    """Split a name into the parts of its absolute path. A name on the hub is one part."""
    if name.startswith(HUB):
        return [name]
    return os.path.abspath(expand_home(name)).split("/")  # noqa: PTH100 (a link keeps its name)


def _open_unsaved(name: str) -> Subject | None:
    """Return the run in a folder without checkpoints, or None if no run has begun there."""
    folder = expand_home(name)
    config_file = _find_run_file(folder, CONFIG)
    if not config_file or not ((folder / FILE_LIST).exists() or (folder / METRICS).exists()):
        return None
    config = ConfigRequest.read(str(config_file)).draft()
    return Subject(name, config, folder=folder, metrics_log=_read_run_metrics(folder))


def _lies_in_its_run(model: Checkpoint, file: Path) -> bool:
    """Return whether the run in a checkpoint's folder is the one that saved it."""
    latest = latest_checkpoint(file.parent)
    if not latest or model.progress.averaged or model.is_from_fairseq:
        return False
    return read_metadata(latest, "progress").get("run", "") == model.progress.run


def _read_run_metrics(folder: Path) -> MetricsLog:
    metrics = _find_run_file(folder, METRICS)
    return read_metrics_log(metrics) if metrics else MetricsLog()


def _find_run_file(folder: Path, name: str) -> Path | None:
    """Return one of a run's files. A copy of the run may lack the hidden list that names them."""
    return next(filter(Path.is_file, [run_file(folder, name), folder / name]), None)
