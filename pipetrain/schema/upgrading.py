"""Upgrading the settings that an earlier release stored. No other code knows their formats."""

from typing import Any

from pipetrain.schema.keys import flatten, nest
from pipetrain.schema.rules import config_from_dict
from pipetrain.schema.sections import Config


def read_stored_config(tree: Any) -> Config:
    """Return today's Config for the `{section: {field: value}}` that any release stored."""
    return config_from_dict(nest(upgrade_settings(flatten(tree))))


def upgrade_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Fill in the keys that a stored run lacks, where today's default would change that run.

    `settings` has dotted keys, from a checkpoint or from a run's config.yaml. A run stores every
    key of its release, so the keys that are present tell which release that was.
    """
    had_ema = "optimization.ema_update_freq" in settings
    if had_ema and settings.get("generation.use_ema") in (True, "true"):
        return {"optimization.ema_warmup": False} | settings
    return settings
