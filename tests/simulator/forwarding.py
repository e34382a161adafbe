"""A pytest plugin that runs the `gpu` tests on the simulator where there is no GPU.

The simulator must be there before torch is, so such a test runs in a second pytest, which is
started once and waits for tests' names. Its reports are passed on as if the test had run here.
"""

import os
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe

import pytest
from _pytest.runner import runtestprotocol

from tests import simulator
from tests.simulator.building import Unavailable, simulated_environment

_CONNECTION_VARIABLE = "SIMULATED_GPU_PYTEST_CONNECTION"


def make_plugin():
    descriptor = os.environ.pop(_CONNECTION_VARIABLE, None)
    return Forwarder() if descriptor is None else Runner(Connection(int(descriptor)))


def _needs_the_simulator(item):
    if item is None or not item.get_closest_marker("gpu") or simulator.is_active():
        return False
    import torch  # Not before conftest.py has set its environment.

    return not torch.cuda.is_available()


class Forwarder:
    """The side of the pytest that the user started."""

    def __init__(self):
        self._process = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not _needs_the_simulator(item):
            return None
        if self._process is None:
            try:
                self._start(item.session)
            except Unavailable as reason:
                item.add_marker(pytest.mark.skip(reason=f"there is no GPU, and {reason}"))
                return None

        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self._run(item, nextitem):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        item.session._setupstate.teardown_exact(nextitem)  # What the test before left for this one.
        return True

    def pytest_sessionfinish(self):
        if self._process is not None:
            self._stop()

    def _start(self, session):
        environment, config = simulated_environment(), session.config
        files = sorted({str(item.path) for item in session.items if item.get_closest_marker("gpu")})
        options = ["-p", "no:cacheprovider", f"--tb={config.option.tbstyle}", "--numprocesses=0"]
        self._connection, other_end = Pipe()
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        with other_end:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "pytest", *options, *files],
                cwd=config.rootpath,
                env=environment | {_CONNECTION_VARIABLE: str(other_end.fileno())},
                pass_fds=[other_end.fileno()],
                stdout=self._output,
                stderr=subprocess.STDOUT,
            )

    def _run(self, item, nextitem):
        try:
            self._connection.send((item.nodeid, _needs_the_simulator(nextitem) and nextitem.nodeid))
            reports = self._connection.recv()
        except (EOFError, ConnectionError):
            return [
                pytest.TestReport(item.nodeid, item.location, {}, "failed", self._stop(), "call")
            ]
        restore = item.config.hook.pytest_report_from_serializable
        return [restore(config=item.config, data=report) for report in reports]

    def _stop(self):
        """End the other pytest, and return how it ended and what it printed."""
        self._connection.close()
        status, self._process = self._process.wait(), None
        with self._output:
            self._output.seek(0)
            return f"pytest on the simulator ended with status {status}:\n{self._output.read()}"


class Runner:
    """The side of the pytest on the simulator."""

    def __init__(self, connection):
        self._connection = connection

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if session.testsfailed:
            raise session.Interrupted("a file could not be collected")
        items, config = {item.nodeid: item for item in session.items}, session.config
        while True:
            try:
                name, next_name = self._connection.recv()
            except EOFError:
                return True
            # The next test decides which fixtures stay. The session's always do.
            reports = runtestprotocol(
                items[name], log=False, nextitem=items.get(next_name, session)
            )
            serialize = config.hook.pytest_report_to_serializable
            self._connection.send([serialize(config=config, report=report) for report in reports])
