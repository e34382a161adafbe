"""A folder with nothing but training text trains, and validates on pairs that it never learns."""

import gzip
import json

import pytest

from pipetrain.data.training_data import open_training_data
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig
from tests.command import in_process, metrics
from tests.data.corpora import PAIRS, de_en, ids, write_corpus
from tests.data.tables import WRITERS


def opened(folder, validates=True, **settings):
    return open_training_data(de_en(folder, bpe="none", **settings), validates, None)


def lines(split):
    return list(zip(split.sources(), split.references(), strict=True))


def test_the_pairs_are_split_and_no_source_is_left_in_training(tmp_path, log):
    pairs = [*PAIRS, *((source, "Another translation") for source, _ in PAIRS), ("", "blank")]
    data = opened(write_corpus(tmp_path, train=pairs, train1=PAIRS[:40]))
    valid, train = lines(data.valid[0].split), [p for s in data.mixture.parts for p in lines(s)]
    assert len(valid) == 8 and set(valid) <= set(pairs) and log.text.count("held out") == 1
    sources = {source for source, _ in valid}
    assert train == [pair for pair in pairs if pair[0] not in sources] + PAIRS[:40]
    assert "" not in sources and not sources & {source for source, _ in train}


def test_the_choice_depends_on_neither_order_nor_format_nor_direction(tmp_path):
    expected = set(lines(opened(write_corpus(tmp_path / "a", train=PAIRS)).valid[0].split))
    (tmp_path / "train.csv").write_bytes(WRITERS["csv"](PAIRS[::-1]))
    assert set(lines(opened(tmp_path).valid[0].split)) == expected
    both = [
        {"path": str(tmp_path), "source_lang": s, "target_lang": t}
        for s, t in (("de", "en"), ("en", "de"))
    ]
    data = open_training_data(DataConfig(corpora=both, bpe="none"), True, None)
    assert {pair[::-1] for pair in lines(data.valid[1].split)} == expected


def test_nothing_is_held_out_unless_the_default_split_is_missing(tmp_path):
    write_corpus(tmp_path, train=PAIRS)
    assert len(opened(tmp_path, validates=False).mixture.parts[0]) == 80
    with pytest.raises(UserError, match=r"no news\.de"):
        opened(tmp_path, valid_subset="news")
    with pytest.raises(UserError, match=r"too few different pairs.*--disable-validation"):
        opened(write_corpus(tmp_path, train=PAIRS[:1] * 9))


def test_multi30ks_own_names_need_nothing_held_out(tmp_path):
    plain = opened(write_corpus(tmp_path / "plain"))
    for split, name in {"train": "train", "valid": "val", "test": "test_2016_flickr"}.items():
        for lang in ("de", "en"):
            text = (tmp_path / f"plain/{split}.{lang}").read_bytes()
            (tmp_path / f"{name}.{lang}.gz").write_bytes(gzip.compress(text))
    data = opened(tmp_path)
    assert ids(data.mixture.parts[0].source) == ids(plain.mixture.parts[0].source)
    assert lines(data.valid[0].split) == PAIRS[50:65]


def test_evaluate_finds_the_same_pairs_unless_the_run_learned_them(train, tmp_path):
    data = write_corpus(tmp_path / "text", train=PAIRS)
    flags = ["--split", "valid", "--cpu", "--json", "--beam", 1, "--max-len-b", 3]
    train("--max-update", 2, data=data)
    row = json.loads(in_process("evaluate", "--path", tmp_path / "run", *flags).stdout)
    assert row["sentences"] == 8
    assert row["loss"] == pytest.approx(metrics(tmp_path / "run", "valid")[-1]["loss"], abs=1e-3)
    train("--max-update", 2, "--disable-validation", data=data, name="all")
    refusal = in_process("evaluate", "--path", tmp_path / "all", *flags, status=2).stderr
    assert "has no valid.de" in refusal
