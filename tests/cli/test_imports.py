"""The commands that decode need nothing of the training package."""

import subprocess
import sys

CODE = """
import sys
from pipetrain.cli.main import main

run, data = sys.argv[1:]
text = ["--input", f"{data}/test.de"]
assert main(["translate", "--path", run, *text]) == 0
assert main(["score", "--path", run, *text, "--reference", f"{data}/test.en"]) == 0
assert main(["evaluate", data, "--path", run]) == 0
assert main(["generate", data, "--path", run]) == 0
assert "pipetrain.training" not in sys.modules
"""


def test_decoding_imports_nothing_of_training(toy_run, toy):
    done = subprocess.run(
        [sys.executable, "-c", CODE, toy_run, toy], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
