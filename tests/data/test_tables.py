"""Each reader gives back the pairs that were written, or names the file and the fault."""

import csv
import gzip
import sys

import pyarrow
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from pipetrain.data.tables.table import Table
from pipetrain.data.tables.tmx import MAX_UNIT_BYTES
from pipetrain.data.text import MAX_LINE_BYTES
from pipetrain.errors import UserError
from tests.data.tables import WRITERS, jsonl, parquet, parquet_of, sheet, tmx, tsv

TWO = [("Der Hund", "The dog"), ("Ja, gern", "Yes, please")]
MARKS = st.sampled_from(['"', '""', ",", ";", " ", "<b>", "&amp;", "\\", "'", "\x85", "\u2028"])
LETTERS = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=3)
# The first word keeps a sentence from being a header or a number.
SENTENCE = st.tuples(st.lists(MARKS | LETTERS, max_size=3), st.lists(MARKS | LETTERS, max_size=3))
SENTENCE = SENTENCE.map(lambda ends: "".join([*ends[0], "Wörter", *ends[1]]).strip(" "))
PAIRS = st.lists(st.tuples(SENTENCE, SENTENCE), min_size=1, max_size=5)
FEW = settings(max_examples=40)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(name, content, langs=("de", "en")):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(a.decode(), b.decode()) for a, b in Table((folder / name,), langs).pairs()]

    return read


@given(
    PAIRS,
    st.sampled_from([("csv", ","), ("csv", ";"), ("csv", "\t"), ("tsv", "\t")]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([("de", "en"), ("DE ", "En"), ("de-DE", "en_US"), ("German", "Englisch")]),
    st.permutations(range(3)),
    st.booleans(),
)
def test_a_spreadsheet_however_it_is_saved(read, pairs, kind, quoting, end, header, order, mark):
    rows = [(*header, "id"), *((*pair, number) for number, pair in enumerate(pairs))]
    rows = [[row[at] for at in order] for row in rows]
    rows = [*rows[:2], [], ["", "", ""], *rows[2:], ["", "", ""]]
    content = sheet(rows, delimiter=kind[1], quoting=quoting, lineterminator=end)
    assert read(f"a.{kind[0]}", b"\xef\xbb\xbf" * mark + content) == pairs


@given(PAIRS)
def test_quotes_in_a_published_tsv_are_text(read, pairs):
    # Unless nothing tells the file from a spreadsheet's.
    quoted = [cell for pair in pairs for cell in pair if '"' in cell]
    assume(not quoted or not all(cell[0] == cell[-1] == '"' for cell in quoted))
    assert read("a.tsv", tsv(pairs)) == pairs


@FEW
@given(PAIRS, st.booleans(), st.booleans())
def test_records(read, pairs, nested, escaped):
    assert read("a.jsonl", b"\n" + jsonl(pairs, nested, escaped) + b" \n") == pairs
    assert read("a.parquet", parquet(pairs * 3, nested)) == pairs * 3


@FEW
@given(
    PAIRS,
    st.sampled_from([("de", "en"), ("DE-DE", "en-US"), ("deu", "eng")]),
    st.sampled_from(["utf-8", "utf-16", "iso-8859-1"]),
)
def test_translation_memories(read, pairs, tags, encoding):
    assert read("a.tmx.gz", gzip.compress(tmx(pairs, tags, encoding))) == pairs


@pytest.mark.parametrize("ending", WRITERS)
@settings(max_examples=60)
@given(st.floats(0, 1), st.integers(0, 9), st.binary(max_size=3) | MARKS.map(str.encode))
def test_damage_gives_lines_or_names_the_file(read, ending, share, cut, added):
    whole = WRITERS[ending](TWO)
    at = int(share * len(whole))
    try:
        pairs = read(f"a.{ending}", whole[:at] + added + whole[at + cut :])
    except UserError as error:
        assert f"a.{ending}" in str(error)
    else:
        assert not any("\n" in side or "\r" in side for pair in pairs for side in pair)


def memory(*units, start=""):
    return f"{start}<tmx><body>\n" + "\n".join(f"<tu>{u}</tu>" for u in units) + "</body></tmx>"


def variants(**texts):
    return "".join(
        f'<tuv xml:lang="{tag.replace("_", "-")}"><seg>{text}</seg></tuv>'
        for tag, text in texts.items()
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'Der Hund,The dog\n"Ja, gern","Yes, please"'),
        ("a.csv", "Der Hund;The dog\nJa, gern;Yes, please\n"),
        ("a.csv", 'de, en\nDer Hund, The dog\n"Ja, gern", "Yes, please"\n'),
        ("a.csv", "sep=|\nDer Hund|The dog\nJa, gern|Yes, please\n"),
        ("a.csv", 'Title;\n# a; b\n\nen;de\n"The\r\n dog";Der Hund\nen;de\nYes, please;Ja, gern'),
        ("a.csv", ";target;Source text\n0;The dog;Der Hund;\n1;Yes, please;Ja, gern\n"),
        ("a.tsv", 'Der Hund\tThe dog\n"Ja, gern"\t"Yes, please"\n'),
        ("a.tsv", "Der Hund\tThe dog\tCC-BY\n\t\t\n Ja, gern \tYes, please\tCC-BY"),
        ("a.tsv", 'Der Hund\t"The\ndog"\nJa, gern\tYes, please'),
        ("a.tsv", "de_id\ten_text\tde_text\n1\tThe dog\tDer Hund\n2\tYes, please\tJa, gern"),
        ("a.tsv", "# Exported today\nOur corpus\t\n\nDer Hund\tThe dog\nJa, gern\tYes, please"),
        ("news.en-de.tsv", "The dog\tDer Hund\nYes, please\tJa, gern"),
        ("a.json", jsonl(TWO).replace(b'"de"', b'"deu_Latn"') + b'{"de": null, "en": NaN}\n{}'),
        ("a.tmx", tmx(TWO).replace(b"xml:lang", b"lang")),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_habits_give_the_clean_result(read, name, content):
    assert read(name, content) == TWO


def test_a_title_without_a_header_gets_a_warning(read, log):
    assert read("a.tsv", "Words\t\nJa\tYes\n") == [("Ja", "Yes")]
    assert "taken for a title, and left out: 'Words'" in log.text


def test_a_blank_side_keeps_its_place_and_a_number_its_spelling(read):
    content = '{"de": 1.50, "en": 7}\n{"de": null, "en": "a\\nb"}'
    assert read("a.jsonl", content) == [("1.50", "7"), ("", "a b")]


def test_parquet_with_a_map_or_bytes(read):
    kind = pyarrow.map_(pyarrow.string(), pyarrow.binary())
    maps = pyarrow.array([[("en", en), ("de", de)] for de, en in TWO] + [None], kind)
    assert read("a.parquet", parquet_of(pyarrow.table({"translation": maps}))) == TWO


def test_inline_markup_is_dropped_and_other_languages_are_counted(read, log):
    german = '<bpt i="1">&lt;b></bpt>Der<ept i="1">&lt;/b></ept> <ph>x<sub>y</sub>z</ph> Hund'
    english = "\n  <hi>The</hi> <![CDATA[dog]]>\n"
    content = memory(
        variants(de=german, fr="Le chien", en_GB=english),
        variants(de="Nein", fr="Non"),
        variants(de_AT="Jo", de=TWO[1][0], en_US=TWO[1][1]),
        start='<!DOCTYPE tmx SYSTEM "tmx14.dtd">',
    )
    assert read("a.tmx", content) == TWO
    assert "1 of 3 units lack de or en and are left out, the first on line 5" in log.text


def test_two_regions_of_one_language(read):
    content = memory(variants(pt="comboio", pt_BR="trem", en_US="train", en_GB="a train"))
    assert read("a.tmx", content, ("pt", "pt-BR")) == [("comboio", "trem")]
    assert read("a.tmx", content, ("pt_BR", "en-GB")) == [("trem", "a train")]
    with pytest.raises(UserError, match="line 2, has both 'en-US' and 'en-GB' for en"):
        read("a.tmx", content, ("pt", "en"))


def test_no_entity_is_expanded_or_fetched(read, tmp_path):
    (tmp_path / "other.dtd").write_text('<!ENTITY a "text">')
    for doctype in (
        '[<!ENTITY a "text">]',
        f'[<!ENTITY a SYSTEM "{tmp_path}/other.dtd">]',
        f'SYSTEM "{tmp_path}/other.dtd"',
    ):
        with pytest.raises(UserError, match="has the entity &a;, and none is expanded"):
            read("a.tmx", memory(variants(de="&a;", en="b"), start=f"<!DOCTYPE tmx {doctype}>"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "Ja, gern;Yes, please\nSo, so;Well, well", "at commas or at semicolons"),
        ("a.csv", "de,en\nHund,dog\n\nJa, gern,Yes", "line 4, has 3 cells, but the first row"),
        ("a.csv", 'de,en\n"Hund,dog\nJa,Yes\n', "line 2, has a quote that does not enclose"),
        ("a.csv", b"de,en\n" + "Tür,door".encode("cp1252"), "line 2, is not UTF-8"),
        ("a.csv", "de,en\rHund,dog\r", "line 1, has carriage returns .* LF or CRLF"),
        ("a.tsv", "Hund\tdog\rJa\tYes", "line 1, has carriage returns .* LF or CRLF"),
        (
            "a.parquet",
            parquet_of(pyarrow.table({"de": ["Tür".encode("cp1252")], "en": ["door"]})),
            "row 1, is not UTF-8",
        ),
        ("a.csv", "fr,en\nchien,dog", "no column for de. It has: 'fr', 'en'"),
        ("a.csv", "French,Spanish\nchien,perro", "no column for de or en"),
        ("a.csv", "de,DE,en\na,b,c".replace("de", "De"), "both 'De' and 'DE'"),
        ("a.tsv", "Hund\tdog\nde\ten", "line 2, looks like a header, but line 1"),
        ("a.tsv", "de;en\nHund;dog", "line 1, has 1 of the 2 cells .* Expected tabs"),
        ("a.tsv", "Hund\tdog\nKatze cat", "line 2, has 1 of the 2 cells"),
        ("a.tsv", "1\tHund\n2\tJa\n3\tNein", "numbers in column 1"),
        ("a.jsonl", '{"de": "a", "en": "b"}\n{"de": "a"}', "line 2, has no key for en"),
        ("a.jsonl", '[{"de": "a", "en": "b"}]', "line 1, is not a JSON object"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"de": ["a"], "en": "b"}', "where a sentence is expected"),
        ("a.jsonl", '{"de": "\\ud83d", "en": "b"}', "line 1, has .* which is no character"),
        ("a.parquet", parquet(TWO)[:-9], "not a whole Parquet file"),
        ("a.parquet", parquet_of(pyarrow.table({"a": ["b"]})), "no column for de or en"),
        ("a.parquet.gz", gzip.compress(parquet(TWO)), "Unpack it"),
        ("a.tmx", tmx(TWO)[:-9], "line .* is not well-formed XML"),
        ("a.tmx", tmx(TWO, ("fr", "en")), "no unit with both de and en. Its languages: en, fr"),
        ("a.tmx", "<xliff/>", "starts with <xliff>"),
        ("a.tmx", '<?xml version="1.0" encoding="shift_jis"?><tmx/>', "Save it as UTF-8"),
        ("a.tmx", memory("<hi>" * 200), "over the limit of 100"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 45 else "",
)
def test_refusals(read, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(name, content)


def test_limits(read):
    long = "a" * (MAX_LINE_BYTES + 1)
    for name, content in {
        "a.csv": 'de,en\n"' + f"{long[:1000]}\n" * 2000,
        "a.parquet": parquet([(long, "b")]),
        "a.tmx": tmx([(long, "b")]),
        "b.tmx": "<tmx><!--" + " " * 2 * MAX_UNIT_BYTES,
    }.items():
        with pytest.raises(UserError, match=f"{name}, (line|row) .* limit of 1"):
            read(name, content)


def test_parquet_names_its_extra(read, monkeypatch):
    content = parquet(TWO)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match=r"pip install .*\[parquet\]"):
        read("a.parquet", content)
