"""Characters that a vocabulary lacks: added in fine-tuning, and stood in for in translating."""

import pickle
from dataclasses import replace

import pytest
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetrain.data.tokenizers.dictionary import Dictionary
from pipetrain.data.tokenizers.interface import TrainingText
from pipetrain.data.tokenizers.pieces import sentencepiece_dictionary
from pipetrain.data.tokenizers.segmenter import Segmenter
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.loading.models import open_model
from pipetrain.schema import DataConfig
from tests.command import in_process
from tests.pretrained.made_up import LETTERS, PIECES, _sentencepiece
from tests.toy import TOY

FAMILIES = ["t5", "madlad", "bart", "mbart-50", "nllb", "m2m-100", "marian", "marian-two"]
OWN = ["sentencepiece", "counted pieces", "subword_nmt"]
SOURCE, TARGET = "añb ññ ç a", "Жa ЖЖ b ц¿ aЮ"
NEW = "¿ ç ñ Ж Ю ц"
LANGS = ["--cpu", "-s", "de", "-t", "en"]
QUICK = ["--batch-size", 8, "--lr", 0.003, "--beam", 1, "--max-len-b", 4, "--disable-validation"]


@pytest.fixture(scope="module")
def tokenizer_of(saved):
    def make(kind):
        if kind not in OWN:
            return open_model(saved(kind)).tokenizer.with_languages("de", "en")
        segmenter = Segmenter("sentencepiece", _sentencepiece(0))
        dictionary = sentencepiece_dictionary(segmenter.model)
        if kind == "counted pieces":
            dictionary = Dictionary.padded([(piece, 1) for piece in PIECES])
        if kind == "subword_nmt":
            segmenter = Segmenter(kind, "#version: 0.2\nЖ a</w>\n".encode())
            dictionary = Dictionary.padded([(c + end, 1) for c in LETTERS for end in ("", "@@")])
        return SubwordTokenizer("de", "en", dictionary, dictionary, segmenter)

    return make


def adapted(tokenizer, sources, targets):
    return tokenizer.adapt_to_texts([TrainingText(("de", "en"), sources, targets)], DataConfig())


def write_corpus(folder):
    folder.mkdir()
    for split in ("train", "valid"):
        (folder / f"{split}.de").write_text(f"{SOURCE}\na b\n")
        (folder / f"{split}.en").write_text(f"{TARGET}\nA B\n")
    return folder


@pytest.mark.parametrize("kind", [*FAMILIES, *OWN])
def test_any_training_text_survives_with_its_spaces(kind, tokenizer_of):
    before = tokenizer_of(kind)
    words = st.lists(st.text("abAЖцñ日¿😀", min_size=1, max_size=4), min_size=1, max_size=4)

    @settings(max_examples=2, deadline=None, derandomize=True, database=None)
    @given(st.lists(words.map(" ".join), min_size=4, max_size=8))
    def check(lines):
        lines = [*lines, TARGET]
        after = adapted(before, lines, lines)
        after = pickle.loads(pickle.dumps(type(after).from_files(after.to_files())))
        _, new_targets = after.new_ids(before)
        for line in lines:
            assert after.decode(after.encode_target(line)) == line
            assert after.vocabulary.unknown not in after.encode_source(line)
            assert after.readable(line) == (line, "")
        assert after.encode_target("a b A").tolist() == before.encode_target("a b A").tolist()
        assert after.encode_target("ЖЖ")[-1 - len(after.vocabulary.target.after)] in new_targets
        assert adapted(after, lines, lines).same_vocabulary(after)

    check()


@pytest.mark.parametrize("kind", ["t5", "m2m-100", "marian", "marian-two", "byt5"])
def test_they_are_added_named_resumed_and_exported(kind, saved, tmp_path):
    command = ["train", write_corpus(tmp_path / "data"), *LANGS, *QUICK]
    command += ["--finetune-from-model", saved(kind), "--save-dir", run := tmp_path / "run"]
    log = in_process(*command, "--max-update", 1).stderr
    assert (f"6 characters that the vocabulary lacks: {NEW}\n" in log) == (kind != "byt5")
    assert "resuming" in in_process(*command, "--max-update", 2).stderr

    in_process("export", "--path", run, "--format", "huggingface", "--output", tmp_path / "out")
    ours, theirs = open_model(run).tokenizer, tf.AutoTokenizer.from_pretrained(tmp_path / "out")
    again = open_model(tmp_path / "out").tokenizer.with_languages("de", "en")
    ids = theirs(SOURCE, text_target=TARGET)
    for tokenizer in (ours, again):
        assert tokenizer.encode_source(SOURCE).tolist() == ids["input_ids"]
        assert tokenizer.encode_target(TARGET).tolist() == ids["labels"]
        assert tokenizer.decode_source(ids["input_ids"]) == SOURCE
    assert theirs.decode(ids["labels"][kind == "m2m-100" :], skip_special_tokens=True) == TARGET


def test_none_adds_nothing_and_plan_counts_the_new_rows(saved, tmp_path):
    flags = [write_corpus(tmp_path / "data"), *LANGS, "--finetune-from-model", saved("t5")]
    assert NEW in in_process("plan", *flags, "--batch-size", 2).stderr
    flags += [*QUICK, "--max-update", 1, "--save-dir", tmp_path / "run"]
    in_process("train", *flags, "--add-tokens", "none")
    assert open_model(tmp_path / "run").tokenizer.same_vocabulary(open_model(saved("t5")).tokenizer)


def test_a_letter_is_added_as_the_tokenizer_composes_it(tokenizer_of):
    after = adapted(tokenizer_of("marian"), ["n\u0303a \uff41"], ["A\x7f"])
    assert after.added_tokens == ("ñ",)


@pytest.mark.parametrize("kind", [*FAMILIES, *OWN])
def test_the_base_letter_stands_in(kind, tokenizer_of):
    tokenizer = tokenizer_of(kind)
    assert tokenizer.readable("Äb đệ A\u0308  c") == ("Ab de A  c", "")
    assert tokenizer.readable("aЖ ≠ äЖ") == ("aЖ ≠ aЖ", "Ж≠")
    ids = tokenizer.encode_source("a Ж b").tolist()
    assert ids.count(tokenizer.vocabulary.end) == 1


@pytest.mark.parametrize("model", ["t5", "own"])
def test_a_translation_reads_the_base_letter(model, saved, toy_run, tmp_path):
    (tmp_path / "input").write_text("ä b č d\na b c d\n")
    flags = ["--path", saved(model) if model == "t5" else toy_run, "--input", tmp_path / "input"]
    first, second = in_process("translate", *flags, "--cpu", "--max-len-b", 8).stdout.splitlines()
    assert first == second


def test_bytes_that_were_learned_need_no_stand_in(toy, tmp_path):
    flags = [*TOY, "--bpe", "sentencepiece", "--max-update", 1, "--disable-validation"]
    in_process("train", toy, *flags, "--save-dir", tmp_path)
    before = open_model(tmp_path).tokenizer
    after = adapted(before, ["äЖ"], ["Ю"])
    after = SubwordTokenizer.from_files(after.to_files())
    assert before.readable("äЖ é") == ("aЖ e", "Ж") and after.readable("äЖ é") == ("äЖ e", "")
    assert replace(after, spelled="") == before
