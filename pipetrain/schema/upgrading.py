"""Reading the settings that an earlier release stored, so that they keep their meaning."""

from typing import Any


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """Add the keys whose defaults would change a stored run. `settings` has dotted keys."""
    # A run stores every key of its release, so this one knew the average but not its warm-up.
    is_format_2 = "optimization.ema_update_freq" in settings
    if is_format_2 and settings.get("generation.use_ema") in (True, "true"):
        return {"optimization.ema_warmup": False} | settings
    return settings
