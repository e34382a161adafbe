"""Training and decoding with small stacks, and wherever the kernels cannot or may not run."""

import os
import subprocess
import sys

import pytest

from tests.command import metrics
from tests.toy import TOY

FLAGS = [
    *("--optimizer", "adam", "--max-update", 2, "--eval-bleu", "--batch-size", 72),
    *("--activation-fn", "gelu", "--attention-dropout", 0.1, "--activation-dropout", 0.1),
    *("--encoder-embed-dim", 64, "--decoder-embed-dim", 64, "--encoder-ffn-embed-dim", 128),
]
RESTRICTIONS = {
    "small stacks": "import threading; threading.stack_size(128 << 10)",
    # This is prctl's PR_SET_MDWE, which Linux has since 6.3.
    "no executable memory": "import ctypes; ctypes.CDLL(None).prctl(65, 1, 0, 0, 0) and exit(77)",
    "no llvmlite": "import sys; sys.modules['llvmlite'] = None",
    "references": "import os; os.environ['PIPETRAIN_KERNELS'] = '0'",
}
SCRIPT = """
import sys
from pipetrain.cli.main import main
status = main()
print("llvmlite:", "llvmlite.binding" in sys.modules)
exit(status)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("restriction", RESTRICTIONS)
@pytest.mark.slow
def test_a_restricted_process_gets_the_usual_numbers(restriction, train, toy, tmp_path):
    script = RESTRICTIONS[restriction] + SCRIPT
    arguments = ["train", toy, *TOY, *FLAGS, "--save-dir", tmp_path / "restricted"]
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        env={**os.environ, "OMP_NUM_THREADS": "2", "OMP_STACKSIZE": "128K"},
        capture_output=True,
        encoding="utf-8",
    )
    if done.returncode == 77:
        pytest.skip("needs Linux 6.3")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("slower CPU operators") == restriction.startswith("no ")
    assert f"llvmlite: {restriction == 'small stacks'}" in done.stdout
    train(*FLAGS)
    rows = [metrics(tmp_path / name) for name in ("restricted", "run")]
    for row, usual in zip(*rows, strict=True):
        for key in {"loss", "gnorm", "bleu"} & set(usual):
            assert row[key] == pytest.approx(usual[key], rel=1e-4)
