"""Paths that a user has typed, which may start with `~`."""

import os
from pathlib import Path


def expand_home(path: str | Path) -> Path:
    """Return the path with `~` expanded. As in a shell, `~name` stays if no user has that name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for such a name)
