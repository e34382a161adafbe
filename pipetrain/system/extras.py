"""Importing what only some installations have."""

import importlib
from typing import Any

from pipetrain.errors import UserError


def import_extra(module: str, extra: str) -> Any:
    """Import an optional module, or tell the user which of pipetrain's extras installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise UserError(
            f"this needs {error.name}, which pipetrain's extra {extra} installs. Install it as "
            f'you did pipetrain. In a clone, that is: pip install ".[{extra}]"'
        ) from None
