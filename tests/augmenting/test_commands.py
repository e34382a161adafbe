"""Both augmentations through the command line."""

import pytest
import torch

from pipetrain.config import ConfigRequest, recipe
from pipetrain.data.size import CorpusSize, training_size
from pipetrain.schema import DataConfig
from tests.augmenting.showing import MODEL, PAIRS, merges
from tests.command import in_process, metrics, pipetrain
from tests.data.corpora import write_corpus
from tests.toy import tensors

AUGMENTED = [*MODEL, "--vocab-size", 600, "--augment-case", 0.3, "--subword-dropout", 0.1]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"), train=PAIRS[:80], valid=PAIRS[80:90])


@pytest.fixture
def in_recipe(monkeypatch):
    """Put both flags into every default recipe."""
    read, values = recipe._read_recipe, {"data.augment_case": 0.2, "data.subword_dropout": 0.1}
    monkeypatch.setattr(recipe, "_read_recipe", lambda name: read(name) | values)


def test_a_resumed_run_is_the_unbroken_one_and_ends_with_its_schedule(corpus, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    flags = [corpus, *AUGMENTED, "--max-epoch", 3]
    in_process("train", *flags, "--save-dir", whole, "--save-interval-updates", 4)
    middle = min(whole.glob("checkpoint_2_*"))
    in_process("train", "--restore-file", middle, corpus, "--save-dir", broken)
    expected, found = tensors(whole), tensors(broken)
    assert all(torch.equal(expected[name], found[name]) for name in expected)
    *_, before_last, last = (row["lr"] for row in metrics(whole, "train_inner"))
    assert before_last > last == 0


def test_validation_is_not_augmented(corpus, tmp_path):
    rows = []
    for dropout in (0, 0.5):
        flags = ["--subword-dropout", dropout, "--validate-first", "--max-update", 1]
        in_process("train", corpus, *MODEL, *flags, "--save-dir", tmp_path / str(dropout))
        rows.append(metrics(tmp_path / str(dropout), "valid")[0]["loss"])
    assert rows[0] == rows[1]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--bpe", "none", "--subword-dropout", 0.1], "needs a BPE or unigram model"),
        (["--preference", "dpo", "--augment-case", 0.1], "Give --augment-case 0"),
        (["--preference", "cpo", "--subword-dropout", 0.1], "Give --subword-dropout 0"),
        (["--augment-case", 1.5], "--augment-case"),
    ],
)
@pytest.mark.parametrize("command", ["train", "plan"])
def test_what_cannot_work_is_refused(corpus, tmp_path, command, flags, reason):
    flags = [*MODEL, *flags, "--save-dir", tmp_path / "run"]
    assert reason in in_process(command, corpus, *flags, status=2).stderr


@pytest.mark.slow
def test_a_vocabulary_without_a_subword_model_refuses_the_flag_and_drops_the_default(
    corpus, tmp_path, in_recipe
):
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    in_process("train", corpus, *MODEL, "--bpe", "none", "--max-update", 1, "--save-dir", base)
    tuning = ["train", corpus, "--finetune-from-model", base, "--eval-bleu=false", "--cpu"]
    tuning += ["--max-update", 1, "--save-dir", tuned]
    assert "Add the --bpe-codes" in in_process(*tuning, "--subword-dropout", 0.1, status=2).stderr
    assert "subword_dropout: 0.0" in in_process(*tuning, "--print-config").stdout
    (codes := tmp_path / "codes").write_text(merges())
    printed = in_process(*tuning, "--bpe-codes", codes, "--print-config").stdout
    assert "subword_dropout: 0.1" in printed
    log = in_process(*tuning).stderr
    assert "--augment-case 0.2" in log and "--subword-dropout" not in log
    for folder, share in (base, 0.0), (tuned, 0.2):
        config = (folder / "config.yaml").read_text()
        assert "subword_dropout: 0.0" in config
        assert f"augment_case: {share}" in config


def test_the_recipe_leaves_case_out_for_a_source_without_any(tmp_path, in_recipe):
    text = write_corpus(tmp_path, train=[("一只狗", english) for _, english in PAIRS])
    printed = in_process("train", text, *MODEL, "--print-config").stdout
    assert "augment_case: 0.0" in printed
    assert "vocab_size: 4000" in printed
    assert "subword_dropout: 0.1" in printed


def test_the_recipe_makes_room_for_the_twins_and_leaves_preferences_plain(in_recipe):
    def settings(**flags):
        request = ConfigRequest.read(flags={f"data.{key}": value for key, value in flags.items()})
        size = CorpusSize(29_000, 3_800_000, True, False)
        return recipe.default_recipe(request, size, recipe.DeviceTraits()).settings

    assert settings()["data.vocab_size"] == 2 * settings(augment_case=0)["data.vocab_size"]
    assert not {"data.augment_case", "data.subword_dropout"} & settings(preference="dpo").keys()


@pytest.mark.parametrize(
    ("flags", "is_prepared", "share"),
    [
        ({}, False, 0.2),
        ({}, True, None),
        ({"data.vocab_size": 3000}, False, None),
        ({"data.bpe": "subword_nmt"}, False, None),
    ],
)
def test_the_recipe_teaches_case_only_where_it_can_add_twins(flags, is_prepared, share, in_recipe):
    request, size = (
        ConfigRequest.read(flags=flags),
        CorpusSize(29_000, 3_800_000, True, is_prepared),
    )
    settings = recipe.default_recipe(request, size, recipe.DeviceTraits()).settings
    assert settings.get("data.augment_case") == share


def test_monolingual_text_does_not_shrink_the_room_for_twins(corpus):
    data = DataConfig(path=str(corpus), source_lang="de", target_lang="en", teacher="big")
    data.monolingual = [str(corpus / "train.de")]
    assert training_size(data).cased_share == 1


@pytest.mark.slow
def test_a_plan_is_made_from_augmented_batches(corpus):
    assert "in capitals" in in_process("plan", corpus, *AUGMENTED).stderr


@pytest.mark.slow
def test_two_replicas_train_as_one_does(corpus, tmp_path):
    flags = [corpus, *AUGMENTED, "--max-epoch", 2, "--dropout", 0, "--attention-dropout", 0]
    pipetrain("train", *flags, "--update-freq", 2, "--save-dir", tmp_path / "one")
    pipetrain("train", *flags, "--data-parallel", 2, "--save-dir", tmp_path / "two")
    one, two = (
        [row["loss"] for row in metrics(tmp_path / name, "train")] for name in ("one", "two")
    )
    assert len(one) == 2
    assert one == pytest.approx(two, rel=1e-4)
