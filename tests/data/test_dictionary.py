import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipetrain.data.text import stream_lines
from pipetrain.data.tokenizers.dictionary import SPECIALS, Dictionary
from pipetrain.errors import UserError


def parse(content):
    return Dictionary.parse(stream_lines(io.BytesIO(content), "dict"), "dict")


def test_a_file_as_windows_saves_it(tmp_path):
    (path := tmp_path / "dict.de.txt").write_bytes(b"\xef\xbb\xbfa 3\r\nb 2 \r\n\r\n")
    assert Dictionary.load(path) == parse(b"a 9\nb 9") != parse(b"b 3\na 2")
    assert Dictionary.load(path).symbols == [*SPECIALS, "a", "b"]


def test_overwriting_adds_an_id_as_in_fairseq():
    content = b"a 3\n<unk> 1 #fairseq:overwrite\na 2 #fairseq:overwrite\n"
    dictionary = parse(content)
    assert (len(dictionary), dictionary.ids["<unk>"], dictionary.ids["a"]) == (7, 5, 6)
    assert dictionary.to_bytes() == content


@pytest.mark.parametrize("line", [b"a 1", b"</s> 1", b"b", b"b\t1", b"b x", b" 1", b"b 1.5"])
def test_a_bad_or_repeated_entry_is_refused_at_its_line(line):
    with pytest.raises(UserError, match="dict, line 2"):
        parse(b"a 3\n" + line + b"\nc 1\n")


def test_counting_orders_limits_and_pads():
    counts = {"b": 2, "a": 2, "<unk>": 9, "c": 5, "d": 1}
    assert Dictionary.from_counts(counts).symbols[4:] == ["c", "a", "b", "d"]
    assert Dictionary.from_counts(counts, threshold=2).symbols[6:] == ["b", "madeupword0000"]
    assert Dictionary.from_counts(counts, most=6).symbols[4:7] == ["c", "a", "madeupword0000"]


PIECES = [b"a", b"b", b"<s>", b" ", b" 1\n", b"\n", b"\r", b"\xff", b" 2 #fairseq:overwrite\n"]


@given(st.binary() | st.lists(st.sampled_from(PIECES)).map(b"".join))
def test_any_bytes_give_one_id_a_line_or_a_clear_error(content):
    try:
        dictionary = parse(content)
    except UserError as error:
        assert str(error).startswith(("dict, line ", "dict is empty"))
    else:
        lines = [line for line in content.decode("utf-8-sig").split("\n") if line.strip()]
        assert all(map(str.startswith, lines, dictionary.symbols[4:]))
        assert len(dictionary) == 4 + len(lines)
        assert parse(dictionary.to_bytes()) == dictionary
