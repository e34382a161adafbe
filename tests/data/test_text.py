import bz2
import gzip
import io
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipetrain.data.text import MAX_LINE_BYTES, read_lines, read_text, stream_lines
from pipetrain.errors import UserError

INSIDE = ["\r", "\x85", "\u2028", "\u2029", "\f", "\v", "\x1c", "\t", "\0"]
WORD = st.text(st.characters(codec="utf-8", exclude_characters="\n\r\0\ufeff"), min_size=1)
LINE = st.just("") | WORD | st.tuples(WORD, st.sampled_from(INSIDE), WORD).map("".join)


def lines_of(content):
    return list(stream_lines(io.BytesIO(content), "input"))


@given(st.lists(LINE), st.booleans(), st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_every_way_of_saving_gives_the_same_lines(lines, mark, end, last_end):
    text = "".join(line + end for line in lines)
    is_ambiguous = len(lines) == 1 and "\r" in lines[0]
    if lines and lines[-1] and not (last_end or is_ambiguous):
        text = text.removesuffix(end)
    assert lines_of(text.encode("utf-8-sig" if mark else "utf-8")) == lines


@given(st.binary())
def test_any_bytes_give_their_own_lines_or_a_line_number(content):
    try:
        lines = lines_of(content)
    except UserError as error:
        assert str(error).startswith("input, line ")
    else:
        assert "".join(lines).replace("\r", "") == (
            content.decode("utf-8-sig").replace("\r", "").replace("\n", "")
        )


@pytest.mark.parametrize(
    "content",
    [
        "a\r\nb\r\nc".encode("utf-16"),
        "\ufeff猫\r犬\r鳥".encode("utf-16-be"),
        "ab\ncd\n".encode("utf-16-le"),
        "ab\ncd\n".encode("utf-16-be"),
        "a".encode("utf-32"),
        gzip.compress(b"a"),
        lzma.compress(b"a"),
    ],
    ids=["utf-16", "utf-16-be", "unmarked-le", "unmarked-be", "utf-32", "gzip", "xz"],
)
def test_other_encodings_and_compressed_bytes_are_refused(content):
    with pytest.raises(UserError, match=r"input, line 1, is not UTF-8.*Save it as UTF-8"):
        lines_of(content)


def test_latin1_is_refused_at_its_line(tmp_path):
    (path := tmp_path / "train.de").write_bytes("a\nb\nGrüße\n".encode("latin-1"))
    with pytest.raises(UserError, match=r"train.de, line 3, is not UTF-8: found byte 0xfc"):
        read_text(path)


@pytest.mark.parametrize("last", [b"", b"\r"])
def test_carriage_returns_alone_are_not_taken_for_one_long_line(last):
    assert lines_of(b"a\rb\rc\nd" + last) == ["a\rb\rc", "d"]
    with pytest.raises(UserError, match="Save it with LF or CRLF"):
        lines_of(b"a\rb\rc" + last)


def test_reading_is_lazy_and_stops_at_the_limit():
    file = io.BytesIO(b"a\n" + b"x" * MAX_LINE_BYTES + b"\r\n" + b"y" * 5 * MAX_LINE_BYTES)
    lines = stream_lines(file, "input")
    assert (next(lines), file.tell()) == ("a", 2)
    assert len(next(lines)) == MAX_LINE_BYTES
    with pytest.raises(UserError, match="line 3, is longer than the limit of 1,000,000 bytes"):
        next(lines)
    assert file.tell() < 2.1 * MAX_LINE_BYTES


@pytest.mark.parametrize(("ending", "library"), [("xz", lzma), ("bz2", bz2), ("BZ2", bz2)])
def test_other_compressions_are_read_whole_or_refused(tmp_path, ending, library):
    path, whole = tmp_path / f"a.{ending}", library.compress(b"\xef\xbb\xbfone\r\ntwo")
    path.write_bytes(whole + library.compress(b"\nthree"))
    assert read_text(path) == "one\ntwo\nthree\n"
    for content in [*(whole[:size] for size in range(len(whole))), b"plain text\n" * 9]:
        path.write_bytes(content)
        with pytest.raises(UserError, match=f"a.{ending} is not a whole (xz|bzip2) file"):
            read_text(path)


def test_a_gzip_file_is_read_whole_or_refused(tmp_path):
    path, whole = tmp_path / "a.gz", gzip.compress(b"\xef\xbb\xbfone\r\ntwo", mtime=0)
    path.write_bytes(whole)
    assert read_text(path) == "one\ntwo\n"
    cut = [whole[:size] for size in range(1, len(whole))]
    changed = [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in range(10, 28)]
    for content in cut + changed:
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"a\.gz"):
            read_text(path)


@pytest.mark.parametrize("name", ["missing", "."])
def test_what_cannot_be_read_is_named(tmp_path, name):
    with pytest.raises(UserError, match=f"cannot read {tmp_path}"):
        read_text(tmp_path / name)


@pytest.mark.parametrize(
    ("pattern", "files", "count"),
    [
        ("ntrex/newstest*", 3, 1997),
        ("wmt-news/newstest*", 2, 2525),
        ("multi30k/train*", 2, 29_000),
        ("multi30k/val*", 2, 1014),
        ("multi30k/test*", 2, 1000),
    ],
)
def test_real_corpora_have_their_true_line_counts(reference_data, pattern, files, count):
    texts = [list(read_lines(path)) for path in (reference_data / "corpora").glob(pattern)]
    assert [len(lines) for lines in texts] == [count] * files
    assert not any(line.endswith("\r") for lines in texts for line in lines)
