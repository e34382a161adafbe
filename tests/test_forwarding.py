"""How pytest reports the `gpu` tests that it hands to the simulator."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.simulator.building import Unavailable, build_shim

CONFTEST = """
from tests.simulator.forwarding import make_plugin

def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.pluginmanager.register(make_plugin())
"""
TESTS = """
import os, pytest, torch

def test_before():
    assert not torch.cuda.is_available()

@pytest.mark.gpu
def test_wrong():
    assert torch.ones(2, device="cuda").sum().item() == 3

@pytest.mark.gpu
def test_crash():
    os._exit(7)

@pytest.mark.gpu
def test_right():
    assert torch.cuda.device_count() == 4
"""


@pytest.fixture
def outcomes(tmp_path, pytestconfig):
    """Return a function that runs the tests above, and gives what each reported but a pass."""

    def run(**variables):
        (tmp_path / "conftest.py").write_text(CONFTEST)
        (tmp_path / "test_a.py").write_text(TESTS)
        (tmp_path / "test_b.py").write_text("def test_after(): pass")
        environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)} | variables
        command = [sys.executable, "-m", "pytest", "--junitxml", "report.xml"]
        subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        cases = ElementTree.parse(tmp_path / "report.xml").iter("testcase")
        return {case.get("name"): "".join(f"{e.tag}: {e.text}" for e in case) for case in cases}

    try:
        build_shim()
    except Unavailable as reason:
        pytest.skip(str(reason))
    return run


@pytest.mark.slow
def test_a_failure_and_a_crash_are_reported_and_later_tests_still_run(outcomes):
    found = outcomes()
    assert found.pop("test_wrong").startswith("failure") and "status 7" in found.pop("test_crash")
    assert found == {"test_before": "", "test_right": "", "test_after": ""}


def test_without_a_compiler_they_are_skipped_with_that_reason(outcomes, tmp_path):
    found = outcomes(PATH="", XDG_CACHE_HOME=str(tmp_path))
    assert found["test_right"].startswith("skipped") and "needs g++" in found["test_right"]
    assert found["test_before"] == found["test_after"] == ""
