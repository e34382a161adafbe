"""A user's own model in the launcher."""

from typing import Any

custom_blocks: Any = None
RerunDecoder: Any = None
