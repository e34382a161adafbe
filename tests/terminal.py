"""Running the real command line in a pseudo-terminal, and reading its screen."""

import fcntl
import os
import pty
import signal
import struct
import subprocess
import termios
from contextlib import suppress

import pyte

from tests.command import COMMAND


class Screen(pyte.Screen):
    """A screen that keeps all that was ever drawn, and notes what crossed its right edge."""

    def __init__(self, columns):
        super().__init__(columns, 400)
        self.drawn, self.wrapped = [], []

    def draw(self, data):
        row = self.cursor.y
        super().draw(data)
        self.drawn.append(data)
        if self.cursor.y != row:
            self.wrapped.append(data)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.display).rstrip()


def in_terminal(*args, columns=80, status=0, cwd=None, interrupt_at=None):
    """Return the screen after the command. Ctrl-C is sent when `interrupt_at` has been printed."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    environment = {name: value for name, value in os.environ.items() if name != "COLUMNS"}
    process = subprocess.Popen(
        [*COMMAND, *map(str, args)], stdout=theirs, stderr=theirs, cwd=cwd, env=environment
    )
    os.close(theirs)
    output = b""
    with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
        while block := terminal.read(1 << 16):
            output += block
            if interrupt_at and interrupt_at.encode() in output:
                process.send_signal(signal.SIGINT)
                interrupt_at = None
    screen = Screen(columns)
    pyte.ByteStream(screen).feed(output)
    assert process.wait() == status, screen.text
    return screen
