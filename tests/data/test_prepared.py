import shutil
from pathlib import Path

import pytest

from pipetrain.data.corpora.bitext import Bitext
from pipetrain.data.opening import open_corpus, read_tokenizer
from pipetrain.data.preparing.folder import prepare_text
from pipetrain.data.preparing.recipe import Recipe
from pipetrain.data.tokenizers.dictionary import EOS, UNK
from pipetrain.data.tokenizers.segmenter import Segmenter
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig
from tests.data.corpora import de_en, ids, write_corpus

FORMAT_1 = Path(__file__).parent / "format_1"
TRAIN = [("a a a b b c", "x x y"), ("a", "x")]


def prepared(folder, train=TRAIN, langs=("de", "en")):
    text = write_corpus(folder.with_suffix(".text"), train=train, valid=[("c d", "y z")])
    texts = {name: Bitext.find(text / name, "de", "en") for name in ("train", "valid")}
    prepare_text(texts, Recipe(*langs, Segmenter(), 8000, joined=False), folder)
    return folder


def test_format_1_opens():
    """The folder is as that format's release wrote it. Never make it again."""
    corpus = open_corpus(DataConfig(path=str(FORMAT_1)), ["valid"])
    tokenizer, valid = corpus.tokenizer, corpus.splits["valid"]
    assert (tokenizer.source_lang, tokenizer.target_lang, len(tokenizer.target_dictionary)) == (
        "de",
        "en",
        64,
    )
    assert valid.references() == ["The dog waits.", "A cat sleeps!"]
    assert [tokenizer.decode(row) for row in ids(valid.target)] == [
        "The dog waits.",
        "A cat sleeps <unk>",
    ]
    assert tokenizer.encode_source("Der Hund wartet.").tolist() == valid.source[0].tolist()


@pytest.mark.parametrize("name", ["sentencepiece.model", "dict.en.txt", "pipetrain.json"])
def test_a_vocabulary_that_is_cut_short_is_refused(tmp_path, name):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    whole = (FORMAT_1 / name).read_bytes()
    for size in range(0, len(whole) - 2, 3):
        (tmp_path / name).write_bytes(whole[:size])
        with pytest.raises(UserError, match=name.partition(".")[0]):
            read_tokenizer(de_en(tmp_path))


@pytest.mark.parametrize("langs", [("de", "en"), ("zh-CN", "pt-BR")])
def test_languages_are_inferred_and_either_direction_opens(tmp_path, langs):
    path = str(prepared(tmp_path / "bin", langs=langs))
    forward = open_corpus(DataConfig(path=path), ["train", "valid"])
    assert (forward.tokenizer.source_lang, forward.tokenizer.target_lang) == langs
    assert ids(forward.splits["valid"].target) == [[5, UNK, EOS]]
    assert forward.splits["valid"].references() == ["y z"]
    assert forward.splits["train"].references() is None
    backward = open_corpus(DataConfig(path=path, source_lang=langs[1]), ["valid"])
    assert ids(backward.splits["valid"].source) == [[5, UNK, EOS]]
    assert backward.splits["valid"].references() == ["c d"]
    assert (
        open_corpus(DataConfig(path=path), [], backward.tokenizer).tokenizer == backward.tokenizer
    )


def test_a_fairseq_folder(reference_data):
    data = DataConfig(path=str(reference_data / "fairseq-reference/data-bin"))
    corpus = open_corpus(data, ["train", "valid", "test"])
    assert [len(split) for split in corpus.splits.values()] == [2000, 200, 100]
    assert (len(corpus.tokenizer.source_dictionary), len(corpus.tokenizer.target_dictionary)) == (
        872,
        744,
    )
    assert corpus.splits["test"].references() is None and read_tokenizer(data) == corpus.tokenizer


def test_dictionaries_alone_need_a_direction(tmp_path):
    for path in prepared(tmp_path / "bin").glob("dict.*"):
        shutil.copy(path, tmp_path)
    assert read_tokenizer(de_en(tmp_path)) == read_tokenizer(de_en(tmp_path / "bin"))
    with pytest.raises(UserError, match="Give -s and -t"):
        read_tokenizer(DataConfig(path=str(tmp_path)))


def test_tokenised_references_are_withheld_when_decoding_detokenises(tmp_path):
    corpus = open_corpus(de_en(prepared(tmp_path / "bin"), tokenizer="moses"), ["valid"])
    assert corpus.splits["valid"].references() is None


def test_another_dictionary_of_the_same_size_is_looked_up(tmp_path, log):
    model = read_tokenizer(de_en(prepared(tmp_path / "model", [("c c b", "x x y")])))
    train = open_corpus(de_en(prepared(tmp_path / "bin")), ["train"], model).splits["train"]
    assert train.source[0].tolist() == model.encode_source(TRAIN[0][0]).tolist()
    assert log.text.count("is not the model's") == 1 and "44.44% of them are unknown" in log.text


def test_a_dictionary_of_another_size_is_refused(tmp_path):
    model = read_tokenizer(de_en(prepared(tmp_path / "model", [("a b c d e", "x y")])))
    with pytest.raises(UserError, match="has 8 entries, but the model's has 16"):
        open_corpus(de_en(prepared(tmp_path / "bin")), ["train"], model)


@pytest.mark.parametrize(
    ("copies", "settings", "message"),
    [
        ({}, {"joined_dictionary": True}, "need one dictionary"),
        ({}, {"target_lang": "fr"}, "for de, en, expected de and fr"),
        ({}, {"bpe": "sentencepiece"}, "made with --bpe none"),
        ({}, {"train_subset": "dev"}, "no dev split.*It has: train, valid"),
        ({"dict.de.txt": "pipetrain.json"}, {}, "pipetrain.json is damaged"),
        (
            {f"valid.de-en.en.{end}": f"train.de-en.en.{end}" for end in ("idx", "bin")},
            {},
            "de.idx has 2 lines, but .*en.idx has 1",
        ),
    ],
)
def test_refusals(tmp_path, copies, settings, message):
    folder = prepared(tmp_path / "bin")
    for source, destination in copies.items():
        shutil.copy(folder / source, folder / destination)
    data = de_en(folder, **settings)
    with pytest.raises(UserError, match=message):
        open_corpus(data, [data.train_subset])


def test_stored_tokenizers_keep_their_ways():
    """Each folder is as that format's release wrote it. Never make them again."""
    old, new = (
        open_corpus(DataConfig(path=str(folder)), ["valid"])
        for folder in (FORMAT_1, FORMAT_1.with_name("format_2"))
    )
    decoded = [c.tokenizer.decode(c.tokenizer.encode_target("The\xa0 dog ☃")) for c in (old, new)]
    assert decoded == ["The dog <unk>", "The\xa0 dog ☃"]
    valid = new.splits["valid"]
    assert list(map(new.tokenizer.decode, ids(valid.target))) == ["A cat\u202fsleeps!"]
    assert new.tokenizer.encode_source("Eine Katze schläft!").tolist() == valid.source[0].tolist()
