import contextlib
import gzip
import hashlib
import http.server
import shutil
import socket
import threading
import zipfile

import pytest

from pipetrain.data.datasets import download, iwslt14, multi30k
from pipetrain.data.opening import open_corpus
from pipetrain.data.text import read_lines
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig
from tests.data.corpora import PAIRS, contents, de_en, iwslt_archive, write_corpus, write_tar


@pytest.fixture(autouse=True)
def served(monkeypatch):
    """Files by name, on a loopback server that stands in for both real addresses.

    A pair of bytes and a number is served with that number as its length.
    """
    files = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if (content := files.get(self.path[1:])) is None:
                return self.send_error(404)
            content, length = content if isinstance(content, tuple) else (content, len(content))
            self.send_response(200)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(content)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(multi30k, "URL", address)
        monkeypatch.setattr(iwslt14, "URL", f"{address}/de-en.tgz")
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield files
        server.shutdown()


@pytest.fixture
def captions(tmp_path, served, monkeypatch):
    """A tiny stand-in for Multi30k, served and pinned."""
    splits = {"train": PAIRS[:50], "val": PAIRS[50:60], "test_2016_flickr": PAIRS[60:]}
    for name, content in contents(write_corpus(tmp_path / "text", **splits)).items():
        served[f"{name}.gz"] = gzip.compress(content)
    pins = {name: hashlib.sha256(content).hexdigest() for name, content in served.items()}
    monkeypatch.setattr(multi30k, "CHECKSUMS", pins)
    return served


def talks(train_de, train_en):
    files = {"de-en/train.tags.de-en.de": train_de, "de-en/train.tags.de-en.en": train_en}
    for name in iwslt14.TEST_FILES:
        for lang in ("de", "en"):
            files[f"de-en/{name.format(lang)}"] = '<title>T</title>\n<seg id="1"> It’s X. </seg>\n'
    return {name: text.encode() for name, text in files.items()}


TALKS = talks("Ein Hund, ein Hund.\n" * 30, "One dog, one dog.\n" * 30)


def first_use(name, folder, archive=None, **settings):
    data = DataConfig(path=str(folder), corpus=name, archive=archive and str(archive), **settings)
    return open_corpus(data, ["train", "valid", "test"])


def sizes(corpus):
    return [len(split) for split in corpus.splits.values()]


def test_multi30k_is_downloaded_once(tmp_path, captions, log):
    assert sizes(first_use("multi30k", tmp_path / "bin")) == [50, 10, 20]
    captions.clear()
    assert sizes(first_use("multi30k", tmp_path / "bin", vocab_size=99)) == [50, 10, 20]
    assert "--vocab-size does not apply" in log.text


def test_a_bad_download_is_refused_and_leaves_nothing(tmp_path, captions, monkeypatch):
    whole = captions["val.en.gz"]
    monkeypatch.setattr(download, "MAX_FILE_BYTES", 5000)
    for content, message in [
        ((whole[:50], len(whole)), f"stopped after 50 of {len(whole)} bytes"),
        (whole[:50], "val.en.gz from .* has the SHA-256 checksum"),
        (gzip.compress(b"other\n" * 10), "SHA-256 checksum"),
        (bytes(5001), "over the limit"),
        (None, "cannot download .*Not Found"),
    ]:
        captions["val.en.gz"] = content
        with pytest.raises(UserError, match=f"(?s){message}.*--from FOLDER"):
            first_use("multi30k", tmp_path / "bin")
        assert not (tmp_path / "bin").exists()
    captions["val.en.gz"] = whole
    assert sizes(first_use("multi30k", tmp_path / "bin")) == [50, 10, 20]


def test_a_copy_may_be_a_folder_a_tar_or_a_zip(tmp_path, captions):
    files = {f"dataset/raw/{name}": captions.pop(name) for name in list(captions)}
    with zipfile.ZipFile(tmp_path / "copy.zip", "w") as zipped:
        for name, content in files.items():
            zipped.writestr(name, content)
    shutil.unpack_archive(tmp_path / "copy.zip", tmp_path / "copy")
    write_tar(tmp_path / "copy.tgz", files)
    for name in ("copy", "copy.zip", "copy.tgz"):
        first_use("multi30k", tmp_path / f"from {name}", tmp_path / name)
        assert contents(tmp_path / f"from {name}") == contents(tmp_path / "from copy")


@pytest.mark.parametrize(("field", "value"), [("flag_bits", 1), ("compress_type", 9)])
def test_a_zip_that_python_cannot_unpack_is_refused(tmp_path, field, value):
    with zipfile.ZipFile(tmp_path / "copy.zip", "w") as zipped:
        zipped.writestr("train.de.gz", b"text")
        setattr(zipped.getinfo("train.de.gz"), field, value)  # A password, or Deflate64.
    with pytest.raises(UserError, match=r"copy\.zip has a password, or a compression"):
        first_use("multi30k", tmp_path / "bin", tmp_path / "copy.zip")
    assert not (tmp_path / "bin").exists()


def test_the_pinned_checksums_are_the_real_files(reference_data, tmp_path):
    prefixes = multi30k.fetch(reference_data / "corpora/multi30k", tmp_path)
    assert len(list(read_lines(f"{prefixes['valid']}.de.gz"))) == 1014


def test_a_folder_that_holds_text_is_used_as_it_is(tmp_path):
    before = contents(write_corpus(tmp_path))
    assert len(open_corpus(de_en(tmp_path, corpus="iwslt14"), ["train"]).splits["train"]) == 50
    assert contents(tmp_path) == before


def test_iwslt_is_downloaded_and_prepared_in_either_direction(tmp_path, served, log):
    served["de-en.tgz"] = write_tar(tmp_path / "a.tgz", TALKS).read_bytes()
    corpus = first_use("iwslt14", tmp_path / "bin", source_lang="en")
    assert sizes(corpus) == [29, 1, 5] and "published corpus has 160,239 train" in log.text
    assert corpus.splits["valid"].references() == ["ein hund , ein hund ."]
    assert corpus.tokenizer.decode_source(corpus.tokenizer.encode_source("One DOG")) == "one dog"
    assert corpus.tokenizer.segmenter.model.startswith(b"#version: 0.2\n")


def test_iwslt_cleaning(tmp_path):
    pairs = [
        ("<url>u</url>", "<url>u</url>"),
        ("<keywords>k</keywords>", "<keywords>k</keywords>"),
        ("<talkid>1</talkid>", "<talkid>1</talkid>"),
        ("<title>Der Titel</title>", "<title>The title</title>"),
        ("<description>A B</description>", "<description>A B C</description>"),
        ("a b c d e", "a b c"),
        ("", "a"),
        ("a " * 176, "a " * 175),
        ("a " * 175, "a " * 175),
        *((str(number), "x") for number in range(4, 48)),
    ]
    files = talks(*("\n".join(side) for side in zip(*pairs, strict=True)))
    iwslt14.fetch(write_tar(tmp_path / "a.tgz", files), tmp_path, workers=1)
    train = list(read_lines(tmp_path / "train.de"))
    assert train[:4] == ["der titel", "a b", ("a " * 175).strip(), "4"] and len(train) == 45
    assert list(read_lines(tmp_path / "valid.de")) == ["23", "46"]
    assert list(read_lines(tmp_path / "test.en")) == ["it &apos;s x ."] * 5


def test_the_real_iwslt_test_files_give_the_recipes_text(reference_data, tmp_path):
    iwslt14.fetch(iwslt_archive(reference_data, tmp_path / "a.tgz", None), tmp_path, workers=1)
    for name in ("test.de", "test.en"):
        expected = reference_data / "corpora/iwslt14-de-en/tok" / name
        assert list(read_lines(tmp_path / name)) == list(read_lines(expected))


def test_without_a_network_it_says_how_to_supply_the_archive(tmp_path, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/de-en.tgz"
        monkeypatch.setattr(iwslt14, "URL", url)
        with pytest.raises(UserError, match=f"(?s)cannot download.*download {url}.*--from de-en"):
            first_use("iwslt14", tmp_path)


def test_a_bad_archive_is_refused(tmp_path, served):
    def packed(files):
        return write_tar(tmp_path / "a.tgz", files).read_bytes()

    whole, name = packed(TALKS), "de-en/train.tags.de-en.en"
    for content, message in [
        (whole[: len(whole) // 2], "damaged, cut short"),
        (whole[:-8] + bytes(4) + whole[-4:], "damaged, cut short"),
        (b"<html>Sign in</html>", "not an archive"),
        (packed(TALKS | {name: b"one\n"}), "de-en.de has 30 lines, but train.tags.de-en.en has 1"),
        (packed(TALKS | {f"old/{name}": b""}), "more than one"),
        (packed(TALKS | {name: "train.tags.de-en.de"}), "lacks train.tags.de-en.en"),
    ]:
        served["de-en.tgz"] = content
        with pytest.raises(UserError, match=message):
            first_use("iwslt14", tmp_path / "bin")
        assert not (tmp_path / "bin").exists()


def test_an_archives_paths_are_never_written_to(tmp_path):
    files = {f"../../../{name}": content for name, content in TALKS.items()}
    files |= {f"{tmp_path}/absolute": b"", "link": str(tmp_path), "link/through": b""}
    archive = write_tar(tmp_path / "a.tgz", files)
    assert sizes(first_use("iwslt14", tmp_path / "bin", archive)) == [29, 1, 5]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tgz", "bin"]
    assert all(path.is_file() for path in (tmp_path / "bin").iterdir())
