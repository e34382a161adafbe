"""Every backend, with real processes, against the unsplit model. The checks are in scenarios.py."""

import json
import sys

import pytest

from pipetrain.backends.native.launcher import run_ranks
from tests.backends.scenarios import FOR_ALL, FOR_NATIVE, RANKS, run_scenarios


@pytest.mark.parametrize(
    "backend", ["streams", "native", pytest.param("rpc", marks=pytest.mark.slow)]
)
def test_every_scenario_passes(backend, tmp_path, monkeypatch, pytestconfig):
    report, wanted = tmp_path / "outcomes.json", FOR_ALL
    if backend == "native":
        monkeypatch.chdir(pytestconfig.rootpath)
        command = [sys.executable, "-m", "tests.backends.scenarios", backend, str(report)]
        assert run_ranks(command, RANKS, timeout=120) == 0
        wanted = FOR_ALL + FOR_NATIVE
    else:
        run_scenarios(backend, report)
    outcomes = json.loads(report.read_text())
    assert list(outcomes) == [function.__name__ for function in wanted]
    failures = [f"{name}:\n{outcome}" for name, outcome in outcomes.items() if outcome != "passed"]
    assert not failures, "\n".join(failures)
