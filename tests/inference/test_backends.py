"""`translate` and `evaluate` on every backend, against one lane."""

import json

import pytest
import torch

from pipetrain.data.tokenizers.subwords import dictionary_vocabulary
from pipetrain.inference.beam import BeamSearch
from pipetrain.runtime.memory import TensorMemory
from pipetrain.schema import GenerationConfig
from tests.command import in_process, pipetrain

SETUPS = {
    "streams": "--pipeline-devices 0,1,2",
    "rpc": "--pipeline-devices a/cpu,b/cpu,a/cpu --pipeline-balance 2,3,1",
    "native": "--pipeline-backend native --pipeline-devices 0,1 --data-parallel 2",
}


@pytest.mark.parametrize(
    "setup", ["streams", "native", pytest.param("rpc", marks=pytest.mark.slow)]
)
def test_the_same_lines_and_scores(setup, toy, toy_run):
    flags = ["--path", toy_run, "--cpu", "--batch-size", 2]
    text = (toy / "train.de").read_text().replace("\n", "\n\n", 1)
    expected = pipetrain("translate", *flags, stdin=text).stdout
    assert len(set(expected.splitlines())) > 20
    assert pipetrain("translate", *flags, *SETUPS[setup].split(), stdin=text).stdout == expected

    found, whole = (
        json.loads(run("evaluate", *flags, "--json", *more).stdout)
        | {"sentences_per_second": 0, "signature": 0, "chrf_signature": 0}
        for run, more in [(pipetrain, SETUPS[setup].split()), (in_process, [])]
    )
    assert found == pytest.approx(whole, rel=1e-5)


def test_a_training_config_or_a_slurm_step_starts_no_ranks(toy, toy_run, tmp_path, monkeypatch):
    config = tmp_path / "cluster.yaml"
    config.write_text("pipeline: {backend: native, data_parallel: 64}")
    command = ["translate", "--path", toy_run, "--input", toy / "test.de"]
    expected = in_process(*command).stdout
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    done = in_process(*command, "--config", config, "--data-parallel", 8)
    assert done.stdout == expected and "no difference here: --data-parallel" in done.stderr


def test_sentences_that_run_past_their_likely_length_are_translated_again(
    toy, toy_run, monkeypatch
):
    command = ["translate", "--path", toy_run, "--input", toy / "train.de", "--max-len-b", 90]
    constrain, searches = BeamSearch._constrain, set()

    def never_end(search, log_probs, own):
        searches.add(search)
        log_probs[:, :, 2] -= 1000
        constrain(search, log_probs, own)

    monkeypatch.setattr(BeamSearch, "_constrain", never_end)
    monkeypatch.setattr(BeamSearch, "_has_constraints", lambda *_: True)
    expected = in_process(*command, "--max-tokens", 99999).stdout
    assert not any(None in search.result for search in searches)
    assert in_process(*command, "--max-tokens", 200).stdout == expected
    assert any(None in search.result for search in searches)
    assert {len(line.split()) for line in expected.splitlines()} == {90}


def test_the_searchs_memory_does_not_grow_with_the_batch_however_large_the_vocabulary():
    vocab, row = 250_000, torch.randn(250_000)
    search = BeamSearch(GenerationConfig(), dictionary_vocabulary(9, vocab), [5] * 200, 1e9, "cpu")
    tokens = range(200)
    with TensorMemory() as memory:
        for _ in range(2):
            tokens = search.advance(lambda rows, t=tokens: row.repeat(len(t[rows]), 1)).tokens
    assert len(tokens) == 1000 and memory.peak < 200 * vocab * 4
