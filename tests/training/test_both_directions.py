"""--both-directions with pipetrain's own models."""

import json
import random
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from pipetrain.config import ConfigRequest
from pipetrain.config.recipe import DeviceTraits, default_recipe
from pipetrain.data.size import training_size
from pipetrain.data.training_data import open_training_data
from pipetrain.errors import UserError
from pipetrain.loading.batches import Loader
from pipetrain.models.task import Task
from pipetrain.schema import DataConfig
from tests.augmenting.showing import PAIRS, merges
from tests.command import in_process, metrics
from tests.data.corpora import write_corpus
from tests.toy import TOY, history, tensors, write_languages, write_toy

FIXTURES = Path(__file__).parents[1] / "fairseq" / "fixtures"
BOTH = {"source_lang": "de", "target_lang": "en", "bpe": "none", "both_directions": True}


def opened(folder=None, **settings):
    data = DataConfig(**BOTH | {"path": folder and str(folder)} | settings)
    return open_training_data(data, True, None)


def pairs(split, tokenizer):
    rows = range(len(split))
    return [(tokenizer.decode(split.source[n]), tokenizer.decode(split.target[n])) for n in rows]


def lines(path):
    return path.read_text().splitlines()


def prepare(toy, folder, *flags):
    texts = [part for name in ("train", "valid", "test") for part in (f"--{name}pref", toy / name)]
    in_process("prepare", "-s", "de", "-t", "en", *texts, "--destdir", folder, *flags)
    return folder


@pytest.fixture(scope="module")
def two_way(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_way")
    flags = ["--both-directions", "--max-epoch", 4, "--dropout", 0, "--validate-interval", 2]
    in_process("train", toy, *TOY, *flags, "--eval-bleu", "--save-dir", folder)
    return folder


@pytest.mark.parametrize("form", ["text", "table", "columns", "prepared", "sentencepiece"])
def test_every_form_of_data_gives_the_same_pairs_both_ways(toy, tmp_path, form):
    folder, settings = toy, {}
    if form in ("table", "columns"):
        folder, settings = tmp_path, {"columns": ["2", "1"]} if form == "columns" else {}
        for name in ("train", "valid"):
            rows = zip(lines(toy / f"{name}.de"), lines(toy / f"{name}.en"), strict=True)
            text = "".join("\t".join(row[::-1] if settings else row) + "\n" for row in rows)
            (folder / f"{name}.tsv").write_text(text)
    elif form == "prepared":
        folder = prepare(toy, tmp_path / "bin", "--bpe", "none", "--joined-dictionary")
    elif form == "sentencepiece":
        folder, settings = prepare(toy, tmp_path / "bin", "--vocab-size", 290), {"bpe": None}
    data = opened(folder, **settings)
    splits = {"train": data.mixture.parts, "valid": [valid.split for valid in data.valid]}
    for name, (forward, reverse) in splits.items():
        rows = list(zip(lines(toy / f"{name}.de"), lines(toy / f"{name}.en"), strict=True))
        assert pairs(forward, data.tokenizer) == [(f"<2en> {de}", en) for de, en in rows]
        assert pairs(reverse, data.tokenizer) == [(f"<2de> {en}", de) for de, en in rows]
        each = [reverse.source[n] for n in range(len(reverse))]
        assert np.array_equal(np.concatenate(list(reverse.source.blocks())), np.concatenate(each))
        assert reverse.source.sizes.tolist() == list(map(len, each))
    assert [valid.picks_best for valid in data.valid] == [True, False]


@pytest.mark.parametrize("seed", range(3))
def test_no_held_out_sentence_is_trained_on_in_any_direction(tmp_path, seed):
    rng = random.Random(seed)
    rows = [(f"w{rng.randrange(40)}", f"w{rng.randrange(40)}") for _ in range(100)]
    for side, lang in enumerate(("de", "en")):
        (tmp_path / f"train.{lang}").write_text("".join(f"{row[side]}\n" for row in rows))
    data = opened(tmp_path)
    forward, reverse = (valid.split for valid in data.valid)
    assert (forward.sources(), forward.references()) == (reverse.references(), reverse.sources())
    trained = {line for part in data.mixture.parts for line in part.sources() + part.references()}
    assert trained
    assert trained.isdisjoint(forward.sources() + forward.references())


def test_corpora_keep_their_weights_and_a_listed_reverse_is_not_added_again(tmp_path):
    caps, digits = write_languages(tmp_path)
    back = caps | {"source_lang": "en", "target_lang": "de"}
    data = opened(corpora=[caps, back, digits | {"weight": 2}], both_directions_epochs=1)
    assert data.mixture.parts[-1].name == "digits.de-fr/train.fr-de"
    config = ConfigRequest.read().config()
    loader = Loader(data.mixture, Task(config, data.tokenizer), training=True)
    assert loader.pairs_per_part(1).tolist() == [42, 42, 84, 84]
    assert loader.pairs_per_part(2).tolist() == [42, 42, 84, 0]


def test_folders_take_turns_in_both_directions(toy, tmp_path):
    data = opened(f"{toy}:{write_toy(tmp_path, train=16)}", both_directions_epochs=2)
    loader = Loader(
        data.mixture, Task(ConfigRequest.read().config(), data.tokenizer), training=True
    )
    counts = [loader.pairs_per_part(epoch).tolist() for epoch in (1, 2, 3)]
    assert counts == [[72, 0, 72, 0], [0, 16, 0, 16], [72, 0, 0, 0]]


def test_the_model_translates_forward_by_default_and_back_when_asked(two_way, tmp_path):
    def translate(line, *flags):
        (path := tmp_path / "input").write_text(f"{line}\n")
        return in_process("translate", "--path", two_way, "--input", path, *flags).stdout

    assert translate("a b c d").isupper()
    assert (back := translate("A B C D", "-s", "en", "-t", "de")).islower()
    assert translate("A B C D", "-t", "de") == translate("A B C D", "-s", "en") == back


def test_both_directions_are_scored_and_the_forward_one_picks_the_best(two_way):
    forward, reverse = metrics(two_way, "valid")[-2:]
    assert (forward["subset"], reverse["subset"]) == ("valid", "valid.en-de")
    assert "best_loss" in forward
    assert "best_loss" not in reverse
    model = ["--path", two_way / "checkpoint_last.safetensors", "--split", "valid", "--json"]
    for row, flags in (forward, []), (reverse, ["-t", "de"]):
        scores = json.loads(in_process("evaluate", *model, *flags).stdout)
        assert scores["loss"] == pytest.approx(row["loss"], abs=1e-3)


def test_the_decay_ends_with_the_run_and_resuming_is_exact(toy, train, tmp_path):
    data = prepare(toy, tmp_path / "bin", "--bpe", "none", "--joined-dictionary")
    flags = ["--both-directions-epochs", 2, "--max-epoch", 4, "--update-freq", "3,2"]
    flags += ["--lr-scheduler", "polynomial_decay", "--save-interval-updates", 10]
    train(*flags, name="whole", data=data)
    ends = [row["num_updates"] for row in metrics(tmp_path / "whole", "train")]
    assert ends == [6, 15, 20, 25]
    rates = [row["lr"] for row in metrics(tmp_path / "whole", "train_inner")]
    assert rates == pytest.approx([0.01 * (1 - done / 25) for done in range(1, 26)], abs=1e-6)
    assert all("subset" not in row for row in metrics(tmp_path / "whole", "valid"))
    for name in ("checkpoint_2_10", "checkpoint_3_20"):
        (tmp_path / name).mkdir()
        last = tmp_path / name / "checkpoint_last.safetensors"
        shutil.copy(tmp_path / "whole" / f"{name}.safetensors", last)
        train(name=name, data=data)
        torch.testing.assert_close(tensors(tmp_path / name), tensors(tmp_path / "whole"))


@pytest.mark.slow
def test_a_run_cannot_switch_but_may_move_the_last_epoch_of_both(
    two_way, toy, toy_run, train, tmp_path
):
    shutil.copytree(toy_run, tmp_path / "one")
    assert "a run without --both-directions" in train("--both-directions", name="one", status=2)
    shutil.copytree(two_way, tmp_path / "run")
    assert "--both-directions-epochs 4" in train("data.both_directions=false", status=2)
    train("--both-directions-epochs", 4, "--max-epoch", 5)
    assert history(tmp_path / "run", "train")[-1]["num_updates"] == 4 * 18 + 9
    flags = ["--path", tmp_path / "run/checkpoint_last.safetensors", "--input", toy / "test.en"]
    assert "only until epoch 4" in in_process("translate", *flags, "-t", "de").stderr
    assert "only until" not in in_process("translate", *flags).stderr


@pytest.mark.slow
def test_a_model_of_one_direction_learns_the_other_from_text(toy_run, train, tmp_path):
    train("--finetune-from-model", toy_run, "--both-directions", "--lr", 1e-9, "--max-update", 1)
    before, after = (tensors(run, "checkpoint_best") for run in (toy_run, tmp_path / "run"))
    old, new = (weights["model/source_embedding.weight"] for weights in (before, after))
    torch.testing.assert_close(new[: len(old)], old)
    assert len(new) > len(old)


@pytest.mark.slow
def test_a_fairseq_model_learns_the_other_direction_from_its_prepared_data(tmp_path):
    run = ["--finetune-from-model", FIXTURES / "pre_norm_joined.pt", "--both-directions", "--cpu"]
    run += ["--max-update", 2, "--max-len-b", 4, "--save-dir", tmp_path / "run"]
    in_process("train", FIXTURES / "joined", *run)
    in_process("train", FIXTURES / "joined", *run, "--max-update", 3)
    last = tmp_path / "run" / "checkpoint_last.safetensors"
    flags = ["--path", last, "--split", "valid", "--json", "-s", "en", "-t", "de", "--cpu"]
    scores = json.loads(in_process("evaluate", FIXTURES / "joined", *flags).stdout)
    assert scores["loss"] == pytest.approx(metrics(tmp_path / "run", "valid")[-1]["loss"], abs=1e-3)


@pytest.mark.slow
def test_evaluate_turns_a_table_without_languages_round_and_finds_the_held_out_pairs(
    toy, train, tmp_path
):
    rows = zip(lines(toy / "train.de"), lines(toy / "train.en"), strict=True)
    (folder := tmp_path / "table").mkdir()
    (folder / "train.tsv").write_text("".join(f"{de}\t{en}\n" for de, en in rows))
    train("--both-directions", "--max-update", 5, data=folder)
    flags = ["--path", tmp_path / "run", "--split", "valid", "--json", "-s", "en"]
    scores = json.loads(in_process("evaluate", *flags).stdout)
    assert scores["loss"] == pytest.approx(metrics(tmp_path / "run", "valid")[-1]["loss"], abs=1e-3)


@pytest.mark.slow
def test_text_is_prepared_for_such_a_model_without_tags(two_way, toy, tmp_path):
    flags = ["-s", "en", "-t", "de", "--path", two_way]
    for name, more in {"both": [], "source": ["--only-source"]}.items():
        in_process(
            "prepare", *flags, "--testpref", toy / "test", "--destdir", tmp_path / name, *more
        )
    outputs = [
        sorted(re.findall("H-.*", in_process("generate", data, *flags).stdout))
        for data in (toy, tmp_path / "both", tmp_path / "source")
    ]
    assert len(outputs[0]) == 12
    assert outputs[0] == outputs[1] == outputs[2]


@pytest.mark.slow
def test_given_merges_split_both_directions_and_the_run_resumes(train, tmp_path):
    corpus = write_corpus(tmp_path / "corpus", train=PAIRS[:80], valid=PAIRS[:8])
    (codes := tmp_path / "codes").write_text(merges())
    data = opened(corpus, bpe="subword_nmt", bpe_codes=str(codes))
    forward, reverse = (pairs(part, data.tokenizer) for part in data.mixture.parts)
    assert forward == [(f"<2en> {de}", en) for de, en in PAIRS[:80]]
    assert reverse == [(f"<2de> {en}", de) for de, en in PAIRS[:80]]
    flags = ["--bpe", "subword_nmt", "--bpe-codes", codes, "--both-directions", "--eval-bleu"]
    flags += ["--subword-dropout", 0.1, "--augment-case", 0.2]
    for name, ends in {"whole": [4], "resumed": [2, 4]}.items():
        for end in ends:
            train(*flags, "--max-update", end, name=name, data=corpus)
    torch.testing.assert_close(tensors(tmp_path / "resumed"), tensors(tmp_path / "whole"))


def test_the_recipe_scores_the_reverse_without_its_word_splitter(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "MeCab", None)
    for path in write_toy(tmp_path).glob("*.de"):
        path.rename(path.with_suffix(".ja"))
    command = ["train", tmp_path, "-s", "ja", "-t", "en", "--print-config"]
    for flag, name in {"--both-directions": "char", "--both-directions-epochs=1": "auto"}.items():
        assert f"sacrebleu_tokenizer: {name}" in in_process(*command, flag).stdout


def test_two_dictionaries_and_preferences_are_refused(toy, tmp_path):
    with pytest.raises(UserError, match="prepare it with --joined-dictionary"):
        opened(prepare(toy, tmp_path / "bin", "--bpe", "none"))
    with pytest.raises(UserError, match="cannot go with --preference"):
        ConfigRequest.read(overrides=["data.both_directions=true", "data.preference=cpo"]).config()


@pytest.mark.slow
def test_the_default_recipe_counts_both_directions(tmp_path):
    one = {"data.path": str(write_toy(tmp_path / "one", train=40_000)), "data.bpe": "none"}
    twice = write_toy(tmp_path / "twice", train=40_000)
    for path in twice.glob("train.*"):
        path.write_text(2 * path.read_text())

    def recipe(flags):
        flags = one | {"data.source_lang": "de", "data.joined_dictionary": True} | flags
        request = ConfigRequest.read(flags=flags)
        return default_recipe(request, training_size(request.draft().data), DeviceTraits()).settings

    both = recipe({"data.both_directions": True})
    assert both == recipe({"data.path": str(twice)}) != recipe({})
    later, epochs = recipe({"data.both_directions_epochs": 2}), "optimization.max_epoch"
    assert later[epochs] == pytest.approx(2 + 2 * (both[epochs] - 2), abs=1)
    assert recipe({"data.both_directions_epochs": 90})[epochs] == 120
