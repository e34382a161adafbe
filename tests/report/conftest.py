import pytest

from tests.command import in_process
from tests.toy import TOY


@pytest.fixture(scope="session")
def split_run(toy, tmp_path_factory):
    """Return a short run on two lanes with two validation sets. Leave it unchanged."""
    folder = tmp_path_factory.mktemp("split") / "run"
    flags = ["--pipeline-devices", "0,1", "--pipeline-chunks", 2, "--max-epoch", 2, "--eval-bleu"]
    in_process("train", toy, *TOY, *flags, "--valid-subset", "valid,test", "--save-dir", folder)
    return folder
