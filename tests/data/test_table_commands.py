"""Tables through the commands: --columns, mixtures, --input, and files that cannot be read."""

import json

import pytest

from pipetrain.cli.reading import read_pairs, read_sources
from pipetrain.data.opening import open_corpus
from pipetrain.data.training_data import open_training_data
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig
from pipetrain.schema.corpora import check_corpus
from tests.command import in_process
from tests.data.corpora import PAIRS, de_en
from tests.data.tables import WRITERS, sheet, tsv

LANGS = "de", "en"
FEW = PAIRS[:4]
SOURCES = [source for source, _ in FEW]


def written(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def prepare(tmp_path, file, *flags, status=0):
    flags = ["-s", "de", "-t", "en", "--bpe", "none", "--destdir", tmp_path / "bin", *flags]
    return in_process("prepare", "--trainpref", file, "--validpref", file, *flags, status=status)


@pytest.mark.parametrize("name", ["pairs.tsv", "deu.txt"])
def test_prepare_takes_columns(tmp_path, name):
    prepare(tmp_path, written(tmp_path / name, tsv(p[::-1] for p in FEW)), "--columns", "2,1")
    assert (tmp_path / "bin/valid.de-en.de.txt").read_text().splitlines() == SOURCES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "Hund\tdog\n", "ends in neither a language nor a table's format"),
        ("a.po", 'msgid "dog"\n', "is in the PO format"),
        ("a.csv", "de,en\nHund,\nKatze,\n", "the column for en of {} is empty in every row"),
        ("a.jsonl", '{"de": "", "en": "dog"}', "the column for de of {} is empty in every row"),
    ],
)
def test_a_refusal_names_the_cause(tmp_path, name, content, message):
    path = written(tmp_path / name, content)
    assert message.format(path) in prepare(tmp_path, path, status=2).stderr


def test_a_folders_unread_file_is_named(tmp_path):
    written(tmp_path / "train.de.txt", "Hund\n")
    with pytest.raises(UserError, match=r"the name of .*train\.de\.txt ends in neither"):
        open_corpus(de_en(tmp_path), ["train"])


@pytest.mark.parametrize("header", [[], [("source", "target")]])
def test_a_table_listed_twice_is_refused_until_its_entries_have_columns(tmp_path, header):
    def opened(**second):
        entries = [{"source_lang": "de", "target_lang": "en"}, {"source_lang": "en"} | second]
        corpora = [check_corpus(entry | {"path": str(tmp_path)}, "entry") for entry in entries]
        return open_training_data(DataConfig(corpora=corpora, bpe="none"), False, None)

    written(tmp_path / "train.tsv", tsv(header + FEW))
    with pytest.raises(UserError, match=r"de to en and for en to de.*columns: \[2, 1\]"):
        opened(target_lang="de")
    there, back = opened(target_lang="de", columns=[2, 1]).mixture.parts
    assert there.sources() == back.references() == SOURCES


def test_a_known_corpus_is_not_fetched_among_a_users_files(tmp_path):
    written(tmp_path / "pairs.de", "Hund\n")
    with pytest.raises(UserError, match=r"holds pairs\.de but no training data"):
        open_corpus(de_en(tmp_path, corpus="synthetic"), ["train"])
    assert [path.name for path in tmp_path.iterdir()] == ["pairs.de"]


@pytest.mark.parametrize("ending", WRITERS)
def test_a_table_is_an_input_a_reference_or_both(tmp_path, ending):
    table = written(tmp_path / f"a.{ending}", WRITERS[ending](FEW))
    text = written(tmp_path / "a.de", "\n".join(SOURCES))
    assert list(read_sources(table, LANGS, None)) == SOURCES
    for names in ((table, None), (table, table), (text, table)):
        assert list(read_pairs(*names, LANGS, None)) == FEW


def test_an_input_keeps_a_line_for_each_row(tmp_path):
    records = [
        {"id": 1, "text": "Hund"},
        {"id": 2, "text": None},
        {},
        {"de": "Kuh", "translation": None},
    ]
    path = written(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)))
    assert list(read_sources(path, LANGS, None)) == ["Hund", "", "", "Kuh"]
    path = written(tmp_path / "a.csv", sheet([["text"], ["Ja, gern"], ["Nein"]]))
    assert list(read_sources(path, LANGS, None)) == ["Ja, gern", "Nein"]


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.jsonl", '{"title": "Der Hund", "body": "Er bellt."}', None, "'body'.*--columns"),
        ("a.csv", "Ja, gern\nNein, danke\n", None, "several columns.*--columns"),
        ("a.tsv", "Ja\tYes\nSo\tso\tWell\nNein\tNo\n", None, "line 2, has 3 cells"),
        ("a.xlf", "<xliff/>", None, "XLF format"),
        ("a.txt", "Hund\n", ["1"], "read as plain text"),
    ],
)
def test_an_input_that_is_not_plain_is_refused(tmp_path, name, content, columns, message):
    with pytest.raises(UserError, match=message):
        list(read_sources(written(tmp_path / name, content), LANGS, columns))


def test_translate_and_evaluate_read_the_named_columns(train, toy, tmp_path):
    def output(command, *flags):
        flags = ["--path", tmp_path / "run", "--cpu", "--beam", 1, "--max-len-b", 4, *flags]
        return in_process(command, *flags).stdout

    sides = [(toy / f"test.{lang}").read_text().splitlines() for lang in LANGS]
    for name in ("train", "valid", "test"):
        written(tmp_path / f"{name}.tsv", tsv(zip(*reversed(sides), strict=True)))
    train("--max-update", 2, "--columns", "2,1", data=tmp_path)
    records = [json.dumps({"title": "a b", "body": line}) for line in sides[0]]
    table = ["--input", written(tmp_path / "in.jsonl", "\n".join(records)), "--columns", "body"]
    assert output("translate", *table) == output("translate", "--input", toy / "test.de")
    plain = ["--input", toy / "test.de", "--reference", toy / "test.en"]
    table = ["--input", tmp_path / "test.tsv", "--columns", "2,1"]
    losses = [json.loads(output("evaluate", "--json", *f))["loss"] for f in (plain, table, [])]
    assert losses == [losses[0]] * 3
