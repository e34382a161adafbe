"""Paths that a user has typed, which may start with `~`."""

from pathlib import Path


def expand_home(text: str) -> Path:
    """Return the path with `~` expanded. As in a shell, `~name` stays if no user has that name."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        return Path(text)
