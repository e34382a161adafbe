"""Settings that contradict the model to fine-tune."""

import pytest

from tests.command import in_process


@pytest.mark.parametrize("command", ["train", "plan"])
def test_a_config_of_another_width_is_refused_for_that_reason(command, toy, toy_run, tmp_path):
    flags = "--config", "student.yaml", "--finetune-from-model", toy_run, "--save-dir", tmp_path
    error = in_process(command, toy, *flags, status=2).stderr
    assert "--encoder-embed-dim is 16 there and 192 here" in error
    assert "--share-all-embeddings" not in error
