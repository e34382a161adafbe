import gzip
import os

import pytest

from pipetrain.data.caching.entries import cache_folder
from pipetrain.data.corpora.batching import usable_mask
from pipetrain.data.opening import open_corpus
from pipetrain.data.preparing import vocabulary
from pipetrain.data.tokenizers.dictionary import EOS
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig
from tests.data.corpora import PAIRS, contents, de_en, ids, write_corpus


@pytest.fixture
def folder(tmp_path):
    return write_corpus(tmp_path / "usér 数据,a=b [1]")


def seen(corpus):
    splits = corpus.splits.values()
    return corpus.tokenizer, [(ids(s.source), ids(s.target), s.references()) for s in splits]


def test_a_small_corpus_shrinks_the_vocabulary_and_keeps_every_character(tmp_path, log):
    pairs = [*PAIRS[:49] * 20, ("Ж… ²", "ǆ，ﬁ")]
    corpus = open_corpus(de_en(write_corpus(tmp_path, train=pairs)), ["train"])
    train = corpus.splits["train"]
    assert "too small for --vocab-size 8000: the vocabulary shrinks to" in log.text
    assert corpus.tokenizer.source_dictionary == corpus.tokenizer.target_dictionary
    assert len(corpus.tokenizer.source_dictionary) in range(8, 1000, 8)
    decoded = [corpus.tokenizer.decode(tokens) for tokens in ids(train.target)]
    assert decoded == train.references() == [english for _, english in pairs]


def test_a_large_corpus_is_sampled(folder, monkeypatch, log):
    monkeypatch.setattr(vocabulary, "SAMPLE_CHARACTERS", 1000)
    train = open_corpus(de_en(folder), ["train"]).splits["train"]
    assert 10 < int(log.text.partition("subwords from ")[2].split()[0]) < 50
    assert len(train) == 50


def test_the_cache_is_keyed_by_content_and_settings(folder, cache, log):
    before = contents(folder)
    folder.chmod(0o555)

    def works(path=folder, model=None, **settings):
        log.clear()
        open_corpus(de_en(path, **settings), ["train", "valid"], model)
        return log.text.count("tokenising")

    assert [works(), works()] == [2, 0]
    assert works(model=open_corpus(de_en(folder), []).tokenizer) == 0
    assert works(write_corpus(folder.with_name("copy"))) == 0
    assert [works(vocab_size=100), works(bpe="none"), works(bpe="none", vocab_size=9)] == [2, 2, 0]
    assert works(bpe="none", joined_dictionary=True) == works(bpe="none", tokenizer="moses") == 2
    assert contents(folder) == before and any(cache.iterdir())
    status = (path := folder / "valid.en").stat()
    path.write_bytes(path.read_bytes().replace(b"the", b"thy"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert works() == 1


def test_where_the_cache_is(folder, monkeypatch, tmp_path):
    monkeypatch.setenv("PIPETRAIN_CACHE", str(folder / "train.de" / "cache"))
    with pytest.raises(UserError, match=r"cannot write .*PIPETRAIN_CACHE"):
        open_corpus(de_en(folder), ["train"])
    monkeypatch.delenv("PIPETRAIN_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "pipetrain"


@pytest.mark.parametrize(("bpe", "end"), [("sentencepiece", ".gz"), ("none", ".GZ")])
def test_files_as_users_save_them(folder, bpe, end):
    clean = seen(open_corpus(de_en(folder, bpe=bpe), ["train", "valid"]))
    for path in list(folder.iterdir()):
        content = b"\xef\xbb\xbf" + path.read_bytes().rstrip().replace(b"\n", b"\r\n")
        path.with_name(path.name.replace("valid", "val") + end).write_bytes(gzip.compress(content))
        path.unlink()
    assert seen(open_corpus(de_en(f"{folder}/", bpe=bpe), ["train", "valid"])) == clean


@pytest.mark.parametrize("settings", [{}, {"bpe": "none"}, {"bpe": "none", "tokenizer": "moses"}])
def test_odd_lines_keep_their_place(tmp_path, settings):
    odd = [(f"Der{inside}Hund", "The dog") for inside in "\r\x85\u2028\f\t\0"]
    pairs = [*odd, ("", "a"), ("a", " "), ("a " * 2000, "a"), ("a", "a " * 2000), *PAIRS[:9]]
    corpus = open_corpus(de_en(write_corpus(tmp_path, train=pairs), **settings), ["train"])
    train = corpus.splits["train"]
    assert train.source[6].tolist() == train.target[7].tolist() == [EOS]
    assert usable_mask(train, 1024, 1024).tolist() == [True] * 6 + [False] * 4 + [True] * 9
    assert corpus.tokenizer.decode_source(train.source[18]) == pairs[18][0]
    assert corpus.tokenizer.decode(train.target[18]) == train.references()[18] == pairs[18][1]


def test_a_models_tokenizer_needs_no_training_text_or_languages(folder, tmp_path):
    tokenizer = open_corpus(de_en(folder), []).tokenizer
    other = write_corpus(tmp_path / "other", test_2016=[("Der Ж", "The dog")], empty=[])
    corpus = open_corpus(DataConfig(path=str(other)), ["test", "empty"], tokenizer)
    assert corpus.tokenizer == tokenizer and len(corpus.splits["empty"]) == 0
    assert tokenizer.decode_source(corpus.splits["test"].source[0]) == "Der Ж"


def test_one_language_implies_the_only_other(folder):
    assert (
        open_corpus(de_en(folder, source_lang="en", target_lang=None), []).tokenizer.target_lang
        == "de"
    )


def test_segmented_text_is_taken_as_it_is_unless_a_method_is_named(tmp_path, log):
    write_corpus(tmp_path, train=[("Hun@@ de", "do@@ gs")])
    assert "Hun@@" in open_corpus(de_en(tmp_path), []).tokenizer.source_dictionary.ids
    open_corpus(de_en(tmp_path, bpe="sentencepiece"), [])
    assert "use --bpe none" in log.text


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({"valid.de": "a\n" * 100, "valid.en": "a\n" * 99}, {}, r"de has 100 .*valid.en has 99"),
        ({"valid.en": None}, {}, r"found no .*valid.en"),
        ({"valid.en": None, "valid.de": None}, {}, "no valid.de and valid.en.*: test, train"),
        ({"train.de.gz": ""}, {}, "found both"),
        ({"train.de": "", "train.en": ""}, {}, "found no text"),
        ({"train.de": " \n", "train.en": "\n"}, {}, "found no text"),
        ({"train.de": " \n", "train.en": "a\n"}, {"bpe": "none"}, "found no text"),
        ({}, {"source_lang": None, "target_lang": None}, "-s de -t en"),
        ({}, {"target_lang": "de"}, "both 'de'"),
        ({}, {"target_lang": "fr"}, "train.fr"),
        ({}, {"vocab_size": 10}, "--vocab-size 10 cannot hold"),
        ({}, {"bpe": "subword_nmt"}, "add --bpe-codes"),
        ({}, {"path": "nowhere"}, "nowhere is not a folder"),
        ({}, {"path": None}, "found no DATA"),
        ({"train.en": None}, {"source_lang": None, "target_lang": None}, "holds only train.de"),
    ],
)
def test_refusals(folder, files, settings, message):
    for name, text in files.items():
        (folder / name).unlink() if text is None else (folder / name).write_text(text)
    with pytest.raises(UserError, match=message):
        open_corpus(de_en(folder, **settings), ["train", "valid"])


def test_what_has_no_effect_is_said_to_be_unused(folder, log):
    model = open_corpus(de_en(folder, vocab_size=400), ["train", "valid"]).tokenizer
    assert "unused" not in log.text
    open_corpus(de_en(folder, vocab_size=900), ["train"], model)
    assert "--vocab-size 900 is unused: the model keeps its vocabulary of 400" in log.text
    open_corpus(de_en(folder, vocab_size=50, bpe="none"), ["train"])
    assert "--vocab-size 50 is unused" in log.text
