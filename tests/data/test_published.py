"""Corpora under the names and in the formats that they are published in, through the commands."""

import bz2
import gzip
import lzma

import pytest

from pipetrain.data.opening import open_corpus
from pipetrain.data.tables.table import Table
from pipetrain.errors import UserError
from tests.command import in_process
from tests.data.corpora import PAIRS, contents, de_en, ids, write_corpus
from tests.data.tables import WRITERS, parquet, tsv
from tests.toy import history

SPLITS = {"train": PAIRS[:50], "valid": PAIRS[50:65], "test": PAIRS[65:]}
PACK = {"gz": gzip.compress, "xz": lzma.compress, "bz2": bz2.compress}


def seen(folder, **settings):
    corpus = open_corpus(de_en(folder, bpe="none", **settings), list(SPLITS))
    splits = corpus.splits.values()
    return corpus.tokenizer, [(ids(s.source), ids(s.target), s.references()) for s in splits]


def prepared(destdir, train, valid):
    flags = ["--trainpref", train, "--validpref", valid, "--destdir", destdir, "--bpe", "none"]
    in_process("prepare", "-s", "de", "-t", "en", *flags)
    return {name: data for name, data in contents(destdir).items() if name != "pipetrain.json"}


@pytest.fixture
def plain(tmp_path):
    return write_corpus(tmp_path / "plain", **SPLITS)


@pytest.mark.parametrize("ending", ["tsv.xz", "CSV", "jsonl.bz2", "parquet", "tmx.gz"])
def test_a_table_gives_what_two_files_do(plain, tmp_path, ending):
    kind, _, packing = ending.lower().partition(".")
    for name, pairs in zip(["train", "dev", "test"], SPLITS.values(), strict=True):
        content = PACK.get(packing, bytes)(WRITERS[kind](pairs))
        (tmp_path / f"{name}.{ending}").write_bytes(content)
    assert seen(tmp_path) == seen(plain)
    files = prepared(tmp_path / "one", tmp_path / "train", tmp_path / f"dev.{ending}")
    assert files == prepared(tmp_path / "two", plain / "train", plain / "valid.de")


def test_training_on_a_table_and_translating_a_compressed_file(train, toy, tmp_path):
    def lines(name):
        return (toy / name).read_text().splitlines()

    for name in ("train", "valid"):
        pairs = zip(lines(f"{name}.de"), lines(f"{name}.en"), strict=True)
        (tmp_path / f"{name}.tsv").write_bytes(tsv(pairs))
    for name, data in {"table": tmp_path, "plain": toy}.items():
        train("--max-epoch", 1, "--eval-bleu", name=name, data=data)
    assert history(tmp_path / "table") == history(tmp_path / "plain")
    (tmp_path / "in.xz").write_bytes(lzma.compress((toy / "test.de").read_bytes()))
    packed, unpacked = (
        in_process("translate", "--cpu", "--path", tmp_path / "table", "--input", path).stdout
        for path in (tmp_path / "in.xz", toy / "test.de")
    )
    assert packed == unpacked and packed.count("\n") == 12


@pytest.mark.parametrize(
    "names",
    [
        ("train.{}.xz", "dev.{}.bz2", "test.{}"),
        ("train.de-en.{}", "dev.en-de.{}", "test.de-en.{}.gz"),
        ("Europarl.de-en.{}", "valid.{}", "test2016.de-en.{}"),
    ],
)
def test_other_names_for_plain_files(plain, tmp_path, names):
    (tmp_path / "Europarl.de-fr.de").write_text("Another pair of languages\n")
    for split, name in zip(SPLITS, names, strict=True):
        for lang in ("de", "en"):
            pack = PACK.get(name.rpartition(".")[2], bytes)
            (tmp_path / name.format(lang)).write_bytes(
                pack((plain / f"{split}.{lang}").read_bytes())
            )
    assert seen(tmp_path, target_lang=None) == seen(plain)
    prefixes = [tmp_path / name.partition(".")[0] for name in names[:2]]
    expected = prepared(tmp_path / "two", plain / "train", plain / "valid")
    assert prepared(tmp_path / "one", *prefixes) == expected


def test_the_parts_of_a_hub_dataset(plain, tmp_path):
    for name, pairs in {
        "train-00000-of-00002": PAIRS[:20],
        "train-00001-of-00002": PAIRS[20:50],
        "validation-00000-of-00001": SPLITS["valid"],
        "test-00000-of-00001": SPLITS["test"],
    }.items():
        (tmp_path / f"{name}.parquet").write_bytes(parquet(pairs, nested=True))
    assert seen(tmp_path) == seen(plain)
    (tmp_path / "train-00000-of-00002.parquet").unlink()
    with pytest.raises(UserError, match=r"is one of 2 parts, but .* holds 1"):
        seen(tmp_path)


def test_plain_files_come_before_what_they_were_made_from(plain, log):
    before = seen(plain)
    for name in ("train.tsv", "train.de.xz", "dev.tsv", "train.de-en.de", "Europarl.de-en.de"):
        (plain / name).write_bytes(b"\xff")
    assert seen(plain) == before and "train.tsv is unused" in log.text


def test_a_table_is_read_once_and_again_when_it_has_changed(tmp_path, monkeypatch):
    def references():
        return open_corpus(de_en(tmp_path, bpe="none"), ["train"]).splits["train"].references()

    (path := tmp_path / "train.tsv").write_text("Hund\tdog\n")
    assert references() == ["dog"]
    pairs = Table._rows
    with monkeypatch.context() as patch:
        patch.setattr(
            Table, "_rows", lambda table: (path.write_text("Kuh\tcow\n"), pairs(table))[1]
        )
        assert references() == ["dog"]
        path.write_text("Katze\tcat\n")
        with pytest.raises(UserError, match=r"train\.tsv changed while"):
            references()
    assert references() == ["cow"]


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({"train.tsv": "a\tb"}, "", "both languages in one TSV file"),
        ({"train.tsv": "a\tb", "train.csv": "a,b"}, "-s de -t en", "found both"),
        ({"train.xlsx": ""}, "-s de -t en", "train.xlsx is in the XLSX format"),
        ({"train.csv": "de,en\n"}, "-s de -t en", "found no text in {}/train.csv"),
        ({"train.tsv": "a\tb\n\nc"}, "-s de -t en", "{}/train.tsv, line 3, has 1 of the 2"),
        ({"train.tsv": "a\t\n"}, "-s de -t en --bpe none", "{}/train.tsv has an empty column 2"),
    ],
)
def test_refusals_name_the_users_file(tmp_path, files, flags, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    flags = [*flags.split(), "--cpu", "--disable-validation", "--save-dir", tmp_path / "run"]
    assert message.format(tmp_path) in in_process("train", tmp_path, *flags, status=2).stderr
