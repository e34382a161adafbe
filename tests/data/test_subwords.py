import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest

from pipetrain.data.opening import open_corpus, read_tokenizer
from pipetrain.data.text import read_lines
from pipetrain.data.tokenizers.dictionary import BOS, EOS, PAD, UNK, Dictionary
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.data.tokenizers.loading import load_tokenizer
from pipetrain.data.tokenizers.manifest import FORMAT_VERSION, MANIFEST
from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig
from tests.data.corpora import PAIRS, de_en, write_corpus

SYMBOLS = ["lo@@", "w", "&apos;s", ".", "@-@", "a\u2028b", "▁c", "d"]
WORDS = Dictionary((symbol, 1) for symbol in SYMBOLS)
PLAIN = SubwordTokenizer("de", "en", WORDS, WORDS)


@pytest.fixture
def merges(tmp_path):
    (tmp_path / "codes").write_bytes(b"#version: 0.2\nl o\n@ -\n@- @</w>\n")
    return str(tmp_path / "codes")


@pytest.fixture
def learned(tmp_path):
    return open_corpus(de_en(write_corpus(tmp_path / "raw")), []).tokenizer


def test_sentencepiece_gives_the_text_back(learned):
    for german, english in PAIRS[:50]:
        assert learned.decode_source(learned.encode_source(german)) == german
        assert learned.decode(learned.encode_target(english), remove_bpe="sentencepiece") == english
    assert learned.encode_source(" \t").tolist() == [EOS]
    composed = learned.encode_source("Die Vögel").tolist()
    assert learned.encode_source("Die Vo\u0308gel").tolist() == composed
    assert learned.decode(learned.encode_target("the 猫.")) == "the 猫."
    assert not {BOS, PAD, EOS} & set(learned.encode_source("<s> <pad> </s>")[:-1])


def test_special_symbols_in_split_text_get_fairseqs_ids():
    assert PLAIN.encode_source("<s> <unk>\tw </s> new").tolist() == [BOS, UNK, 5, EOS, UNK, EOS]


def test_post_processing():
    tokens = PLAIN.encode_target("lo@@ w &apos;s new .")
    assert PLAIN.decode(tokens, detok="space") == "lo@@ w &apos;s <unk> ."
    assert PLAIN.decode(tokens, remove_bpe="@@ ", unknown="?") == "low &apos;s ? ."
    assert PLAIN.decode(tokens, remove_bpe="subword_nmt", detok="moses") == "low's <unk>."
    assert PLAIN.postprocess("lo@@ w &apos;s .", remove_bpe="@@ ", detok="moses") == "low's."
    assert PLAIN.decode(PLAIN.encode_target("▁c d ▁c"), remove_bpe="sentencepiece") == "cd c"
    assert PLAIN.decode([WORDS.ids["a\u2028b"], EOS, PAD]) == "a b"
    with pytest.raises(UserError, match="--remove-bpe takes"):
        PLAIN.decode(tokens, remove_bpe="wordpiece")


def test_added_tokenizers_are_undone_exactly_once(merges):
    flags = DataConfig(bpe="subword_nmt", bpe_codes=merges, tokenizer="moses")
    tokenizer = PLAIN.with_flags(flags)
    tokens = tokenizer.encode_target("low-low.")
    assert [WORDS.symbols[token] for token in tokens[:-1]] == ["lo@@", "w", "@-@", "lo@@", "w", "."]
    assert tokenizer.decode(tokens) == tokenizer.decode(tokens, remove_bpe="@@ ", detok="moses")
    assert tokenizer.decode(tokens) == "low-low."
    assert (
        tokenizer.postprocess("a@@ b &amp; .", remove_bpe="@@ ", detok="moses") == "a@@ b &amp; ."
    )
    assert tokenizer.with_flags(flags) == tokenizer.with_flags(DataConfig()) == tokenizer
    assert tokenizer.same_vocabulary(PLAIN)


def test_conflicting_tokenizers_are_refused(learned, merges, tmp_path):
    (tmp_path / "other").write_text("#version: 0.2\na b\n")
    segmenting = PLAIN.with_flags(DataConfig(bpe_codes=merges))
    for tokenizer, flags, message in [
        (learned, {"bpe": "none"}, "made with --bpe sentencepiece"),
        (learned, {"tokenizer": "moses"}, "learned without it"),
        (learned, {"bpe_codes": merges}, "made with --bpe sentencepiece"),
        (PLAIN, {"bpe": "none", "bpe_codes": merges}, "needs --bpe subword_nmt"),
        (PLAIN, {"bpe": "sentencepiece"}, "made with --bpe none"),
        (PLAIN, {"bpe": "subword_nmt"}, "add --bpe-codes"),
        (segmenting, {"bpe_codes": str(tmp_path / "other")}, "differs from the merges"),
    ]:
        with pytest.raises(UserError, match=message):
            tokenizer.with_flags(DataConfig(**flags))


def test_merges_as_windows_saves_them_and_bad_ones(merges, tmp_path):
    clean, path = PLAIN.with_flags(DataConfig(bpe_codes=merges)), tmp_path / "codes"
    path.write_bytes(b"\xef\xbb\xbf#version: 0.2\r\nl o\r\n@ -\r\n@- @</w>")
    assert PLAIN.with_flags(DataConfig(bpe_codes=merges)) == clean
    for content, message in [
        ("a b\nl o 7", "line 2"),
        ("#version: x", "line 1"),
        ("", "no merges"),
    ]:
        path.write_text(content)
        with pytest.raises(UserError, match=message):
            PLAIN.with_flags(DataConfig(bpe_codes=merges))


@pytest.mark.parametrize(
    "content",
    [
        "l o 90\n@ - 70\n@- @</w> 5\n",
        "#version: 0.2 - Trained by another tool\nl o\n@ -\n@- @</w>\n",
        "\n#version:0.2\nl o \n\n@ -\n@- @</w>\n",
    ],
)
def test_merges_of_fastbpe_and_of_other_tools(merges, tmp_path, content):
    (path := tmp_path / "other").write_text(content)
    flags = (DataConfig(bpe_codes=name) for name in (str(path), merges))
    assert PLAIN.with_flags(next(flags)) == PLAIN.with_flags(next(flags))


@pytest.mark.parametrize("content", [WORDS.to_bytes(), b"a 7\n<s> 1 #fairseq:overwrite", b"a\t7"])
def test_a_dictionary_is_not_taken_for_merges(tmp_path, content):
    (path := tmp_path / "vocab").write_bytes(content)
    with pytest.raises(UserError, match="is a dictionary"):
        PLAIN.with_flags(DataConfig(bpe_codes=str(path)))
    path.write_text("1 0\nl o\n")
    assert PLAIN.with_flags(DataConfig(bpe_codes=str(path))).segmenter.model == b"1 0\nl o\n"


def test_a_tokenizer_survives_its_files_and_a_pickle(learned, merges, tmp_path):
    for tokenizer in (learned, PLAIN, PLAIN.with_flags(DataConfig(bpe_codes=merges))):
        tokenizer.encode_source("low")
        files = tokenizer.to_files()
        assert (
            SubwordTokenizer.from_files(files) == pickle.loads(pickle.dumps(tokenizer)) == tokenizer
        )
        assert SubwordTokenizer.from_files(files).to_files() == files
        assert not any(tmp_path.name.encode() in content for content in files.values())
    assert not learned.same_vocabulary(replace(learned, target_dictionary=WORDS))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_old_tokenizer_equals_itself_in_todays_format(version):
    folder = Path(__file__).parent / f"format_{version}"
    old = load_tokenizer({path.name: path.read_bytes() for path in folder.iterdir()})
    files = old.to_files()
    assert json.loads(files[MANIFEST])["format_version"] == FORMAT_VERSION
    new, line = load_tokenizer(files), "The\xa0 do\u0308g ☃"
    assert new == old and new.same_vocabulary(old) and new.to_files() == files
    assert new.encode_target(line).tolist() == old.encode_target(line).tolist()


@pytest.mark.parametrize("kind", [SubwordTokenizer, PretrainedTokenizer])
def test_each_kind_of_tokenizer_has_the_whole_interface(kind):
    wanted = {name for name in vars(Tokenizer) if not name.startswith("_")}
    assert wanted <= {*dir(kind), *kind.__dataclass_fields__}


def test_a_tokenizer_says_what_it_can_do(learned):
    assert (PLAIN.subword_method, PLAIN.subword_mark, PLAIN.unicode_form) == ("none", "@@ ", None)
    assert (learned.subword_mark, learned.unicode_form) == (None, "NFC")
    assert PLAIN.has_source_token("lo@@") and not PLAIN.has_source_token("lo")
    assert PLAIN.can_spell("w d") and not PLAIN.can_spell("w x")
    assert PLAIN.reads_moses_escapes and not learned.reads_moses_escapes
    ids = learned.encode_target("the dog")
    assert learned.without_detokenizing(joins_subwords=False).decode(ids).startswith("▁")
    assert learned.without_detokenizing(joins_subwords=True).decode(ids) == "the dog"


def test_a_vocabulary_may_have_several_ends():
    assert PLAIN.vocabulary.ends == (EOS,)
    assert replace(PLAIN.vocabulary, other_ends=(7, 5)).ends == (EOS, 7, 5)


def test_damaged_or_newer_files_are_refused(learned):
    files = learned.to_files()
    newer = json.dumps(json.loads(files[MANIFEST]) | {"format_version": 4}).encode()
    with pytest.raises(UserError, match=r"format 4.*Upgrade"):
        SubwordTokenizer.from_files(files | {MANIFEST: newer})
    for name in files:
        for content in (b"", b"[]", b"\xff\xfe\xfd", b'{"format_version": 1}x'):
            with pytest.raises(UserError):
                SubwordTokenizer.from_files(files | {name: content}).encode_source("a")


def test_merges_give_the_ids_of_subword_nmt_and_fairseq(reference_data):
    folder = reference_data / "fairseq-reference"
    tokenizer = read_tokenizer(de_en(folder / "data-bin", bpe_codes=str(folder / "text/bpe.codes")))
    test = open_corpus(de_en(folder / "data-bin"), ["test"]).splits["test"]
    for index, line in enumerate(read_lines(folder / "text/test.tok.de")):
        assert tokenizer.encode_source(line).tolist() == test.source[index].tolist()
