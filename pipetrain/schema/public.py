"""The settings that may leave the machine."""

from typing import Any

from pipetrain.schema.keys import KEYS, nest
from pipetrain.schema.sections import Config


def public_settings(config: Config) -> dict[str, dict[str, Any]]:
    """Return the numbers, switches and choices, by section."""
    return nest({key.name: key.get(config) for key in KEYS.values() if key.is_public})
