"""The README's first command."""

import json

from tests.command import pipetrain


def test_the_demo_reaches_80_bleu(tmp_path):
    pipetrain("train", "--config", "demo.yaml", cwd=tmp_path)
    scores = pipetrain("evaluate", "--path", "checkpoints/demo", "--json", cwd=tmp_path).stdout
    assert json.loads(scores)["bleu"] >= 80
