import os
import platform
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from tests.command import PINNED_KERNELS, in_process
from tests.toy import TOY, write_toy

# Threads that spin while they wait make tests many times slower when several run at once.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# The same kernels on every x86 CPU, so that a seeded test rounds alike wherever it runs.
if platform.machine() == "x86_64":
    os.environ.update(PINNED_KERNELS | os.environ)

# A shell starts its background jobs with Ctrl-C ignored, and tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference_data():
    """The folder of third-party corpora and fairseq outputs, which the project may not ship."""
    folder = os.environ.get("PIPETRAIN_REFERENCE_DATA")
    if not folder:
        pytest.skip("PIPETRAIN_REFERENCE_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIPETRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def float64():
    import torch  # Only after the kernels are pinned.

    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def toy_run(toy, tmp_path_factory):
    """The folder of a finished run whose model gets some sentences right. Leave it unchanged."""
    folder = tmp_path_factory.mktemp("toy_run")
    flags = ["--max-epoch", 12, "--dropout", 0, "--validate-interval", 12, "--eval-bleu"]
    in_process("train", toy, *TOY, *flags, "--keep-last-epochs", 3, "--save-dir", folder)
    return folder


@pytest.fixture
def train(toy, tmp_path):
    """Trains the toy model in `tmp_path / name`, and returns the log."""

    def run(*flags, name="run", data=toy, status=0):
        flags = [*TOY, "--save-dir", tmp_path / name, *flags]
        return in_process("train", data, *flags, status=status).stderr

    return run


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
