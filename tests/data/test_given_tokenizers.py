"""A sentencepiece model from elsewhere, a trained model's tokeniser, and symbols kept whole."""

import io
import json
import shutil
from pathlib import Path

import pytest
import sentencepiece

from pipetrain.data.opening import open_corpus, read_tokenizer
from pipetrain.data.tokenizers.dictionary import UNK
from pipetrain.loading.models import open_model
from pipetrain.schema import DataConfig
from tests.command import in_process
from tests.data.corpora import PAIRS, contents, de_en, ids, write_corpus
from tests.toy import TOY

FIXTURES = Path(__file__).parent.parent / "fairseq/fixtures"
SMALL = [*TOY[:5], *TOY[7:], "--max-update", 1]  # Without its --bpe.
FOREIGN = {
    "unigram": {},
    "t5": {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "control_symbols": ["<2en>"]},
    "bytes": {"model_type": "bpe", "byte_fallback": True, "user_defined_symbols": ["\n", "<pad>"]},
    "suffix": {"treat_whitespace_as_suffix": True, "unk_piece": "[UNK]"},
}


def foreign(folder, kind="unigram"):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for pair in PAIRS for line in pair),
        model_writer=model,
        vocab_size=400,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **FOREIGN[kind],
    )
    (path := folder / f"{kind}.model").write_bytes(model.getvalue())
    return path, sentencepiece.SentencePieceProcessor(str(path))


def prepare(text, destdir, *flags, status=0):
    flags = ["--trainpref", text / "train", "--validpref", text / "valid", *flags]
    langs = [] if "--path" in flags else ["-s", "de", "-t", "en"]
    return in_process("prepare", *langs, *flags, "--destdir", destdir, status=status).stderr


def symbols(tokenizer, line):
    return [tokenizer.source_dictionary.symbols[i] for i in tokenizer.encode_source(line)[:-1]]


@pytest.fixture
def text(tmp_path):
    return write_corpus(tmp_path / "text")


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_model_splits_as_its_library_does(text, tmp_path, kind):
    path, library = foreign(tmp_path, kind)
    prepare(text, tmp_path / "bin", "--sentencepiece-model", path)
    corpus = open_corpus(DataConfig(path=str(tmp_path / "bin")), ["valid"])
    tokenizer, valid = corpus.tokenizer, corpus.splits["valid"]
    for line in [*(german for german, _ in PAIRS), "Ｄer  Hund"]:
        assert symbols(tokenizer, line) == library.encode(line, out_type=str)
    assert list(map(tokenizer.decode, ids(valid.target))) == valid.references()
    snowman = tokenizer.encode_target("The ☃")
    assert tokenizer.decode(snowman) == ("The ☃" if kind == "bytes" else "The <unk>")
    assert tokenizer.vocabulary.count_unknown(snowman) == (3 if kind == "bytes" else 1)
    assert open_corpus(de_en(text, sentencepiece_model=str(path)), []).tokenizer == tokenizer


def test_a_checkpoint_keeps_a_foreign_model_and_exports_or_says_why_not(text, tmp_path):
    (path, _), run = foreign(tmp_path), tmp_path / "run"
    flags = [*SMALL, "--sentencepiece-model", path, "--user-defined-symbols", "<sep>,Hund"]
    in_process("train", text, *flags, "--save-dir", run)
    in_process("train", text, *flags, "--save-dir", run, "--max-update", 2)
    other = ["--sentencepiece-model", foreign(tmp_path, "t5")[0], "--input", text / "test.de"]
    assert "differs" in in_process("translate", "--cpu", "--path", run, *other, status=2).stderr
    path.unlink()
    done = in_process("translate", "--cpu", "--path", run, *other[2:])
    assert done.stdout.count("\n") == 15
    tokenizer = open_model(run).tokenizer
    assert symbols(tokenizer, "Hund<sep>Hund") == ["▁", "Hund", "<sep>", "Hund"]
    export = ["export", "--path", run, "--format"]
    (tmp_path / "out").mkdir()
    in_process(*export, "fairseq", "--output", tmp_path / "out/model.pt")
    assert read_tokenizer(de_en(tmp_path / "out")) == tokenizer
    refused = in_process(*export, "huggingface", "--output", tmp_path / "hf", status=2)
    assert "learned elsewhere" in refused.stderr


def test_a_fairseq_folder_of_pieces_takes_raw_text_with_their_model(text, tmp_path):
    path, library = foreign(tmp_path)
    split = [[" ".join(library.encode(side, out_type=str)) for side in pair] for pair in PAIRS]
    pieces = write_corpus(tmp_path / "pieces", train=split[:50], valid=split[50:65])
    prepare(pieces, folder := tmp_path / "bin", "--bpe", "none", "--joined-dictionary")
    for own in [folder / "pipetrain.json", *folder.glob("valid.*.txt")]:
        own.unlink()
    flags = ["--bpe", "sentencepiece", "--sentencepiece-model", path]
    in_process("train", folder, *SMALL, *flags, "--save-dir", tmp_path / "run")
    tokenizer = open_model(tmp_path / "run").tokenizer
    stored = open_corpus(de_en(folder), ["train"]).splits["train"]
    assert [tokenizer.encode_source(de).tolist() for de, _ in PAIRS[:50]] == ids(stored.source)
    assert list(map(tokenizer.decode, ids(stored.target))) == [en for _, en in PAIRS[:50]]
    grown = tokenizer.with_flags(DataConfig(add_tokens=["<new>"]))
    assert grown.encode_source(PAIRS[0][0]).tolist() == stored.source[0].tolist()
    # Raw text, with fairseq's dictionary.
    prepare(text, tmp_path / "again", *flags, "--srcdict", folder / "dict.de.txt")
    assert read_tokenizer(de_en(tmp_path / "again")) == tokenizer
    assert contents(folder).items() <= contents(tmp_path / "again").items()


def test_a_fairseq_checkpoint_with_a_sentencepiece_model(tmp_path):
    path, library = foreign(tmp_path)
    (tmp_path / "raw").write_text(f"{PAIRS[0][0]}\n")
    (tmp_path / "pieces").write_text(" ".join(library.encode(PAIRS[0][0], out_type=str)))
    flags = ["translate", FIXTURES / "separate", "--path", FIXTURES / "post_norm.pt", "--cpu"]
    given = ["--bpe", "sentencepiece", "--sentencepiece-model", path, "--input", tmp_path / "raw"]
    joined = ["--remove-bpe", "sentencepiece", "--input", tmp_path / "pieces"]
    assert in_process(*flags, *given).stdout == in_process(*flags, *joined).stdout != "\n"


def test_format_3_opens():
    """The folder is as that format's release wrote it. Never make it again."""
    corpus = open_corpus(DataConfig(path=str(Path(__file__).parent / "format_3")), ["valid"])
    tokenizer, valid = corpus.tokenizer, corpus.splits["valid"]
    assert list(map(tokenizer.decode, ids(valid.target))) == ["The dog<sep>waits."]
    assert tokenizer.encode_source("Ｄer Hund wartet.").tolist() == valid.source[0].tolist()
    assert json.loads(tokenizer.to_files()["pipetrain.json"])["format_version"] == 3


@pytest.mark.parametrize("bpe", ["sentencepiece", "subword_nmt", "none"])
def test_symbols_are_never_split(text, tmp_path, bpe):
    (codes := tmp_path / "codes").write_text("#version: 0.2\ne r</w>\n")
    flags = ["--bpe", bpe, *["--bpe-codes", codes] * (bpe == "subword_nmt")]
    prepare(text, tmp_path / "bin", *flags, "--user-defined-symbols", '<sep>,[x="1"],Hund')
    settings = {"bpe": bpe, "bpe_codes": str(codes) if bpe == "subword_nmt" else None}
    raw = de_en(text, user_defined_symbols=["<sep>", '[x="1"]', "Hund"], **settings)
    tokenizer = read_tokenizer(de_en(tmp_path / "bin"))
    assert open_corpus(raw, []).tokenizer == tokenizer
    line = 'Der Hund <sep> [x="1"]'
    assert {"<sep>", '[x="1"]', "Hund"} < set(symbols(tokenizer, line))
    assert tokenizer.decode_source(tokenizer.encode_source(line)) == line
    if bpe == "sentencepiece":
        assert tokenizer.decode(tokenizer.encode_target("a<sep>☃  b")) == "a<sep>☃  b"
    flags = [*SMALL, "--user-defined-symbols", "<other>", "--save-dir", tmp_path / "run"]
    flags.remove("--share-all-embeddings")
    assert "made without it" in in_process("train", tmp_path / "bin", *flags, status=2).stderr


def test_prepare_with_a_trained_models_tokeniser(toy_run, tmp_path, log):
    text = write_corpus(tmp_path / "text", train=[("h z", "H Z")], valid=[("a", "A")])
    prepare(text, tmp_path / "bin", "--path", toy_run)
    corpus, own = open_corpus(de_en(tmp_path / "bin"), ["train"]), open_model(toy_run).tokenizer
    assert corpus.tokenizer == own and corpus.splits["train"].source[0][1] == UNK
    prepare(text, tmp_path / "back", "--path", toy_run, "-s", "en")
    back = open_corpus(DataConfig(path=str(tmp_path / "back")), ["train"])
    assert ids(back.splits["train"].source) == ids(corpus.splits["train"].target)


def test_a_dictionary_brings_the_tokeniser_of_its_folder(text, tmp_path):
    prepare(text, tmp_path / "first")
    more = write_corpus(tmp_path / "more", train=PAIRS[70:], valid=PAIRS[:2])
    prepare(more, tmp_path / "second", "--srcdict", tmp_path / "first/dict.de.txt")
    assert read_tokenizer(de_en(tmp_path / "second")) == read_tokenizer(de_en(tmp_path / "first"))


def test_refusals(text, tmp_path, toy_run):
    path, _ = foreign(tmp_path)
    shutil.copy(text / "train.de", tmp_path / "a.vocab")
    (tmp_path / "empty").touch()
    for flags, message in [
        (["--sentencepiece-model", tmp_path / "a.vocab"], "a.vocab is not a sentencepiece model"),
        (["--sentencepiece-model", tmp_path / "empty"], "is not a sentencepiece model"),
        (["--sentencepiece-model", tmp_path / "missing"], "cannot read"),
        (["--sentencepiece-model", path, "--bpe", "none"], "needs --bpe sentencepiece"),
        (["--user-defined-symbols", "</s>"], "keeps for itself"),
        (["--user-defined-symbols", "<sep>", "--tokenizer", "moses"], "first makes that"),
        (["--path", FIXTURES / "post_norm.pt"], "Give those to --srcdict"),
        (["--path", toy_run, "--nwordssrc", 9], "brings the model's dictionaries"),
    ]:
        assert message in prepare(text, tmp_path / "bin", *flags, status=2)
    assert not (tmp_path / "bin").exists()
