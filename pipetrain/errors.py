"""The two ways a command fails."""

import difflib
import errno
from collections.abc import Iterable

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class UserError(ValueError):
    """A wrong flag, config or input: exit status 2, the message, no traceback.

    The message says what was found, what was expected and what to do.
    """


class RunError(RuntimeError):
    """A failure while running whose cause the message gives in full: exit status 1."""


def error_message(error: Exception) -> str | None:
    """Return the message for a user, or None for a bug, which needs its traceback."""
    if isinstance(error, OSError):
        if not error.filename:
            return str(error.strerror or error)
        advice = (
            ". Make room, then run the same command again."
            if error.errno in DISK_FULL_ERRNOS
            else ""
        )
        return f"{error.filename}: {error.strerror or error}{advice}"
    return str(error) if isinstance(error, UserError | RunError) else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence to append to an error, or nothing when no known name is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
