"""Fitting text to a terminal's width, and what a log record shows there."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from wcwidth import width, wrap

SHORT_FORM = "short_form"
"""The attribute of a log record that has its text for a terminal."""
_USUAL_COLUMNS, _FEWEST_COLUMNS = 80, 20


def on_terminal(text: str) -> dict[str, str]:
    """Return the `extra` of a log record that a terminal shows as `text`, or not at all if empty.

    Files and pipes get the record's own message.
    """
    return {SHORT_FORM: text}


def columns(stream: TextIO) -> int:
    """Return the width of the terminal that `stream` writes to."""
    with suppress(OSError, ValueError):
        return max(os.get_terminal_size(stream.fileno()).columns or _USUAL_COLUMNS, _FEWEST_COLUMNS)
    return _USUAL_COLUMNS


def fold(text: str, stream: TextIO) -> str:
    """Break the lines that are too long for a terminal, and indent their rest. Files keep them."""
    if not stream.isatty():
        return text
    limit, lines = columns(stream), []
    for line in text.split("\n"):
        if width(line) <= limit:
            lines.append(line)
            continue
        margin = " " * min(len(line) - len(line.lstrip()) + 2, limit // 2)
        # Only a space ends a line, so that a path or a flag stays whole if it fits.
        lines += wrap(
            line, limit, subsequent_indent=margin, break_on_hyphens=False, line_break="ascii"
        )
    return "\n".join(lines)


def fold_command(words: Sequence[str], limit: int) -> str:
    """Return a shell command in indented lines of at most `limit` columns, which can be pasted."""
    room, lines = limit - 2, [" "]  # A line that goes on ends in a space and a backslash.
    for word in words:
        if width(f"{lines[-1]} {shlex.quote(word)}") > room and lines[-1].strip():
            lines[-1:] = [f"{lines[-1]} \\", "   "]
        lines[-1] += " "
        while width(lines[-1] + shlex.quote(word)) > room:  # The shell joins the pieces again.
            fits = (
                n for n in range(room, 0, -1) if width(lines[-1] + shlex.quote(word[:n])) <= room
            )
            end = next(fits, 1)
            lines[-1:], word = [f"{lines[-1]}{shlex.quote(word[:end])}\\", ""], word[end:]
        lines[-1] += shlex.quote(word)
    return "\n".join(lines)
