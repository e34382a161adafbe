"""`prepare --filter-model`, against the scores that `score` gives."""

import json
import random
import shutil
from collections import Counter

import pytest

from pipetrain.cli import filter_model
from pipetrain.data.datasets import synthetic
from pipetrain.data.opening import open_corpus
from pipetrain.schema import DataConfig
from tests.command import in_process
from tests.data.corpora import ids, write_corpus
from tests.data.tables import tmx, tsv
from tests.data.test_cleaning import pairs, prepare
from tests.export.decoder_models import save_chat_model
from tests.fairseq.parity import FIXTURES
from tests.toy import TOY, contents


def good_pairs(count, seed=0):
    rng = random.Random(seed)
    lines = {" ".join(rng.choices("abcdefgh", k=rng.randint(3, 7))): 0 for _ in range(2 * count)}
    return [(line, line.upper()) for line in lines][:count]


def write_text(folder, train):
    return write_corpus(folder, train=train) / "train"


def likeliest(model, prefix, count, *flags):
    """The lines that have the best mean scores, in their order."""
    files = ["--input", f"{prefix}.de", "--reference", f"{prefix}.en"]
    rows = map(json.loads, in_process("score", *flags, "--path", model, *files).stdout.splitlines())
    means = [row["logprob"] / row["tokens"] for row in rows]
    return sorted(sorted(range(len(means)), key=lambda line: -means[line])[:count])


def test_planted_faults_go_even_if_the_model_likes_copies(tmp_path):
    learned = good_pairs(400, seed=1)
    data = write_corpus(tmp_path / "data", train=learned + [(s, s) for s, _ in learned])
    flags = ["--batch-size", 40, "--max-epoch", 10, "--dropout", 0, "--save-dir", tmp_path / "run"]
    in_process("train", data, *TOY, *flags, "--disable-validation")

    good = good_pairs(600)
    kinds = dict.fromkeys(good[:400], "good")
    kinds |= {(good[n][0], good[n - 1][1]): "misaligned" for n in range(400, 500)}
    kinds |= {(source, source): "copied" for source, _ in good[500:]}
    train = random.Random(0).sample(list(kinds), 600)
    prefix = write_text(tmp_path / "text", train)
    by_score = Counter(kinds[train[line]] for line in likeliest(tmp_path / "run", prefix, 396))
    assert by_score["copied"] > 50

    log = prepare(prefix, tmp_path / "bin", "--filter-model", tmp_path / "run", "--keep", 0.66)
    kept = Counter(kinds[pair] for pair in pairs(tmp_path / "bin", "train"))
    assert kept.total() == 396 and kept["misaligned"] <= 10 and not kept["copied"]
    assert "removed 100 pairs whose target is a copy" in log
    assert "removed 104 pairs that the model finds least likely" in log


@pytest.mark.parametrize("form", ["text", "tsv", "tmx", "ensemble"])
def test_it_keeps_the_likeliest_training_pairs_in_order(form, toy_run, tmp_path, monkeypatch):
    monkeypatch.setattr(filter_model, "BLOCK_LINES", 7)
    train, valid = [*good_pairs(29), ("a b", "rare words")], [("a", "a"), ("b", "H H H H")]
    text = write_corpus(tmp_path / "text", train=train, valid=valid)
    model = f"{toy_run}:{toy_run}/checkpoint10.safetensors" if form == "ensemble" else toy_run
    expected = [train[line] for line in likeliest(model, text / "train", 18)]
    prefix = text / "train"
    if write := {"tsv": tsv, "tmx": tmx}.get(form):
        (prefix := text / f"table.{form}").write_bytes(write(train))
    before, flags = contents(text), ["--validpref", text / "valid", "--filter-model", model]
    prepare(prefix, tmp_path / "bin", *flags, "--keep", 0.6, "--cpu")
    assert pairs(tmp_path / "bin", "train") == expected
    assert pairs(tmp_path / "bin", "valid") == valid and contents(text) == before
    assert "rare" not in (tmp_path / "bin/dict.en.txt").read_text()


def test_rejected_translations_stay_with_their_pairs(toy_run, tmp_path):
    train = good_pairs(20)
    prefix = write_text(tmp_path / "text", train)
    prefix.with_suffix(".rejected.en").write_text("".join(f"{t[::-1]} A\n" for _, t in train))
    flags = ["--preference", "cpo", "--filter-model", toy_run, "--keep", 0.5]
    prepare(prefix, tmp_path / "bin", *flags)
    corpus = open_corpus(DataConfig(path=str(tmp_path / "bin"), preference="cpo"), ["train"])
    rejected = list(map(corpus.tokenizer.decode, ids(corpus.splits["train"].rejected)))
    assert rejected == [f"{train[line][1][::-1]} A" for line in likeliest(toy_run, prefix, 10)]


def test_the_report_gives_each_reason_and_the_share_is_of_what_cleaning_left(toy_run, tmp_path):
    good = good_pairs(6)
    faults = [("a", ""), ("a  b", "a b "), ("a", "A " * 1100)]
    prefix = write_text(tmp_path / "text", [*faults, *good, *good, ("a", "H G F E D")])
    flags = ["--remove-duplicates", "--filter-model", toy_run, "--keep"]
    log = prepare(prefix, tmp_path / "bin", *flags, 0.6)
    steps = [line.partition("cleaning: ")[2] for line in log.splitlines() if "cleaning: " in line]
    assert [step.partition(", at ")[0] for step in steps] == [
        "removed 6 duplicates",
        "removed 1 pairs with a blank side",
        "removed 1 pairs whose target is a copy of the source",
        "removed 1 pairs whose target is too long for the model",
        "removed 1 pairs that the model finds least likely",
        "kept 6 of 16 training pairs",
    ]
    assert "keeps 2 pairs that are copies" in prepare(prefix, tmp_path / "all", *flags, 1)
    assert len(pairs(tmp_path / "all", "train")) == 10


def test_held_out_pairs_do_not_depend_on_the_filter(toy_run, tmp_path):
    prefix, flags = write_text(tmp_path / "text", good_pairs(30)), ["--hold-out-valid", 10]
    prepare(prefix, tmp_path / "plain", *flags)
    prepare(prefix, tmp_path / "bin", *flags, "--filter-model", toy_run, "--keep", 0.5)
    assert pairs(tmp_path / "bin", "valid") == pairs(tmp_path / "plain", "valid")
    assert len(pairs(tmp_path / "bin", "train")) == 10


def test_a_folder_is_reused_only_for_the_same_weights_and_share(toy_run, tmp_path):
    prefix, model = write_text(tmp_path / "text", good_pairs(10)), tmp_path / "model.safetensors"

    def run(checkpoint, share, status=0):
        shutil.copy(toy_run / f"{checkpoint}.safetensors", model)
        flags = ["--filter-model", model, "--keep", share]
        return prepare(prefix, tmp_path / "bin", *flags, status=status)

    run("checkpoint12", 0.5)
    assert "is prepared already" in run("checkpoint12", 0.5)
    assert "other settings" in run("checkpoint12", 0.7, status=2)
    assert "other settings" in run("checkpoint10", 0.5, status=2)


def test_a_fairseq_model_needs_its_dictionaries_beside_it(tmp_path):
    model = shutil.copy(FIXTURES / "post_norm.pt", tmp_path)
    data = FIXTURES / "separate"
    train = pairs(data, "train")[:20]
    prefix, flags = write_text(tmp_path / "text", train), ["--filter-model", model, "--keep", 0.5]
    assert "beside it" in prepare(prefix, tmp_path / "bin", *flags, status=2)
    for file in data.glob("dict.*.txt"):
        shutil.copy(file, tmp_path)
    prepare(prefix, tmp_path / "bin", *flags)
    assert pairs(tmp_path / "bin", "train") == [
        train[n] for n in likeliest(model, prefix, 10, data)
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--filter-model RUN", "Add --keep"),
        ("--keep 0.5", "Add --filter-model"),
        ("--filter-model RUN --keep 80", "--keep"),
        ("--filter-model RUN --keep 0", "--keep"),
        ("--filter-model nowhere --keep 0.5", "--filter-model: "),
        ("--filter-model RUN --keep 0.5 --only-source", "Leave it out with --only-source"),
        ("--filter-model RUN --keep 0.5 -s en -t de", "cannot score en to de"),
        ("--lang-codes de=deu_Latn", "only for --filter-model"),
    ],
)
def test_wrong_flags_are_refused_before_any_work(flags, message, toy, toy_run, tmp_path):
    words = [toy_run if word == "RUN" else word for word in flags.split()]
    assert message in prepare(toy / "train", tmp_path / "bin", *words, status=2)
    assert not (tmp_path / "bin").exists()


def test_a_known_corpus_is_filtered_in_its_own_direction(toy_run, tmp_path, monkeypatch):
    train = good_pairs(10)
    splits = {"train": train, "valid": train[:2], "test": train[:2]}
    monkeypatch.setattr(synthetic, "splits", lambda: splits)
    flags = ["--bpe", "none", f"data.filter_model={toy_run}", "data.keep=0.5"]
    in_process("prepare", "synthetic", "--destdir", tmp_path / "bin", *flags)
    best = likeliest(toy_run, write_text(tmp_path / "text", train), 5)
    assert pairs(tmp_path / "bin", "train") == [train[line] for line in best]


def test_a_decoder_only_model_filters(tmp_path):
    model, train = save_chat_model("qwen3", tmp_path / "llm"), good_pairs(10)
    prefix = write_text(tmp_path / "text", train)
    prepare(prefix, tmp_path / "bin", "--filter-model", model, "--keep", 0.5)
    best = likeliest(model, prefix, 5, "-s", "de", "-t", "en")
    assert pairs(tmp_path / "bin", "train") == [train[line] for line in best]


@pytest.mark.gpu
@pytest.mark.parametrize(("flags", "kind"), [([], "cuda"), (["--cpu"], "cpu")])
def test_the_model_runs_on_a_gpu_unless_told_not_to(flags, kind, toy_run, tmp_path, monkeypatch):
    kinds, scorer = [], filter_model.Scorer

    def noting_scorer(task, engine):
        kinds.extend(place.kind for place in engine.job.plan.places)
        return scorer(task, engine)

    monkeypatch.setattr(filter_model, "Scorer", noting_scorer)
    prefix = write_text(tmp_path / "text", good_pairs(10))
    prepare(prefix, tmp_path / "bin", "--filter-model", toy_run, "--keep", 0.5, *flags)
    assert kinds == [kind]
