"""The tag or task that tells a model which language to write, and languages that were added."""

import json
import shutil

import pytest
import transformers as tf

from pipetrain import Translator
from pipetrain.data.tokenizers.pretrained import MANIFEST, PretrainedTokenizer
from pipetrain.errors import UserError
from pipetrain.loading.models import open_model
from pipetrain.schema import DataConfig
from tests.command import in_process
from tests.pretrained.made_up import Original, lines
from tests.toy import corpora, write_toy

SEARCH = ["--cpu", "--beam", 1, "--max-len-b", 6]
QUICK = [*SEARCH, "--batch-size", 8, "--lr", 0.003, "--disable-validation"]
SOURCES = lines(4)


@pytest.fixture
def translate(tmp_path):
    def run(model, flags, sources=SOURCES, *more, status=0):
        (tmp_path / "input").write_text("".join(f"{line}\n" for line in sources))
        files = ["--path", model, "--input", tmp_path / "input"]
        done = in_process("translate", *files, *SEARCH, *flags.split(), *more, status=status)
        return done.stderr if status else done.stdout.splitlines()

    return run


def by_transformers(kind, folder, prefix):
    return Original(kind, folder).translate([prefix + s for s in SOURCES], max_new_tokens=6)


def corpus_of(folder, source, target):
    write_toy(folder, train=8, valid=2, test=2)
    texts = {path: path.read_text() for path in folder.iterdir()}
    for path, text in texts.items():
        path.with_suffix(f".{source if path.suffix == '.de' else target}").write_text(text)
    return folder


def export(run, folder):
    in_process("export", "--path", run, "--format", "huggingface", "--output", folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "flags", "prefix"),
    [
        ("madlad", "-t nb", "<2no> "),
        ("madlad", "-s de -t tgt --lang-codes tgt=pt-br", "<2pt_BR> "),
        ("marian-tags", "-s ger -t zh-TW", ">>cmn_Hant<< "),
        ("t5-tasks", "-s deu_Latn -t English", "A b: "),
        ("t5-tasks", "-t fr", "A c: "),
        ("marian-one-way", "-s de -t en", ""),
        ("byt5", "", ""),
    ],
)
def test_the_prefix_is_found_in_any_spelling(kind, flags, prefix, saved, translate):
    assert translate(saved(kind), flags) == by_transformers(kind, saved(kind), prefix)


@pytest.mark.parametrize(
    ("kind", "flags", "said"),
    [
        ("madlad", "", "It has: de, en, no, pt_BR, pt_PT."),
        ("madlad", "-t ja", "It has: de, en, no, pt_BR, pt_PT."),
        ("madlad", "-t pt", "could mean pt_BR or pt_PT"),
        ("marian-tags", "", "Name one with -t"),
        ("marian-tags", "-s fr -t en", "translates de to mul"),
        ("t5-tasks", "", "-s de -t en, -s de -t fr"),
        ("t5-tasks", "-s en -t de", "no task for en to de"),
        ("marian-one-way", "-s en -t de", "translates deu to eng"),
    ],
)
def test_another_language_is_refused(kind, flags, said, saved, translate):
    assert said in translate(saved(kind), flags, status=2)


@pytest.mark.parametrize("kind", ["t5-tasks", "marian-one-way"])
def test_every_way_of_decoding_refuses(kind, saved, toy):
    files = ["--input", toy / "test.en", "--reference", toy / "test.de"]
    for command in (["evaluate", toy], ["generate", toy], ["evaluate", *files], ["score", *files]):
        done = in_process(
            *command, "--path", saved(kind), "--cpu", "-s", "en", "-t", "de", status=2
        )
        assert "translates" in done.stderr and not done.stdout
    with (
        pytest.raises(UserError, match="translates"),
        Translator(saved(kind), source_lang="en", target_lang="de", cpu=True) as translator,
    ):
        translator.translate(SOURCES)


def test_a_run_is_not_evaluated_backwards(toy_run, toy, translate):
    flags = ["--path", toy_run, "--cpu", "-s", "en", "-t", "de"]
    for command in ("evaluate", "generate"):
        assert "translates de to en" in in_process(command, toy, *flags, status=2).stderr
    assert translate(toy_run, "-s deu -t eng_Latn") == translate(toy_run, "")


@pytest.mark.parametrize(
    ("kind", "prefix"), [("madlad", "<2no> "), ("marian-tags", ">>fra<< "), ("t5-tasks", "c: ")]
)
def test_a_line_or_a_flag_may_bring_the_prefix(kind, prefix, saved, translate):
    expected, tagged = by_transformers(kind, saved(kind), prefix), [prefix + s for s in SOURCES]
    assert translate(saved(kind), "", tagged) == expected
    assert translate(saved(kind), "-t ja", SOURCES, "--source-prefix", prefix) == expected
    if kind != "t5-tasks":
        assert translate(saved(kind), "-t en", tagged) == expected


@pytest.mark.parametrize(
    ("kind", "source", "target", "prefix"),
    [
        ("t5-tasks", "en", "de", "translate English to German: "),
        ("t5-tasks", "src", "tgt", ""),
        ("madlad", "de", "liv", "<2liv> "),
        ("marian-tags", "de", "liv", ">>liv<< "),
        ("marian-one-way", "en", "de", ""),
    ],
)
def test_fine_tuning_makes_a_prefix(kind, source, target, prefix, saved, translate, tmp_path):
    data, run = corpus_of(tmp_path / "data", source, target), tmp_path / "run"
    flags = ["-s", source, "-t", target, "--finetune-from-model", saved(kind), "--save-dir", run]
    for updates in (1, 2) if "liv" in prefix else (1,):  # A run with a new tag is also resumed.
        in_process("train", data, *flags, *QUICK, "--max-update", updates)
    tokenizer = open_model(run).tokenizer
    assert tokenizer.source_prefix == prefix
    assert tokenizer.vocabulary.unknown not in tokenizer.encode_source("a")
    folder = export(run, tmp_path / "out")
    assert translate(folder, f"-s {source} -t {target}") == translate(run, "")


def test_prefixes_tell_several_targets_apart(saved, toy, tmp_path):
    directions = [("de", "en"), ("en", "de")]
    ways = [{"path": str(toy), "source_lang": s, "target_lang": t} for s, t in directions]
    flags = ["--finetune-from-model", saved("mt5"), "--save-dir", tmp_path, "--max-update", 1]
    in_process("train", corpora(ways), *flags, *QUICK)
    tokenizer = open_model(tmp_path).tokenizer
    assert tokenizer.with_languages("en", "de").source_prefix == "translate English to German: "
    assert tokenizer.source_prefix == "translate German to English: "
    with pytest.raises(UserError, match="no task for de to fr"):
        tokenizer.with_languages("de", "fr").encode_source("a")


@pytest.mark.parametrize(
    ("kind", "direction", "prefix"),
    [
        ("t5-tasks", ("en", "de"), ""),
        ("t5-tasks", ("deu", "eng"), ""),
        ("t5-tasks", ("de", "en"), "A b: "),
        ("madlad", ("de", "nb"), ""),
        ("madlad", ("de", "no"), "<2no> "),
        ("marian-tags", ("de", "fr"), ">>fra<< "),
        ("marian-one-way", ("en", "de"), ""),
    ],
)
def test_a_checkpoint_of_format_2_keeps_the_prefix_that_it_had(kind, direction, prefix, saved):
    files = open_model(saved(kind)).tokenizer.with_languages(*direction).to_files()
    manifest = json.loads(files[MANIFEST])
    del manifest["learned"], manifest["added_pieces"]
    old = PretrainedTokenizer.from_files(files | {MANIFEST: json.dumps(manifest).encode()})
    expected = tf.AutoTokenizer.from_pretrained(saved(kind))(f"{prefix}a b")["input_ids"]
    # Format 3 first stored such a tokenizer again with null for its prefix.
    unstored = json.dumps(manifest | {"learned": [[*direction, None]]}).encode()
    assert PretrainedTokenizer.from_files(files | {MANIFEST: unstored}) == old
    assert all(prefix is not None for *_, prefix in old.learned)
    for tokenizer in (old, PretrainedTokenizer.from_files(old.to_files())):
        assert tokenizer.with_flags(DataConfig()).encode_source("a b").tolist() == expected


@pytest.mark.parametrize(("kind", "prefix"), [("t5-tasks", ""), ("madlad", "<2en> ")])
def test_a_checkpoint_of_format_2_serves_other_sources_as_it_did(kind, prefix, saved):
    files = open_model(saved(kind)).tokenizer.with_languages("de", "en").to_files()
    manifest = json.loads(files[MANIFEST])
    del manifest["learned"]
    old = PretrainedTokenizer.from_files(files | {MANIFEST: json.dumps(manifest).encode()})
    assert old.with_languages("cs", "en").needed_prefix == prefix
    assert set(old.task_prefixes) == {("de", "en")}


@pytest.mark.parametrize("way", ["plain", "special", "replacing", "no row"])
def test_a_language_that_was_added_in_transformers(way, saved, translate, tmp_path):
    folder, original = (
        shutil.copytree(saved("nllb"), tmp_path / "model"),
        Original("nllb", saved("nllb")),
    )
    tokenizer = original.tokenizer
    if way == "no row":
        tokenizer.add_tokens(["<a>", "<b>", "<c>"])  # They take the model's spare rows.
    if way == "replacing":
        tokenizer.add_special_tokens({"extra_special_tokens": ["liv_Latn"]})
    else:
        tokenizer.add_tokens(["liv_Latn"], special_tokens=way == "special")
    tokenizer.save_pretrained(folder)
    if way == "no row":
        assert "no row for it" in translate(folder, "-s de -t liv", status=2)
        data, run = corpus_of(tmp_path / "data", "de", "liv"), tmp_path / "run"
        flags = ["--finetune-from-model", folder, "--add-tokens", "liv_Latn", "--save-dir", run]
        in_process("train", data, "-s", "de", "-t", "liv", *flags, *QUICK, "--max-update", 1)
        assert open_model(run).tokenizer.vocabulary.first == len(tokenizer) - 1
        return
    first = tokenizer.convert_tokens_to_ids("liv_Latn")
    rows = original.generate(SOURCES, forced_bos_token_id=first, max_new_tokens=6).tolist()
    pieces = range(4, tokenizer.convert_tokens_to_ids(":") + 1)
    expected = [" ".join(tokenizer.decode([t for t in row if t in pieces]).split()) for row in rows]
    assert translate(folder, "-s de -t liv") == expected and any(expected)


@pytest.mark.parametrize(
    ("kind", "code"), [("nllb", "myv_Cyrl"), ("mbart-50", "myv_XX"), ("m2m-100", "myv")]
)
def test_the_advised_new_language_is_read_back_from_an_export(
    kind, code, saved, translate, tmp_path
):
    data, run = corpus_of(tmp_path / "data", "de", "myv"), tmp_path / "run"
    command = ["train", data, "-s", "de", "-t", "myv", "--finetune-from-model", saved(kind)]
    command += [*QUICK, "--max-update", 1, "--save-dir", run]
    advice = f"--add-tokens {code} --lang-codes myv={code}"
    assert advice in in_process(*command, status=2).stderr
    in_process(*command, *advice.split())
    assert translate(export(run, tmp_path / "out"), "-s de -t myv") == translate(run, "")
