import pytest

from tests.command import in_process
from tests.toy import TOY


@pytest.fixture
def train(toy, tmp_path):
    """Trains the toy model in `tmp_path / name`, and returns the log."""

    def run(*flags, name="run", data=toy, status=0):
        flags = [*TOY, "--save-dir", tmp_path / name, *flags]
        return in_process("train", data, *flags, status=status).stderr

    return run
