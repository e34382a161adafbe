"""Rejected translations stay beside their pairs, in every format and through every step."""

import csv
import gzip
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetrain.config import ConfigRequest
from pipetrain.data.training_data import open_training_data
from pipetrain.errors import UserError
from pipetrain.loading.batches import Loader
from pipetrain.models.task import Task
from tests.command import in_process
from tests.preference.corpus import replace_line, spoil, write_preferences
from tests.toy import contents

ROWS = [
    ("Ein Hund, der bellt.", "A dog that barks.", "A dog, the barks."),
    ("Ein Haus.", "A house.", "A home that."),
]


def opened(folder, validates=False, **changes):
    data = {"path": str(folder), "source_lang": "de", "target_lang": "en", "bpe": "none"}
    data |= {"preference": "cpo"} | changes
    config = ConfigRequest.read(
        flags={f"data.{key}": value for key, value in data.items()}
    ).config()
    return config, open_training_data(config.data, validates, None)


def rows_of(split, tokenizer):
    return [
        tuple(tokenizer.decode(side[line]) for side in split.sides) for line in range(len(split))
    ]


def read(folder, **changes):
    """The rows of train, through a vocabulary that can spell anything."""
    data = opened(folder, bpe="sentencepiece", **changes)[1]
    return rows_of(data.mixture.parts[0], data.tokenizer)


def write_table(path, header, rows=ROWS):
    records = [dict(zip(header, row, strict=False)) for row in rows]
    if path.suffix == ".parquet":
        arrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
        parquet.write_table(arrow.Table.from_pylist(records), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    else:
        with path.open("w", newline="") as file:
            writer = csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writerows([header, *rows] if header else rows)
    return path.parent


@pytest.mark.parametrize("ending", ["tsv", "csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    "header",
    [
        "de en rejected",
        "source target Rejected",
        "prompt chosen rejected",
        "German chosen_translation rejected_translation",
        "text_de chosen_en rejected_en",
    ],
)
def test_a_tables_columns_are_found_by_name_in_any_order(ending, header, tmp_path):
    shuffled = [(row[2], "0.5", row[0], row[1]) for row in ROWS]
    source, target, rejected = header.split()
    write_table(
        tmp_path / f"train.{ending}", [rejected, "rejected_score", source, target], shuffled
    )
    assert read(tmp_path) == ROWS
    assert read(tmp_path, preference=None) == [row[:2] for row in ROWS]


def test_chosen_outranks_a_reference_only_with_preferences(tmp_path):
    rows = [(*row, "The reference.") for row in ROWS]
    write_table(tmp_path / "train.jsonl", ["de", "chosen", "rejected", "en"], rows)
    assert read(tmp_path) == ROWS
    assert read(tmp_path, preference=None) == [(row[0], row[3]) for row in rows]


@pytest.mark.parametrize(
    ("name", "header", "columns"),
    [
        ("train.tsv", [], "1,2,3"),
        ("train.csv", "abc", "a,b,c"),
        ("train.parquet", ["a", "b", "rejected"], "a,b"),
    ],
)
def test_columns_may_name_the_rejected_translation(name, header, columns, tmp_path):
    assert read(write_table(tmp_path / name, list(header)), columns=columns.split(",")) == ROWS


@pytest.mark.parametrize("name", ["train.tsv", "train.csv", "train.jsonl", "train.parquet"])
def test_a_row_without_a_rejected_translation_moves_no_other(name, tmp_path):
    rows = [ROWS[0], ("Gut.", "Good."), ("", "", "Alone."), ROWS[1]]
    write_table(tmp_path / name, ["de", "en", "rejected"], rows)
    assert read(tmp_path) == [ROWS[0], ("Gut.", "Good.", ""), ROWS[1]]


@pytest.mark.parametrize(
    ("header", "third", "message"),
    [
        ("de en notes", "A note.", "found none in .*train.csv. Add a column or key `rejected`"),
        ("de en rejected", "", "found none in"),
        ("de en rejected", "FALSE", "only says yes or no"),
        ("de en rejected rejected_en", "One.", "has both 'rejected' and 'rejected_en'"),
    ],
)
def test_a_table_without_clear_rejected_translations_is_refused(header, third, message, tmp_path):
    write_table(tmp_path / "train.csv", header.split(), [(*row[:2], third) for row in ROWS])
    with pytest.raises(UserError, match=message):
        read(tmp_path)
    assert read(tmp_path, preference=None) == [row[:2] for row in ROWS]


def test_a_missing_or_misaligned_file_is_refused_only_with_preferences(tmp_path):
    write_preferences(tmp_path, ["valid"])
    with pytest.raises(UserError, match=r"found no train\.rejected\.en beside"):
        opened(tmp_path)
    (tmp_path / "train.rejected.en").write_text("A\nB\n")
    with pytest.raises(UserError, match=r"has 72 lines, but .*train\.rejected\.en has 2"):
        opened(tmp_path)
    assert opened(tmp_path, preference=None)[1].mixture.parts[0].rejected is None


def test_published_names_compression_and_a_changed_file(tmp_path):
    for ending, lines in zip(("de", "en", "rejected.en"), zip(*ROWS, strict=True), strict=True):
        (tmp_path / f"news.de-en.{ending}.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    assert read(tmp_path) == ROWS
    (tmp_path / "news.de-en.rejected.en.gz").write_bytes(gzip.compress(b"One.\r\nTwo.\r\n"))
    assert [row[2] for row in read(tmp_path)] == ["One.", "Two."]


def test_the_same_pairs_are_held_out_and_keep_their_rejected_translations(tmp_path):
    write_preferences(tmp_path, ["train"])
    for path in tmp_path.glob("valid.*"):
        path.unlink()
    data, plain = (opened(tmp_path, True, preference=method)[1] for method in ("cpo", None))
    for name in ("train", "valid"):
        pairs = rows_of(plain.corpora[0].splits[name], plain.tokenizer)
        assert rows_of(data.corpora[0].splits[name], data.tokenizer) == [
            (*p, spoil(p[1])) for p in pairs
        ]


@settings(max_examples=15)
@given(
    st.lists(st.tuples(*[st.integers(0, 9)] * 3), max_size=30),
    st.integers(10, 60),
    st.integers(1, 4),
)
def test_batches_hold_each_usable_triple_once_within_their_budget(
    tmp_path_factory, lengths, budget, chunks
):
    folder = tmp_path_factory.mktemp("triples")
    rows = [
        [" ".join([str(n)] * count) for count in row] for n, row in enumerate([(1, 2, 3), *lengths])
    ]
    for ending, lines in zip(("de", "en", "rejected.en"), zip(*rows, strict=True), strict=True):
        (folder / f"train.{ending}").write_text("".join(f"{line}\n" for line in lines))
    config, data = opened(folder, max_tokens=budget, joined_dictionary=True)
    config.model.max_target_positions = 8
    loader, seen = Loader(data.mixture, Task(config, data.tokenizer), training=True), []
    for (batch,) in loader.epoch(1, 0, 1, chunks):
        triples = []
        for chunk in (pairs.to("cpu") for pairs in batch):
            sides = (chunk.source.tokens, chunk.source), (chunk.labels, chunk.target)
            sources, targets = (
                [data.tokenizer.decode(ids.numpy()) for ids in flat.split(packed.lengths.tolist())]
                for flat, packed in sides
            )
            half = len(sources) // 2
            assert sources[:half] == sources[half:]
            triples += map(list, zip(sources, targets[:half], targets[half:], strict=False))
        for tokens in (sum(c.source_tokens for c in batch), sum(c.target_tokens for c in batch)):
            assert tokens <= budget or len(triples) == 1
        assert loader.count([batch]).tokens == sum(len(row[1].split()) + 1 for row in triples)
        seen += triples
    assert sorted(seen) == sorted(
        row for row in rows if all(row) and max(len(text.split()) for text in row[1:]) < 8
    )


def test_skipped_pairs_are_counted(train, tmp_path):
    data = write_preferences(tmp_path / "data")
    replace_line(data / "train.rejected.en", 4, " ")
    replace_line(data / "train.rejected.en", 6, "A " * 30)
    replace_line(data / "valid.rejected.en", 1, "")
    log = train("--preference", "cpo", "--max-update", 1, "--max-target-positions", 20, data=data)
    assert "train: kept 70 of 72 pairs; dropped 1 blank and 1 too long" in log
    assert "valid: 1 of the pairs have a blank rejected translation, the first on line 2" in log


def prepare(text, destdir, *flags, status=0):
    common = ["-s", "de", "-t", "en", "--bpe", "none", "--joined-dictionary", "--destdir", destdir]
    return in_process(
        "prepare", "--trainpref", text / "train", *common, *flags, status=status
    ).stderr


@pytest.mark.parametrize("as_table", [False, True])
def test_prepare_cleans_whole_triples(as_table, tmp_path):
    rows = [(f"a {n}", f"A {n}", f"{n} A") for n in range(9)]
    rows += [rows[0], (*rows[1][:2], "A A"), ("a", "A A A A A", "A")]
    if as_table:
        write_table(tmp_path / "train.jsonl", ["de", "en", "rejected"], rows)
    for ending, lines in (
        () if as_table else zip(("de", "en", "rejected.en"), zip(*rows, strict=True), strict=True)
    ):
        (tmp_path / f"train.{ending}").write_text("\n".join(lines))
    cleaning = ["--remove-duplicates", "--max-length-ratio", 2]
    prepare(tmp_path, tmp_path / "all", "--preference", "dpo", *cleaning)
    data = opened(tmp_path / "all")[1]
    assert rows_of(data.mixture.parts[0], data.tokenizer) == [*rows[:9], rows[10]]


def test_a_prepared_folder_has_rejected_translations_only_if_they_were_asked_for(tmp_path):
    text = write_preferences(tmp_path / "text")
    prepare(text, tmp_path / "with", "--preference", "cpo", "--hold-out-valid", 5)
    data = opened(tmp_path / "with", True)[1]
    for split in data.corpora[0].splits.values():
        assert all(
            rejected == spoil(target) for _, target, rejected in rows_of(split, data.tokenizer)
        )
    with pytest.raises(UserError, match=r"into de, but train of .* was prepared without them"):
        opened(tmp_path / "with", source_lang="en", target_lang="de")
    prepare(text, tmp_path / "plain")
    before = contents(tmp_path / "plain")
    assert not any("rejected" in path.name for path in before)
    assert "already holds" in prepare(text, tmp_path / "plain", "--preference", "cpo", status=2)
    (text / "train.rejected.en").unlink()
    assert "prepared already" in prepare(text, tmp_path / "plain")
    assert "no train.rejected.en" in prepare(
        text, tmp_path / "new", "--preference", "cpo", status=2
    )


def test_rejected_text_that_was_edited_after_preparing_is_refused(tmp_path):
    prepare(write_preferences(tmp_path), tmp_path, "--preference", "cpo")
    os.utime(tmp_path / "train.rejected.en", (2e9, 2e9))
    opened(tmp_path)
    replace_line(tmp_path / "train.rejected.en", 5, "H H H")
    with pytest.raises(UserError, match=r"train\.rejected\.en changed after train was prepared"):
        opened(tmp_path)
    opened(tmp_path, preference=None)
