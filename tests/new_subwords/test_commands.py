"""--new-subwords on the command line: training, resuming, planning, exporting and refusals."""

import json
import subprocess
import sys
from itertools import product

import pytest
import torch
import transformers as tf

from pipetrain.loading.models import open_model
from pipetrain.models.tuned_weights import stored_new_rows
from tests.command import in_process, pipetrain
from tests.export.models import by_example, translate
from tests.new_subwords.made_up import ALPHABETS, KINDS, known, language, write_corpus
from tests.toy import TOY

LANGS = ["--cpu", "-s", "en", "-t", "de"]
QUICK = ["--batch-size", 8, "--lr", 0.003, "--beam", 1, "--max-len-b", 4, "--disable-validation"]
NEW = ["--new-subwords", 60]
HELD_OUT = language(ALPHABETS["cyrillic"], 5, seed=2)


def cases(quick, every):
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in every]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("new") / "data")


@pytest.fixture
def tune(corpus, tmp_path):
    def run(base, *flags, name="run", status=0):
        start = ["--finetune-from-model", base, "--save-dir", tmp_path / name, "--max-update", 1]
        return in_process("train", corpus, *LANGS, *QUICK, *start, *flags, status=status).stderr

    return run


def target_ids(tokenizer, line):
    side = tokenizer.vocabulary.target
    return tokenizer.encode_target(line).tolist()[len(side.before) : -len(side.after)]


def check_export(run, folder, kind="huggingface", lines=HELD_OUT):
    """Check that an export gives our ids and our text, also when pipetrain opens it."""
    in_process("export", "--path", run, "--format", kind, "--output", folder)
    ours, theirs = open_model(run).tokenizer, tf.AutoTokenizer.from_pretrained(folder)
    # M2M-100's class cannot be set to an added language, and splits both sides alike.
    side = "text" if isinstance(theirs, tf.M2M100Tokenizer) else "text_target"
    for line in lines:
        own = target_ids(ours, line)
        found = theirs(**{side: line}, add_special_tokens=False)["input_ids"]
        assert found[-len(own) :] == own and theirs.decode(own).strip() == line
    if kind != "ctranslate2" and ours.subword_method == "pretrained":
        again = open_model(folder).tokenizer.with_languages("en", "de")
        assert all(target_ids(again, line) == target_ids(ours, line) for line in lines)


@pytest.mark.parametrize("kind", cases(["t5"], KINDS))
def test_they_are_added_resumed_and_exported(kind, saved, tune, tmp_path):
    assert "adding 60 subwords for de" in tune(saved(kind), *NEW)
    first = open_model(run := tmp_path / "run").tokenizer
    assert "resuming" in tune(saved(kind), *NEW, "--max-update", 2)
    assert "resuming" in tune(saved(kind), "--max-update", 3)
    assert open_model(run).tokenizer.same_vocabulary(first)
    assert "--new-subwords 60, not 70" in tune(saved(kind), "--new-subwords", 70, status=2)
    check_export(run, tmp_path / "out")

    for name, base in ("more", run), ("from-export", tmp_path / "out"):
        assert "adding 9 subwords for de" in tune(base, "--new-subwords", 9, name=name)
        more = open_model(tmp_path / name).tokenizer
        lines = language(ALPHABETS["cyrillic"], 40)
        assert sum(map(len, map(more.encode_target, lines))) < sum(
            map(len, map(first.encode_target, lines))
        )


@pytest.mark.slow
@pytest.mark.parametrize("script", ["latin", "cyrillic"])
@pytest.mark.parametrize("kind", KINDS)
def test_trimming_keeps_them_and_their_rows(kind, script, saved, tmp_path):
    data, runs = write_corpus(tmp_path / "data", script), []
    flags = [data, *LANGS, *QUICK, *NEW, "--finetune-from-model", saved(kind), "--max-update", 1]
    for name, more in ("whole", []), ("trimmed", ["--trim-vocabulary"]):
        in_process("train", *flags, *more, "--lr", 1e-9, "--save-dir", tmp_path / name)
        runs.append(open_model(tmp_path / name))
    assert runs[1].tokenizer.vocabulary.target.size < runs[0].tokenizer.vocabulary.target.size
    keys = [f"model/{table}.weight" for table in ("target_embedding", "source_embedding")]
    key, lines = (
        next(k for k in keys if k in runs[0].weights.specs),
        language(ALPHABETS[script], 40),
    )
    whole, trimmed = (
        run.weights.read(key)[[i for line in lines for i in target_ids(run.tokenizer, line)]]
        for run in runs
    )
    torch.testing.assert_close(trimmed, whole)
    check_export(tmp_path / "trimmed", tmp_path / "out", lines=lines)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "m2m-bpe", "bytes"])
def test_they_go_with_both_directions_and_augmenting(kind, saved, tune, tmp_path):
    flags = [*NEW, "--both-directions", "--subword-dropout", 0.1, "--augment-case", 0.2]
    assert "adding 60 subwords for de" in tune(saved(kind), *flags, "--trim-vocabulary")
    assert "resuming" in tune(saved(kind), "--max-update", 2)
    check_export(tmp_path / "run", tmp_path / "out")


TUNINGS = {
    "lora": ["--lora-rank", 2],
    "frozen": ["--freeze", "embeddings"],
    "qlora": ["--lora-rank", 2, "--quantize", "int8"],
}


@pytest.mark.slow
@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("kind", ["llama", "wrapped", "nllb", "marian-two"])
def test_their_rows_train_beside_a_frozen_table(kind, tuning, saved, tune, tmp_path):
    flags = [*NEW, *TUNINGS[tuning], "--pipeline-devices", "0,1"]
    tune(saved(kind), *flags)
    before = open_model(run := tmp_path / "run")
    rows = stored_new_rows(before.weights)
    values = {table: before.weights.read(f"model/{table}.new_rows.weight") for table in rows}
    tune(saved(kind), *flags, "--max-update", 2)
    after, new = open_model(run), before.tokenizer.new_ids(open_model(saved(kind)).tokenizer)
    assert rows and len(new[1]) >= 60
    for table, ids in rows.items():
        assert list(ids) == new[table != "source_embedding"]
        is_unread = (kind, table) == ("marian-two", "source_embedding")
        assert (
            after.weights.read(f"model/{table}.new_rows.weight").equal(values[table]) == is_unread
        )
    check_export(run, tmp_path / "out", "huggingface" if tuning == "frozen" else "peft")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "nllb", "m2m-bpe", "marian", "llama", "bytes"])
def test_the_examples_of_the_exports_translate_as_we_do(kind, saved, tune, tmp_path):
    tune(saved(kind), *NEW, "--lora-rank", 2, "--max-update", 5)
    text = "".join(f"{line}\n" for line in HELD_OUT + known(3))
    (tmp_path / "input").write_text(text)
    ours = in_process(
        "translate", "--cpu", "--path", tmp_path / "run", "--input", tmp_path / "input"
    )
    for name in ["peft", "ctranslate2"]:
        check_export(tmp_path / "run", tmp_path / name, name)
        command = [sys.executable, tmp_path / name / "example.py"]
        theirs = subprocess.run(command, input=text, capture_output=True, encoding="utf-8")
        assert theirs.stdout == ours.stdout, theirs.stderr


@pytest.mark.slow
def test_a_decoder_only_model_takes_added_tokens(saved, tune, tmp_path):
    tune(saved("bytes"), "--add-tokens", "<formal>", *NEW, "--lora-rank", 2)
    assert "resuming" in tune(saved("bytes"), "--max-update", 2)
    assert "lacks some of" in tune(saved("bytes"), "--add-tokens", "<other>", status=2)
    ours = open_model(tmp_path / "run").tokenizer
    (index,) = target_ids(ours, "<formal>")
    assert index in ours.encode_source("<formal> a") and ours.decode([index]) == "<formal>"
    check_export(tmp_path / "run", tmp_path / "out")
    assert tf.AutoTokenizer.from_pretrained(tmp_path / "out")("<formal>")["input_ids"] == [index]


@pytest.mark.slow
def test_a_model_of_our_own_takes_them(toy, tune, tmp_path):
    flags = [*TOY, "--bpe", "sentencepiece", "--max-update", 1, "--disable-validation"]
    in_process("train", toy, *flags, "--save-dir", base := tmp_path / "base")
    assert "adding 60 subwords for de" in tune(base, *NEW)
    assert "resuming" in tune(base, *NEW, "--max-update", 2)
    before, after = (open_model(path).tokenizer for path in (base, tmp_path / "run"))
    for line in HELD_OUT:
        assert len(after.encode_target(line)) < 0.4 * len(before.encode_target(line))
        assert after.decode(after.encode_target(line)) == line
    for line in known(20, seed=1):
        assert after.encode_source(line).tolist() == before.encode_source(line).tolist()
    check_export(tmp_path / "run", tmp_path / "out")


@pytest.mark.slow
def test_plan_learns_them_from_data(corpus, saved):
    flags = [corpus, *LANGS, *NEW, "--finetune-from-model", saved("nllb"), "--batch-size", 2]
    assert "adding 60 subwords" in in_process("plan", *flags, "--lora-rank", 2).stderr


@pytest.mark.slow
def test_plan_counts_their_rows_without_data(saved):
    def plan(*flags):
        flags = [*LANGS, "--finetune-from-model", saved("marian"), "--batch-size", 2, *flags]
        flags += ["--optimizer", "adam", "--json"]
        return json.loads(in_process("plan", *flags).stdout)["lanes"][0]["peak_bytes"]

    # A trained weight takes 16 bytes, and a row has 18 weights.
    assert plan(*NEW) - plan() >= 60 * 18 * 16
    assert plan(*NEW, "--lora-rank", 2) - plan("--lora-rank", 2) >= 60 * 18 * (16 + 4)


@pytest.mark.slow
def test_all_ranks_learn_the_same_subwords(corpus, saved, tune, tmp_path):
    tune(saved("nllb"), *NEW)
    flags = [*LANGS, *QUICK, *NEW, "--finetune-from-model", saved("nllb"), "--max-update", 1]
    flags += ["--pipeline-backend", "native", "--pipeline-devices", "0,1"]
    pipetrain("train", corpus, *flags, "--save-dir", tmp_path / "ranks")
    one, two = (open_model(tmp_path / name).tokenizer for name in ("run", "ranks"))
    assert one.same_vocabulary(two)


@pytest.mark.slow
def test_what_has_no_subwords_to_add_to_is_refused(corpus, toy, toy_run, saved, tune, tmp_path):
    assert "only bytes or whole words" in tune(saved("byt5"), *NEW, status=2)
    assert "made with --bpe none" in tune(toy_run, *NEW, status=2)
    for command in ["train", corpus, "--save-dir", tmp_path / "new"], ["plan", corpus], ["plan"]:
        assert "Add --finetune-from-model" in in_process(*command, *LANGS, *NEW, status=2).stderr
    in_process("prepare", *LANGS[1:], "--trainpref", toy / "train", "--destdir", tmp_path / "ids")
    flags = [*LANGS, *NEW, "--finetune-from-model", toy_run, "--save-dir", tmp_path / "new"]
    assert "DATA is prepared" in in_process("train", tmp_path / "ids", *flags, status=2).stderr


NEW_LANGUAGES = {"nllb": "myv_Cyrl", "m2m-bpe": "myv", "mbart-50": "mv_RU", "mbart-25": "mv_RU"}
NEW_TAGS = {"marian-tags": "myv", "madlad": "myv"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "order"),
    [
        *product(NEW_LANGUAGES | NEW_TAGS, ["together", "trimmed"]),
        *product(NEW_LANGUAGES, ["subwords first"]),
    ],
)
def test_they_go_with_a_new_language_token(kind, order, saved, tune, tmp_path):
    code = (NEW_LANGUAGES | NEW_TAGS)[kind]
    flags = ["--add-tokens", code, "--lang-codes", f"de={code}", "--lora-rank", 2]
    if order == "subwords first":
        tune(saved(kind), *NEW, name="first")
        tune(tmp_path / "first", *flags)
    else:
        trimming = ["--trim-vocabulary"] * (order == "trimmed")
        assert "adding 60 subwords for de" in tune(saved(kind), *flags, *NEW, *trimming)
    ours = open_model(run := tmp_path / "run").tokenizer
    sources, targets = ours.token_lists()
    pair = [*map(sources.__getitem__, ours.encode_source("a"))]
    pair += map(targets.__getitem__, ours.encode_target("a"))
    assert sum(code in token for token in pair) == 1
    written = {targets[index] for line in HELD_OUT for index in target_ids(ours, line)}
    assert len(written & {subword.text for subword in ours.new_subwords}) > 10
    check_export(run, tmp_path / "out")
    theirs = tf.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert theirs.convert_ids_to_tokens(range(len(targets))) == targets
    assert by_example(tmp_path / "out", known(3)) == translate(run, known(3), tmp_path)
