"""The two ways a command fails."""

import difflib
import errno
from collections.abc import Iterable

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class UserError(ValueError):
    """A wrong flag, config or input: exit status 2, the message, no traceback.

    The message says what was found, what was expected and what to do.
    """


class RunError(RuntimeError):
    """A failure while running whose cause the message gives in full: exit status 1."""


def explain(error: Exception) -> str | None:
    """The message for a user. None for a bug, which needs its traceback."""
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        advice = ". Make room, then run the same command again." * (error.errno in NO_ROOM)
        return f"{where}{error.strerror or error}{advice if where else ''}"
    return str(error) if isinstance(error, UserError | RunError) else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing when no known name is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
