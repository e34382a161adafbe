"""The README's first command."""

import json

from tests.command import PINNED_KERNELS, pipetrain


def test_the_demo_reaches_80_bleu_on_the_processors_own_kernels(tmp_path, monkeypatch):
    for name in PINNED_KERNELS:
        monkeypatch.delenv(name, raising=False)
    pipetrain("train", "--config", "demo.yaml", cwd=tmp_path)
    scores = pipetrain("evaluate", "--path", "checkpoints/demo", "--json", cwd=tmp_path).stdout
    assert json.loads(scores)["bleu"] >= 80
