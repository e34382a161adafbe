"""Every backend, with real processes, against the unsplit model. The checks are in scenarios.py."""

import sys
from contextlib import chdir

import pytest
from filelock import FileLock

from pipetrain.backends.native.launcher import run_ranks
from tests.backends.scenarios import FOR_ALL, FOR_NATIVE, PASSED, RANKS, run_scenarios

CASES = [
    *(("streams", name) for name in FOR_ALL),
    *(("native", name) for name in FOR_ALL | FOR_NATIVE),
    *(pytest.param("rpc", name, marks=pytest.mark.slow) for name in FOR_ALL),
]


@pytest.fixture
def outcomes(backend, request, tmp_path_factory):
    """Return the folder of a backend's outcomes. The first test to ask runs all selected scenarios.

    pytest-xdist's workers share the folder, so the backend's processes start only once.
    """
    base = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        base = base.parent
    folder = base / f"scenarios-{backend}"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            folder.mkdir()
            tests = [item for item in request.session.items if item.path == request.path]
            cases = [test.callspec.params for test in tests]
            names = [case["scenario"] for case in cases if case["backend"] == backend]
            if backend == "native":
                command = [sys.executable, "-m", run_scenarios.__module__, backend, str(folder)]
                with chdir(request.config.rootpath):
                    assert run_ranks([*command, *names], RANKS, timeout=120) == 0
            else:
                run_scenarios(backend, folder, *names)
    return folder


@pytest.mark.parametrize(("backend", "scenario"), CASES)
def test_scenario(backend, scenario, outcomes):
    files = sorted(outcomes.glob(f"{scenario}.*"))
    for file in files:
        if (outcome := file.read_text("utf-8")) != PASSED:
            pytest.fail(f"in rank {file.suffix[1:]}:\n{outcome}", pytrace=False)
    assert len(files) == (RANKS if backend == "native" else 1), "the run ended before this finished"
