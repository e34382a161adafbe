"""Training commands in the background, for tests that signal or kill their processes."""

import os
import signal
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.toy import TOY

PATIENCE = 300
"""Seconds for what has no limit of its own, on a machine that is busy with other tests."""

SMOOTH = [*TOY, "--activation-fn", "gelu"]
"""At ReLU's corner, a difference in rounding would become one in the gradient."""


class Running:
    """A command in the background, with its output in a log."""

    def __init__(self, command, log, **options):
        self._log, self._seen = log, set()
        with log.open("wb") as file:
            self.process = psutil.Popen(
                list(map(str, command)), stdout=file, stderr=file, start_new_session=True, **options
            )

    @property
    def shown(self):
        return self._log.read_text(encoding="utf-8", errors="replace")

    def until(self, text, count=1):
        """Wait until the log has `text` this many times."""
        wait_for(lambda: self.shown.count(text) >= count or self.process.poll() is not None)
        assert self.shown.count(text) >= count, self.shown

    def workers(self):
        """Return the processes that the command has started, oldest first."""
        self._seen.update(self.process.children(recursive=True))
        return sorted(self.process.children(), key=lambda child: (child.create_time(), child.pid))

    def status(self, within=PATIENCE):
        """Wait for the command to end, and return its exit status."""
        with suppress(psutil.TimeoutExpired):
            self.process.wait(within)
        assert self.process.poll() is not None, self.shown
        return self.process.returncode

    def assert_all_ended(self):
        wait_for(lambda: not any(map(is_running, self._seen)), within=10)

    def kill_all(self):
        with suppress(psutil.NoSuchProcess):
            self.workers()
        for process in [self.process, *self._seen]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        self.process.wait()


@contextmanager
def running(command, cwd=None, env=None):
    """Run a command during the `with` block. It must leave no process or temporary file."""
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, **(env or {}), "TMPDIR": folder}
        run = Running(command, Path(folder, "log"), cwd=cwd, env=env)
        try:
            yield run
            run.assert_all_ended()
            assert not list(Path(folder).glob("pipetrain*"))
        finally:
            run.kill_all()


def wait_for(condition, within=PATIENCE, pause=0.02):
    deadline = time.monotonic() + within
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
