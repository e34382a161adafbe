import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from tests import simulator
from tests.command import in_process
from tests.simulator import forwarding
from tests.toy import TOY, write_toy

# Threads that spin while they wait make tests many times slower when several run at once.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# A shell starts its background jobs with Ctrl-C ignored, and tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference_data():
    """Return the folder of third-party corpora and fairseq outputs, which we may not ship."""
    folder = os.environ.get("PIPETRAIN_REFERENCE_DATA")
    if not folder:
        pytest.skip("PIPETRAIN_REFERENCE_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keep the tests out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIPETRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def float64():
    """Make float64 torch's default type for one test."""
    import torch  # OpenMP reads OMP_WAIT_POLICY when torch is imported.

    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """Return a folder with the toy corpus."""
    return write_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def toy_run(toy, tmp_path_factory):
    """Return the folder of a finished run that gets some sentences right. Leave it unchanged."""
    folder = tmp_path_factory.mktemp("toy_run")
    flags = ["--max-epoch", 12, "--dropout", 0, "--validate-interval", 12, "--eval-bleu"]
    in_process("train", toy, *TOY, *flags, "--keep-last-epochs", 3, "--save-dir", folder)
    return folder


@pytest.fixture
def train(toy, tmp_path):
    """Return a function that trains the toy model in `tmp_path / name` and returns the log."""

    def run(*flags, name="run", data=toy, status=0):
        flags = [*TOY, "--save-dir", tmp_path / name, *flags]
        return in_process("train", data, *flags, status=status).stderr

    return run


def pytest_configure(config):
    config.addinivalue_line("markers", "real_gpu(reason): a `gpu` test that cannot be simulated")
    config.addinivalue_line("markers", "simulated: a `gpu` test that needs the simulator")
    config.pluginmanager.register(forwarding.make_plugin())


def pytest_runtest_setup(item):
    if (marker := item.get_closest_marker("real_gpu")) and simulator.is_active():
        pytest.skip(f"needs a real GPU: {marker.args[0]}")
    if item.get_closest_marker("simulated") and not simulator.is_active():
        pytest.skip("needs the simulated GPU")
