"""The settings that may leave the machine."""

from typing import Any

from pipetrain.schema.keys import KEYS, nest
from pipetrain.schema.sections import Config


def public_settings(config: Config) -> dict[str, dict[str, Any]]:
    """Return the numbers, switches and choices, by section.

    Any free text may hold a path, or the value of an environment variable.
    """
    public = [key for key in KEYS.values() if key.kind in (bool, int, float) or key.choices]
    return nest({key.name: getattr(getattr(config, key.section), key.field) for key in public})
