"""Several corpora, languages and validation sets, through the command line."""

import json
import shutil

import pytest
import torch

from tests.command import in_process, metrics
from tests.toy import TOY, contents, corpora, history, tensors, write_languages, write_toy


@pytest.fixture(scope="module")
def languages(tmp_path_factory):
    return write_languages(tmp_path_factory.mktemp("languages"))


@pytest.fixture(scope="module")
def multilingual(languages, tmp_path_factory):
    run = tmp_path_factory.mktemp("multilingual")
    flags = ["--max-epoch", 10, "--validate-interval", 10, "--dropout", 0, "--eval-bleu"]
    flags += ["--sampling-temperature", 5, "--best-checkpoint-metric", "chrf", "--save-dir", run]
    in_process("train", corpora(languages), *TOY, *flags, "--no-epoch-checkpoints")
    return run


def translate(run, text, *flags, status=0):
    return in_process("translate", "--path", run, "--input", text, *flags, status=status)


def test_the_target_flag_picks_the_language(multilingual, toy):
    default, english, french = (
        translate(multilingual, toy / "test.de", *flags).stdout
        for flags in ([], ["-t", "en"], ["-t", "fr"])
    )
    assert default == english and set(english.split()) <= set("ABCDEFGH")
    assert french.split() and set(french.split()) <= set("12345678")
    refusal = translate(multilingual, toy / "test.de", "-t", "ru", status=2).stderr
    assert "into en and fr, not into ru" in refusal


def test_each_set_has_its_row_and_their_mean_picks_the_best(multilingual, languages):
    rows = metrics(multilingual, "valid")
    assert [row["subset"] for row in rows] == ["caps/valid", "digits/valid"]
    assert rows[0]["best_chrf"] == pytest.approx((rows[0]["chrf"] + rows[1]["chrf"]) / 2)
    for row, entry, lang in zip(rows, languages, ["en", "fr"], strict=True):
        flags = [entry["path"], "--path", multilingual, "--split", "valid", "-t", lang, "--json"]
        scores = json.loads(in_process("evaluate", *flags).stdout)
        for key in ("loss", "bleu", "chrf"):
            assert row[key] == pytest.approx(scores[key], rel=1e-5)


def test_a_mixture_resumes_from_its_saved_config_to_the_same_weights(train, languages, tmp_path):
    flags = [corpora(languages), "--sampling-temperature", 4, "--max-tokens", 40]
    train(*flags, "--max-update", 45, name="whole")
    assert len({row["wpb"] for row in metrics(tmp_path / "whole", "train")[:2]}) == 2
    train(*flags, "--max-update", 7)
    for last in (25, 45):
        log = in_process("train", "--config", tmp_path / "run/config.yaml", "--max-update", last)
        assert "warning" not in log.stderr.replace("warning: caps/valid", "")
    torch.testing.assert_close(
        tensors(tmp_path / "run"), tensors(tmp_path / "whole"), rtol=0, atol=0
    )


def test_a_trained_model_gains_a_language_only_in_a_new_run(train, toy_run, languages, tmp_path):
    train(corpora(languages), "--finetune-from-model", toy_run, "--max-update", 1, name="new")
    assert len(metrics(tmp_path / "new", "valid")) == 2
    shutil.copytree(toy_run, tmp_path / "run")
    before = contents(tmp_path / "run")
    assert "--finetune-from-model" in train(corpora(languages), status=2)
    assert contents(tmp_path / "run") == before


@pytest.mark.parametrize(
    "flags", [["--vocab-size", 400], ["--tokenizer", "moses", "--bpe", "none"]]
)
def test_a_tag_is_one_token_with_any_tokeniser(train, languages, tmp_path, flags):
    from pipetrain.loading.models import open_model

    train(corpora(languages), "--bpe", "sentencepiece", *flags, "--max-update", 1)
    tokenizer = open_model(tmp_path / "run").tokenizer
    english, french = (tokenizer.with_languages("de", t).encode_source("a b") for t in ("en", "fr"))
    assert english[0] != french[0] and list(english[1:]) == list(french[1:]) and len(french) == 4
    assert tokenizer.vocabulary.count_unknown(tokenizer.encode_target("A 8")) == 0


@pytest.mark.parametrize("prepared", [False, True])
def test_shards_train_as_their_joined_text_does(train, tmp_path, prepared):
    shards, joined = write_toy(tmp_path / "shards", 16), write_toy(tmp_path / "joined", 16)
    more = write_toy(tmp_path / "more", 24, seed=5)
    for lang in ("de", "en"):
        first, second = ((folder / f"train.{lang}").read_text() for folder in (shards, more))
        (joined / f"train.{lang}").write_text(first * 3 + second)
        (shards / f"train1.{lang}").write_text(second)
    train("--max-update", 1, name="base", data=joined)  # Both then have its dictionary.
    if prepared:
        prepare = ["prepare", "-s", "de", "-t", "en", "--bpe", "none", "--joined-dictionary"]
        binary, texts = tmp_path / "bin", f"{shards}/train,{shards}/train1,{shards}/valid"
        in_process(
            *prepare, "--trainpref", joined / "train", "--validpref", texts, "--destdir", binary
        )
        for old, new in [("valid", "train"), ("valid1", "train1"), ("valid2", "valid")]:
            for path in list(binary.glob(f"{old}.*")):
                path.rename(binary / path.name.replace(old, new))
        shards = binary
    flags = ["--finetune-from-model", tmp_path / "base", "--max-epoch", 1]
    train(*flags, name="one", data=joined)
    train(*flags, "--upsample-primary", 3, name="two", data=shards)
    assert history(tmp_path / "one") == history(tmp_path / "two")


def test_the_first_of_several_subsets_picks_the_best(train, tmp_path):
    for name, subsets in [("both", "test,valid"), ("test", "test"), ("valid", "valid")]:
        train("--valid-subset", subsets, "--max-update", 3, name=name)
    first, second = history(tmp_path / "both", "valid")
    assert [first.pop("subset"), second.pop("subset")] == ["test", "valid"]
    assert [first] == history(tmp_path / "test", "valid")
    assert [second | {"best_loss": second["loss"]}] == history(tmp_path / "valid", "valid")


def test_a_corpus_needs_no_validation_set_and_may_go_both_ways(train, toy, tmp_path):
    bare = write_toy(tmp_path / "${bare}: [1]")
    for path in bare.glob("valid.*"):
        path.unlink()
    entries = [{"path": str(toy)}, {"path": str(toy), "source_lang": "en", "target_lang": "de"}]
    train(corpora([*entries, {"path": str(bare)}]), "--max-update", 1)
    names = [row["subset"] for row in metrics(tmp_path / "run", "valid")]
    assert names == [f"{toy.name}.de-en/valid", f"{toy.name}.en-de/valid"]
    in_process("train", "--config", tmp_path / "run/config.yaml", "--max-update", 2)
    alone = train(corpora([{"path": str(bare)}]), "--max-update", 1, name="other")
    assert "held out as valid" in alone


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ("[{path: TOY, wieght: 2}]", "Did you mean weight"),
        ("[{path: TOY, weight: 0}]", "must be above 0"),
        ("[{path: TOY, weight: nan}]", "must be above 0"),
        ("[{weight: 1}]", "has no path"),
        ("[TOY]", "entry 1 of data.corpora"),
        ("TOY", "entry 1 of data.corpora"),
        ("[{path: TOY}, {path: TOY}]", "twice"),
        ("[{path: TOY}, {path: nowhere}]", "nowhere is not a folder"),
    ],
)
def test_a_wrong_list_is_refused(train, toy, tmp_path, entries, message):
    assert message in train(f"data.corpora={entries.replace('TOY', str(toy))}", status=2)
    assert not (tmp_path / "run").exists()
