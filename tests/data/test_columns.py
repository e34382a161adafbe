"""Which columns of a table are the pair, and what a row means beside the others."""

import csv
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetrain.data.tables.table import Table
from pipetrain.errors import UserError
from tests.data.tables import parquet_of, sheet, tsv
from tests.data.test_tables import memory, variants

PAIRS = [
    ("Der Zug hat Verspätung.", "The train is late."),
    ("Ist der Tee kalt?", "Is the tea cold?"),
    ("Das Fenster ist offen.", "The window is open."),
    ("Die Lampe ist kaputt.", "The lamp is broken."),
]
CELLS = {
    "de": [german for german, _ in PAIRS],
    "en": [english for _, english in PAIRS],
    "fr": ["Le train est en retard.", "Le thé est froid ?", "La porte est ouverte.", "Il pleut."],
    "number": ["1", "2", "3", "4"],
    "score": ["0.91", "1.04", "0.5", "0.77"],
    "date": [f"2024-01-0{day} 10:00" for day in range(1, 5)],
    "url": [f"https://example.org/page/{name}" for name in "abcd"],
    "key": ["menu.open", "menu.close", "BTN_OK", "doc7"],
    "deu": ["deu", "deu_Latn", "deu", "deu"],
    "eng": ["eng"] * 4,
    "domain": ["news", "legal", "news", "news"],
    "credit": [f"CC-BY 2.0 (France) Attribution: tatoeba.org #{n} (CM)" for n in range(4)],
    "note": ["", "checked by Ann", "", ""],
    "empty": [""] * 4,
}


def rows(layout, header=None):
    body = zip(*(CELLS[name] for name in layout.split()), strict=True)
    return [*([header.split(",")] if header else []), *body]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("columns")

    def read(name, content, langs=("de", "en"), columns=()):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        table = Table((folder / name,), langs, columns)
        return [(source.decode(), target.decode()) for source, target in table.pairs()]

    return read


def in_each_format(layout, header):
    table = rows(layout, header)
    yield from {"a.tsv": tsv(table), "a.csv": sheet(table)}.items()
    if header:
        records = [dict(zip(table[0], row, strict=True)) for row in table[1:]]
        yield "a.jsonl", "\n".join(map(json.dumps, records))
        yield "a.parquet", parquet_of(pyarrow.Table.from_pylist(records))


@pytest.mark.parametrize(
    ("layout", "header"),
    [
        *((layout, None) for layout in ("deu eng de en", "eng deu en de", "url url de en")),
        *((layout, None) for layout in ("number de number en", "score de en", "empty de en")),
        *((layout, None) for layout in ("key date domain de en", "de en credit", "de en note")),
        ("en de", "English words/sentences,German words/sentences"),
        ("en de", "Englischer Satz,Deutscher Satz"),
        ("en de url", "clean_en,clean_de,url_de"),
        ("en de", "Source (English),Target (German)"),
        ("en de", "Translation,Original"),
        ("de en", "text,summary"),
        ("domain de en", "source,input,output"),
        ("deu eng de en", "source,target,source_string,target_string"),
        ("number eng deu en de", "id,sourceLang,targetLang,sourceString,targetString"),
        ("url url en de", "de,en,English,German"),
    ],
)
def test_a_column_without_sentences_is_never_a_side(read, layout, header):
    for name, content in in_each_format(layout, header):
        assert read(name, content) == PAIRS


@pytest.mark.parametrize(
    ("layout", "header", "columns"),
    [
        ("de fr en", None, ("1", "3")),
        ("number fr en de", None, ("4", "3")),
        ("eng eng de en", None, ("3", "4")),
        ("de en", "sentence1,sentence2", ("sentence1", "SENTENCE2")),
        ("de en", "sentence1,sentence2", ("1", "2")),
        ("number en de", "Nr,Hin,Her", ("3", "Hin")),
        ("number en de", "Nr,Hin,Her", ("3", "2")),
        ("fr en de", "French phrases,English phrases,Last", ("Last", "2")),
        ("url en de", "de,en,other", ("other", "en")),
    ],
)
def test_where_the_choice_is_not_plain_columns_settles_it(read, layout, header, columns):
    for name, content in in_each_format(layout, header):
        with pytest.raises(UserError, match=f"{name}.*{rows(layout, header)[0][0]}.*--columns"):
            read(name, content)
        assert read(name, content, columns=columns) == PAIRS


@pytest.mark.parametrize("lang", ["id", "no"])
def test_row_numbers_are_not_the_language_of_that_code(read, lang):
    for layout, header in (("number de", f"{lang},de"), ("key de en", f"{lang},de,other")):
        for name, content in in_each_format(layout, header):
            with pytest.raises(UserError, match=f"in its (column|key) '{lang}', where sentences"):
                read(name, content, ("de", lang))
    assert read("a.csv", sheet(rows("number de en", f"{lang},de,{lang}")), ("de", lang)) == PAIRS
    records = [{lang: n, "translation": {"de": a, lang: b}} for n, (a, b) in enumerate(PAIRS)]
    assert read("a.jsonl", "\n".join(map(json.dumps, records)), ("de", lang)) == PAIRS
    content = parquet_of(pyarrow.Table.from_pylist(records))
    assert read("a.parquet", content, ("de", lang)) == PAIRS


@pytest.mark.parametrize(
    "pairs",
    [
        [("Deutsch", "German"), ("Englisch", "English"), ("Hund", "dog")],
        [("Ich lerne Deutsch", "I learn German"), *PAIRS],
        [("Eine Frage", "A question"), *PAIRS],
        [("Geh.", "Go."), ("Geh.", "Leave."), ("Geh.", "Go away."), ("Geh.", "Walk.")],
        [
            *((f"{number}.", f"{number}.") for number in range(300)),
            *((f"Satz {n}", f"Line {n}") for n in range(100)),
        ],
    ],
)
def test_ordinary_pairs_are_no_header_and_no_metadata(read, pairs):
    assert read("a.tsv", tsv(pairs)) == read("a.csv", sheet(pairs)) == pairs


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (("de",), "two different"),
        (("1", "1"), "two different"),
        (("0", "1"), "counted from 1"),
        (("de", "9"), "no column '9'"),
        (("de", "fr"), "no column 'fr'.*'de', 'en'"),
    ],
)
def test_wrong_columns(read, columns, message):
    with pytest.raises(UserError, match=message):
        read("a.tsv", tsv(rows("de en", "de,en")), columns=columns)


@pytest.mark.parametrize("at", [0, 3])
@pytest.mark.parametrize(
    ("layout", "header"),
    [("de en", None), ("de en score", None), ("de en empty", "de,en,note"), ("de en", "de,en")],
)
def test_a_row_with_a_tab_in_a_sentence_is_left_out_and_counted(read, log, layout, header, at):
    table = [list(row) for row in rows(layout, header)]
    table[at + bool(header)][0] = "Erste Hälfte\tzweite Hälfte"
    assert read("a.tsv", tsv(table)) == PAIRS[:at] + PAIRS[at + 1 :]
    assert f"left out 1 of its rows for having more than {len(table[-1])} cells" in log.text


def test_a_score_behind_some_rows_is_no_such_tab(read):
    assert read("a.tsv", tsv([PAIRS[0], (*PAIRS[1], "0.5"), *PAIRS[2:]])) == PAIRS


CELL = st.sampled_from(["Ja gern", '"Ja gern"', '"Ja, so gern"', "Ja, so gern", '"Ja ""so"" gern"'])


@settings(max_examples=60)
@given(st.lists(st.tuples(CELL, CELL), min_size=2, max_size=4), st.integers(0, 1))
def test_a_comma_in_one_row_never_changes_another(read, table, side):
    def first_rows(table):
        try:
            return read("a.tsv", tsv(table))[:-1]
        except UserError as error:
            assert "whole cells in quotes" in str(error)
            return None

    last = [
        cell.replace("Ja", "Ja, ja") if at == side else cell for at, cell in enumerate(table[-1])
    ]
    before, after = first_rows(table), first_rows([*table[:-1], last])
    assert before == after or None in (before, after)


@pytest.mark.parametrize("added", ['Die 5" Diskette\tThe disk\n', "Hund\tdog\n"])
def test_a_row_added_to_a_spreadsheets_file_never_changes_the_others(read, added):
    content = sheet(PAIRS * 9, delimiter="\t", quoting=csv.QUOTE_ALL)
    assert read("a.tsv", content) == PAIRS * 9
    with pytest.raises(UserError, match="whole cells in quotes, the first on line 1"):
        read("a.tsv", content + added.encode())


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ('<ph type="lb"/>', "un safe"),
        ("<ph>&lt;w:tab/></ph>", "un safe"),
        ("<ph>\\line </ph>", "un safe"),
        ('<ph x="1">{1}</ph>', "un safe"),
        ('<ept i="1">&lt;/li></ept><bpt i="2">&lt;li></bpt>', "un safe"),
        ('<ept i="1">&lt;/b></ept>', "unsafe"),
        ("<ph>&lt;/i></ph>", "unsafe"),
        ("<ph>&amp;shy;</ph>", "unsafe"),
    ],
)
def test_a_code_in_a_memory_keeps_words_apart_unless_it_is_a_font(read, code, expected):
    assert read("a.tmx", memory(variants(de="x", en=f"un{code}safe"))) == [("x", expected)]


def test_each_translation_in_a_unit_makes_a_pair(read):
    unit = variants(de="Setz dich.", en="Sit.") + variants(DE="Setzt euch.", en="Sit down.")
    assert read("a.tmx", memory(unit)) == [
        ("Setz dich.", "Sit."),
        ("Setz dich.", "Sit down."),
        ("Setzt euch.", "Sit."),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("text", ["\v", "&#x1F;", "&#2;"])
def test_a_forbidden_character_is_located(read, text, encoding):
    with pytest.raises(UserError, match=r"line 2, .* in column 30: .* forbids control characters"):
        read("a.tmx", memory(variants(de=f"a{text}b", en="c")).encode(encoding))


@pytest.mark.parametrize("compression", ["zstd", "none"])
def test_parquet_that_repeats_a_long_cell_is_refused_in_little_memory(tmp_path, compression):
    cells = pyarrow.DictionaryArray.from_arrays([0] * 1024, ["a " * 550_000])
    table, path = pyarrow.table({"de": cells, "en": ["b"] * 1024}), tmp_path / "a.parquet"
    pyarrow.parquet.write_table(table, path, compression=compression, store_schema=False)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="row 1, has a cell over the limit"):
            list(Table((path,), ("de", "en")).pairs())
        assert tracemalloc.get_traced_memory()[1] < 150e6
    finally:
        tracemalloc.stop()
