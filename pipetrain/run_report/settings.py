"""The settings in which several runs differ."""

from collections.abc import Sequence
from typing import Any

from pipetrain.run_report.subjects import Subject
from pipetrain.schema import KEYS, Key, Tag
from pipetrain.schema.paths import hide_command, hide_path, map_text

Differences = dict[str, dict[int, Any]]
"""For each key, the value of each subject that records one, by the subject's index."""

# The first names the run. The others hold facts that pipetrain has noted, and nobody sets.
_LEFT_OUT = {"checkpoint.save_dir", "model.pretrained", "generation.training_text"}
_FROM_FAIRSEQ = {"data.source_lang", "data.target_lang", "optimization.label_smoothing"}


def differing_settings(subjects: Sequence[Subject]) -> Differences:
    """Return the keys for which the subjects record different values."""
    differences = {}
    for name, key in KEYS.items():
        values = {
            index: _value(subject, key)
            for index, subject in enumerate(subjects)
            if name not in _LEFT_OUT and _records(subject, key)
        }
        # A checkpoint that has left its run has stand-ins for the run's paths.
        comparable = [map_text(hide_path, value) for value in values.values()]
        if any(value != comparable[0] for value in comparable):
            differences[name] = values
    return differences


def _value(subject: Subject, key: Key) -> Any:
    """Return a key's value. A command is hidden as in a checkpoint, since reports are passed on."""
    value = key.get(subject.config)
    return hide_command(value) if key.has(Tag.COMMAND) else value


def _records(subject: Subject, key: Key) -> bool:
    """Return whether the value is the subject's own. Another tool's model has only some."""
    if subject.is_huggingface:
        return key.section in ("model", "generation")
    if subject.model and subject.model.is_from_fairseq:
        return key.section == "model" or key.name in _FROM_FAIRSEQ
    return True
