import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetrain.data.opening import open_corpus
from pipetrain.schema import DataConfig
from tests.command import in_process
from tests.data.corpora import contents, ids, write_corpus
from tests.data.tables import tmx, tsv

NUMBERED = [(f"Satz {number}", f"sentence {number}") for number in range(60)]
SENTENCE = st.lists(st.sampled_from("ab"), max_size=3).map(" ".join)
PAIRS = st.lists(st.tuples(SENTENCE, SENTENCE), max_size=12)


def prepare(train, destdir, *flags, status=0):
    flags = ["--trainpref", train, "--destdir", destdir, "--bpe", "none", *flags]
    return in_process("prepare", "-s", "de", "-t", "en", *flags, status=status).stderr


def pairs(folder, name):
    corpus = open_corpus(DataConfig(path=str(folder)), [name])
    tokenizer, split = corpus.tokenizer, corpus.splits[name]
    if name != "train":
        sides = (folder / f"{name}.de-en.{lang}.txt" for lang in ("de", "en"))
        return list(zip(*(path.read_text().splitlines() for path in sides), strict=True))
    sides = (
        map(tokenizer.decode_source, ids(split.source)),
        map(tokenizer.decode, ids(split.target)),
    )
    return list(zip(*sides, strict=True))


def test_each_step_reports_what_it_removed(tmp_path):
    kept = [
        ("Tür", "door"),
        ("a b c", "x y"),
        ("Tür", "gate"),
        ("我们今天去学校。", "We go to school"),
    ]
    duplicates = [("Tür", "door"), (" Tu\u0308r", "door "), ("a  b c", "x y")]
    uneven, leaked = [("a b c d", "x y"), ("a", "")], [("Hund", "dog"), ("Hund", "hound")]
    train = [*kept[:2], *duplicates, *uneven, *leaked, ("Kuh", "cat"), *kept[2:]]
    valid = [("Hund", "dog"), ("Hund", "dog"), ("", "a b c d")]
    text = write_corpus(tmp_path / "text", train=train, valid=valid, test=[("Katze", "cat")])
    flags = ["--remove-duplicates", "--max-length-ratio", 1.5, "--remove-overlap"]
    flags += ["--validpref", text / "valid", "--testpref", text / "test"]
    log = prepare(text / "train", tmp_path / "bin", *flags)
    assert [line.partition("cleaning: ")[2] for line in log.splitlines() if "cleaning" in line] == [
        "removed 3 duplicates",
        "removed 1 pairs with a blank side",
        "removed 1 pairs of a length ratio over 1.5",
        "removed 1 pairs that occur in valid",
        "removed 1 more that share one side with valid",
        "removed 0 pairs that occur in test",
        "removed 1 more that share one side with test",
        "kept 4 of 12 training pairs",
    ]
    assert pairs(tmp_path / "bin", "train") == kept and pairs(tmp_path / "bin", "valid") == valid
    assert "prepared already" in prepare(text / "train", tmp_path / "bin", *flags)
    assert "other settings" in prepare(text / "train", tmp_path / "bin", *flags[1:], status=2)


@settings(max_examples=20)
@given(PAIRS, PAIRS, st.sampled_from([1, 1.5, 2]))
def test_cleaning_agrees_with_plain_python(tmp_path_factory, train, valid, ratio):
    train = [*train, ("c", "c")]
    folder = write_corpus(tmp_path_factory.mktemp("text"), train=train, valid=valid)
    flags = ["--remove-duplicates", "--max-length-ratio", ratio, "--remove-overlap"]
    prepare(folder / "train", folder, "--validpref", folder / "valid", *flags)

    def stays(pair):
        shorter, longer = sorted(len(side.split()) for side in pair)
        shared = any(pair[side] == other[side] for other in valid for side in (0, 1))
        return shorter and longer <= ratio * shorter and not shared

    assert pairs(folder, "train") == list(filter(stays, dict.fromkeys(train)))


def test_a_hold_out_follows_from_the_seed_and_the_pairs_alone(tmp_path):
    def split(name, content, *flags):
        (tmp_path / name).write_bytes(content)
        destdir = tmp_path / f"{name}.bin"
        prepare(tmp_path / name, destdir, "--hold-out-valid", 10, "--hold-out-test", 5, *flags)
        return [pairs(destdir, split) for split in ("train", "valid", "test")]

    train, valid, test = split("a.tsv", tsv([*NUMBERED * 2, ("", "blank")]))
    assert (len(train), len(valid), len(test)) == (91, 10, 5)
    assert sorted({*train[:-1]} | {*valid} | {*test}) == sorted(NUMBERED)
    assert not {*train} & {*valid, *test}
    shuffled = random.Random(0).sample(NUMBERED, 60)
    _, same, more = split("b.tmx", tmx(shuffled), "--seed", 1, "--hold-out-test", 8)
    assert {*same} == {*valid} and {*more} > {*test}
    assert {*split("c.tsv", tsv(NUMBERED), "--seed", 2)[1]} != {*valid}


def test_a_named_corpus_is_cleaned_too(tmp_path):
    flags = ["--bpe", "none", "--remove-duplicates", "--destdir", tmp_path]
    in_process("prepare", "synthetic", *flags)
    train = pairs(tmp_path, "train")
    assert 1000 < len(train) == len(set(train)) <= 20_000
    assert b'"remove_duplicates": true' in contents(tmp_path)["pipetrain.json"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hold-out-valid 50 --hold-out-test 10", "has 60 different pairs to draw from"),
        ("--hold-out-valid -1", "at least 0"),
        ("--hold-out-valid 5 --validpref a.tsv", "has a valid split"),
        ("--max-length-ratio 0.5", "at least 1"),
        ("--max-length-ratio nan", "at least 1"),
        ("--max-length-ratio 2 --only-source", "compares two sides"),
        ("--remove-overlap", "needs something to compare with"),
        ("--remove-overlap --testpref a.tsv", "leaves none of the 60 pairs of a.tsv"),
    ],
)
def test_refusals_leave_nothing(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.tsv").write_bytes(tsv(NUMBERED))
    assert message in prepare("a.tsv", "bin", *flags.split(), status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["a.tsv"]
