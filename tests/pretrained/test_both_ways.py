"""--both-directions with pretrained models, and their exports."""

import json

import pytest

from tests.command import in_process, metrics
from tests.export.decoder_models import save_chat_model
from tests.export.models import by_example, export, tidy, translate
from tests.pretrained.made_up import lines
from tests.pretrained.test_prefixes import corpus_of

SEARCH = ["--beam", 1, "--max-len-b", 6]
FLAGS = [*SEARCH, "--cpu", "--batch-size", 16, "--max-update", 1, "--both-directions"]
KINDS = ["mt5", "bart", "mbart-50", "m2m-100", "nllb", "madlad", "marian-one-way", "marian-two"]


def fine_tune(base, folder, *flags, langs=("de", "en"), status=0):
    corpus = corpus_of(folder / "corpus", *langs)
    run = ["-s", langs[0], "-t", langs[1], "--finetune-from-model", base, *FLAGS, *flags]
    return in_process("train", corpus, *run, "--save-dir", folder / "run", status=status).stderr


def assert_scores_and_exports_agree(folder, *flags):
    """Each direction is evaluated as it was validated, and exported as it is translated."""
    last, sources = folder / "run" / "checkpoint_last.safetensors", lines(3)
    for row, target in zip(metrics(folder / "run", "valid")[-2:], ([], flags), strict=True):
        arguments = ["--path", last, "--split", "valid", "--json", "--cpu", *target]
        scores = json.loads(in_process("evaluate", *arguments).stdout)
        assert scores["loss"] == pytest.approx(row["loss"], abs=1e-3)
        exported = export(last, "huggingface", folder / row["subset"], *target, *SEARCH)
        expected = translate(last, sources, folder, *target, *SEARCH)
        assert tidy(by_example(exported, sources)) == tidy(expected)
        assert "for the reverse" in json.loads((exported / "example.json").read_text())["note"]


@pytest.mark.parametrize(
    "kind", ["t5-tasks", *(pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS)]
)
def test_each_family_learns_both(kind, saved, tmp_path):
    log = fine_tune(saved(kind), tmp_path)
    assert {row["num_updates"] for row in metrics(tmp_path / "run", "valid")} == {1}
    if kind == "t5-tasks":
        assert "the prefix 'A b: '" in log
        assert "the prefix 'translate English to German: '" in log
    assert_scores_and_exports_agree(tmp_path, "-t", "de")


@pytest.mark.slow
def test_mbart_25_starts_each_target_from_its_own_language(saved, tmp_path):
    corpus = corpus_of(tmp_path / "corpus", "de", "en")
    fine_tune(saved("mbart-25"), tmp_path, "--log-interval", 1, "--label-smoothing", 0)
    flags = ["--path", saved("mbart-25"), "--split", "train", "--json", "--cpu", *SEARCH]
    alone = [
        json.loads(in_process("evaluate", corpus, *flags, "-s", s, "-t", t).stdout)["loss"]
        for s, t in (("de", "en"), ("en", "de"))
    ]
    [mixed] = metrics(tmp_path / "run", "train_inner")  # Both sides have as many tokens.
    assert mixed["loss"] == pytest.approx(sum(alone) / 2, abs=1e-3)


@pytest.mark.parametrize("kind", ["t5-tasks", "nllb"])
@pytest.mark.slow
def test_a_given_prefix_is_the_forward_directions(kind, saved, tmp_path):
    log = fine_tune(saved(kind), tmp_path, "--source-prefix", "h g: ")
    assert log.count("the prefix 'h g: '") == 1
    assert_scores_and_exports_agree(tmp_path, "-s", "en", "-t", "de")


@pytest.mark.slow
def test_it_goes_with_the_other_flags_for_text_and_vocabulary(saved, tmp_path):
    flags = ["--source-prefix", "<h> ", "--new-subwords", 4, "--trim-vocabulary", "--lora-rank", 2]
    flags += ["--augment-case", 0.5, "--subword-dropout", 0.1]
    fine_tune(saved("t5-tasks"), tmp_path, *flags)
    assert "has changed" not in fine_tune(saved("t5-tasks"), tmp_path, *flags, "--max-update", 2)
    base = ["-s", "de", "--finetune-from-model", saved("t5-tasks")]
    assert "encoder" in in_process("plan", tmp_path / "corpus", *base, *FLAGS, *flags).stdout
    assert_scores_and_exports_agree(tmp_path, "-t", "de")


@pytest.mark.slow
def test_sides_that_are_no_languages_get_prefixes_too(saved, tmp_path):
    log = fine_tune(saved("t5-tasks"), tmp_path, langs=("src", "tgt"))
    assert "translate src to tgt: " in log
    assert "translate tgt to src: " in log
    assert_scores_and_exports_agree(tmp_path, "-s", "tgt")


@pytest.mark.parametrize("prompt", [[], ["--prompt", "This is {source_lang}: {source}"]])
@pytest.mark.slow
def test_a_decoder_only_model_is_asked_by_its_prompt(prompt, tmp_path):
    log = fine_tune(save_chat_model("qwen2", tmp_path / "base"), tmp_path, *prompt)
    assert ("This is English" if prompt else "from English to German") in log
    assert_scores_and_exports_agree(tmp_path, "-t", "de")


@pytest.mark.slow
def test_a_prompt_that_names_no_language_is_refused(tmp_path):
    base = save_chat_model("qwen2", tmp_path / "base")
    log = fine_tune(base, tmp_path, "--prompt", "Translate: {source}", status=2)
    assert "does not tell en and de apart" in log
