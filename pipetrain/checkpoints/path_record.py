"""The file in a run's folder that holds the absolute paths which its checkpoints leave out."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipetrain.schema import KEYS, Tag, keys_with
from pipetrain.schema.paths import hide_command, hide_path, map_text
from pipetrain.system.atomic_files import replace_unchecked

_FILE_NAME = ".pipetrain-paths.json"


def hide_paths(config: dict[str, Any], progress: dict[str, Any]) -> dict[str, str]:
    """Replace absolute paths by stand-ins, in place, and return the path of each stand-in."""
    paths = {}

    def hide(text: str) -> str:
        if (stand_in := hide_path(text)) != text:
            paths[stand_in] = text
        return stand_in

    for key in (KEYS[name] for name in keys_with(Tag.PATH) - {"data.corpora"}):
        config[key.section][key.field] = map_text(hide, config[key.section][key.field])
    for key in (KEYS[name] for name in keys_with(Tag.COMMAND)):
        config[key.section][key.field] = hide_command(config[key.section][key.field])
    for corpus in config["data"]["corpora"] or ():
        # A prefix such as "/short " is text that decoding needs.
        corpus |= {name: map_text(hide, corpus[name]) for name in corpus.keys() - {"source_prefix"}}
    progress |= map_text(hide, progress)
    return paths


def reveal_paths(stored: Any, folder: Path) -> Any:
    """Put back the paths that `folder` has a record of."""
    paths = _read_record(folder)
    return map_text(lambda text: paths.get(text, text), stored)


def record_paths(paths: dict[str, str], folder: Path) -> None:
    """Add these stand-ins and their paths to the record in `folder`."""
    known = _read_record(folder)
    if not paths.keys() <= known.keys():
        with replace_unchecked(folder / _FILE_NAME) as file:
            file.write_text(json.dumps(known | paths, indent=2), encoding="utf-8")


def _read_record(folder: Path) -> dict[str, str]:
    """Return the recorded path of each stand-in. A missing or damaged record has none."""
    with suppress(OSError, ValueError, TypeError):
        record = dict(json.loads((folder / _FILE_NAME).read_bytes()))
        return {stand_in: path for stand_in, path in record.items() if hide_path(path) == stand_in}
    return {}
