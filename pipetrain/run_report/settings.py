"""The settings in which several runs differ."""

from collections.abc import Sequence
from typing import Any

from pipetrain.run_report.sources import Source
from pipetrain.schema import KEYS, Key, Tag
from pipetrain.schema.paths import hide_command, hide_path, map_text

Differences = dict[str, dict[int, Any]]
"""For each key, the value of each source that records one, by the source's index."""

# The first names the run. The others hold facts that pipetrain has noted, and nobody sets.
_LEFT_OUT = {"checkpoint.save_dir", "model.pretrained", "generation.training_text"}
_FROM_FAIRSEQ = {"data.source_lang", "data.target_lang", "optimization.label_smoothing"}


def differing_settings(sources: Sequence[Source]) -> Differences:
    """Return the keys for which the sources record different values."""
    differences = {}
    for name, key in KEYS.items():
        values = {
            index: _value(source, key)
            for index, source in enumerate(sources)
            if name not in _LEFT_OUT and _records(source, key)
        }
        # A checkpoint that has left its run has stand-ins for the run's paths.
        comparable = [map_text(hide_path, value) for value in values.values()]
        if any(value != comparable[0] for value in comparable):
            differences[name] = values
    return differences


def _value(source: Source, key: Key) -> Any:
    """Return a key's value. A command is hidden as in a checkpoint, since reports are passed on."""
    value = key.get(source.config)
    return hide_command(value) if key.has(Tag.COMMAND) else value


def _records(source: Source, key: Key) -> bool:
    """Return whether the value is the source's own. Another tool's model has only some."""
    if source.is_huggingface:
        return key.section in ("model", "generation")
    if source.model and source.model.is_from_fairseq:
        return key.section == "model" or key.name in _FROM_FAIRSEQ
    return True
