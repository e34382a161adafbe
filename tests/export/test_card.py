"""The model card of an export: its example, its base and licence, its scores and its secrets."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from pipetrain.checkpoints.format import write_into
from pipetrain.checkpoints.progress import ValidationScores
from pipetrain.loading.models import open_model
from tests.command import in_process, metrics
from tests.export import decoder_models
from tests.export.cards import code_blocks, read_card, write_front_matter
from tests.export.models import by_example, export, save_own, subwords, translate
from tests.export.test_huggingface import fine_tuned
from tests.pretrained.made_up import lines, save_model
from tests.toy import TOY, corpora, write_languages

BASE = {"base_model": "owner/first", "license": "cc-by-nc-4.0"}


@pytest.fixture(scope="module")
def lora_run(saved, toy, tmp_path_factory):
    """Its base was a folder with a card, and is gone."""
    folder = tmp_path_factory.mktemp("secret")
    base = write_front_matter(shutil.copytree(saved("t5"), folder / "base"), **BASE)
    run = fine_tuned(base, toy, folder / "run", "--lora-rank", 2, "--source-prefix", "a: ")
    shutil.rmtree(base)
    return run


def changed(model, path, **progress):
    """Write a copy of the model with other progress."""
    checkpoint = open_model(model)
    write_into(path, replace(checkpoint, progress=replace(checkpoint.progress, **progress)))
    return path


def run_card(folder, sources, monkeypatch, capsys):
    """Return what the card's Python prints. Its shell command must print the same."""
    blocks = code_blocks(read_card(folder)[1])
    (folder / "source.txt").write_text("".join(f"{line}\n" for line in sources))
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    capsys.readouterr()
    try:
        exec(blocks["python"], {})
    finally:
        sys.modules.pop("example", None)
    printed = capsys.readouterr().out.splitlines()
    python, script, *redirection = shlex.split(blocks["sh"].splitlines()[-1])
    assert (python, redirection) == ("python", ["<", "source.txt"])
    assert by_example(folder, sources, script) == printed
    return printed


@pytest.mark.parametrize("kind", ["huggingface", "ctranslate2", "peft"])
def test_the_example_translates_as_we_do(kind, lora_run, tmp_path, monkeypatch, capsys):
    folder = export(lora_run, kind, tmp_path / "out", "--beam", 1)
    fields, _ = read_card(folder)
    assert fields["library_name"] == kind.replace("huggingface", "transformers")
    assert (fields["language"], fields["pipeline_tag"]) == (["de", "en"], "translation")
    assert BASE.items() <= fields.items()
    assert not re.search("secret|pytest|/tmp", (folder / "README.md").read_text())
    expected = translate(lora_run, lines(3), tmp_path, "--beam", 1)
    assert run_card(folder, lines(3), monkeypatch, capsys) == expected and any(expected)


def test_the_example_of_a_decoder_only_model(chat_model, tmp_path, monkeypatch, capsys):
    model, sources = chat_model("llama"), decoder_models.SOURCES[:3]
    flags = [*decoder_models.LANGS, *decoder_models.SEARCH]
    folder = export(model, "huggingface", tmp_path / "out", *flags)
    fields, body = read_card(folder)
    assert fields["pipeline_tag"] == "text-generation" and "{target_lang}:\\n{source}" in body
    expected = decoder_models.translate(model, sources, tmp_path, *flags)
    assert run_card(folder, sources, monkeypatch, capsys) == expected


def run_fairseq_card(folder, name, tmp_path):
    """Run the card's command with a stand-in that echoes, and return its arguments and output."""
    (programs := tmp_path / "bin").mkdir(exist_ok=True)
    program = programs / "fairseq-interactive"
    program.write_text(
        "#!/bin/sh\nprintf '%s\\0' \"$@\" > arguments\n"
        "while read -r line; do printf 'S-0\\tx\\nD-0\\t-1.0\\t%s\\n' \"$line\"; done\n"
    )
    program.chmod(0o755)
    (folder / "source.txt").write_text("A b\n")
    path = os.pathsep.join([str(programs), str(Path(sys.executable).parent), os.defpath])
    command = code_blocks(read_card(folder, name)[1])["sh"]
    output = subprocess.check_output(["sh", "-c", command], cwd=folder, env={"PATH": path})
    return (folder / "arguments").read_bytes().decode().split("\0")[:-1], output.decode()


def test_the_command_for_fairseq_has_the_flags_that_give_our_translations(tmp_path, monkeypatch):
    model = save_own(tmp_path / "model.safetensors", subwords("sentencepiece"), {})
    folder = export(model, "fairseq", tmp_path / "out", "--beam", 2)
    arguments, output = run_fairseq_card(folder, "README.md", tmp_path)
    assert output == "A b\n" and "--beam=2" in arguments
    monkeypatch.chdir(folder)  # pipetrain takes fairseq's flags, and reads its files.
    found = in_process("translate", "--cpu", *arguments, "--input", "source.txt").stdout
    assert found.splitlines() == translate(model, ["A b"], tmp_path, "--beam", 2)


def test_a_users_own_card_is_never_lost(toy_run, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    for beam in (2, 3):
        export(toy_run, "fairseq", tmp_path / "my model.pt", "--beam", beam)
    assert "--path=my model.pt" in run_fairseq_card(tmp_path, "my model_README.md", tmp_path)[0]
    folder = export(toy_run, "fairseq", tmp_path / "out")
    for output, card in [
        (tmp_path / "my model.pt", tmp_path / "my model_README.md"),
        (folder, folder / "README.md"),
    ]:
        card.write_text(edited := card.read_text().replace("# Translation", "# My"))
        assert "README.md" in export(toy_run, "fairseq", output, status=2)
        assert card.read_text() == edited
    assert (tmp_path / "README.md").read_text() == "mine"


def test_a_chain_of_runs_and_exports_keeps_the_first_base(lora_run, toy, tmp_path):
    second = fine_tuned(lora_run, toy, tmp_path / "second")
    folder = export(second, "huggingface", tmp_path / "exported")
    assert BASE.items() <= read_card(folder)[0].items()
    third = fine_tuned(folder, toy, tmp_path / "third")
    fields, body = read_card(export(third, "ctranslate2", tmp_path / "out"))
    assert BASE.items() <= fields.items() and "derives from [`owner/first`]" in body

    card = folder / "README.md"
    card.write_text(card.read_text().replace("\nlicense: cc-by-nc-4.0", "\nlicense: gpl-3.0"))
    fields, body = read_card(export(folder, "ctranslate2", tmp_path / "out"))
    assert "license" not in fields and "`gpl-3.0`" in body and "`cc-by-nc-4.0`" in body


def test_a_student_names_its_teacher_and_does_not_take_its_licence(train, tmp_path):
    teacher = write_front_matter(save_model("bart", tmp_path / "secret", {"max_length": 5}), **BASE)
    train("--max-update", 1, "--teacher", teacher, "--layernorm-embedding", name="student")
    shutil.rmtree(teacher)
    tuning = ["--finetune-from-model", tmp_path / "student", "--layernorm-embedding"]
    train("--max-update", 1, *tuning, name="tuned")
    folder = export(tmp_path / "tuned", "huggingface", tmp_path / "out")
    for each in (folder, export(folder, "ctranslate2", tmp_path / "again")):
        fields, body = read_card(each)
        assert fields.keys().isdisjoint(BASE) and "secret" not in body
        assert re.search("Teacher.*owner/first.*cc-by-nc-4.0", body)


@pytest.mark.parametrize(
    "text",
    [
        b"# No front matter\nlicense: mit\n",
        b"---\nlicense: [mit\n---\n\xff",
        b"---\n- license\n---\n",
        b"---\nlicense: unknown\nbase_model: /home/secret/t5\nlicense_link: ../secret\n---\n",
        b"---\nlicense: {a: 1}\nbase_model: [secret, secret/t5]\npipetrain_lineage: 3\n---\n",
        b"---\nlicense_link: https://secret:word@example.org/\nlicense_name: /secret\n---\n",
    ],
)
def test_an_odd_card_gives_no_licence_and_no_path(text, saved, tmp_path):
    base = shutil.copytree(saved("t5"), tmp_path / "secret" / "t5")
    (base / "README.md").write_bytes(text)
    folder = export(base, "huggingface", tmp_path / "out")
    fields, body = read_card(folder)
    assert fields.keys().isdisjoint({"license", "license_link", "license_name", "base_model"})
    assert "name is unknown. Licence: unknown" in body
    assert "secret" not in (folder / "README.md").read_text()


def test_scores_are_the_runs_and_name_no_corpus(tmp_path):
    entries = write_languages(tmp_path / "secret", sizes=(16, 8))
    flags = [*TOY, "--max-update", 2, "--eval-bleu", "--save-dir", tmp_path / "secret" / "run"]
    in_process("train", corpora(entries), *flags)
    run = tmp_path / "secret" / "run"
    folder = export(run, "fairseq", tmp_path / "out")
    _, body = read_card(folder)
    first, second = body.split("Set ")[1:]
    assert "German to English, 12 sentences" in first and "German to French, 8 sentences" in second
    for shown, row in zip((first, second), metrics(run, "valid")[-2:], strict=True):
        assert float(re.search(r"Perplexity: (\S+)", shown)[1]) == pytest.approx(row["ppl"], 0.01)
        assert f"BLEU: {row['bleu']:.2f} (`nrefs:1|" in shown
    assert "validation scores" in body and "may differ" not in body
    assert not re.search("secret|caps|digits|pytest", (folder / "README.md").read_text())

    flags = ["--quantization", "int8", "--beam", 2, "-t", "fr"]
    _, body = read_card(export(run, "ctranslate2", folder, *flags))
    assert "rounded to int8" in body and "had `--beam 5`" in body and "other languages" in body


def test_only_the_exported_weights_scores_appear(train, tmp_path):
    def shown(model, *flags):
        return read_card(export(model, "fairseq", tmp_path / "out", *flags))[1]

    train("--max-update", 2, "--store-ema", "--use-ema")
    run, copy = tmp_path / "run", tmp_path / "copy.safetensors"
    assert "Perplexity" in shown(run)
    assert "Perplexity" not in shown(run, "--use-ema=false")
    assert "None are recorded" in shown(changed(run, copy, num_updates=3))
    assert "Perplexity" not in shown(changed(run, copy, averaged=2))

    old = {"last_validation": [], "best": 12.5, "best_metric": "bleu"}
    assert "BLEU: 12.50" in shown(changed(run, copy, **old))
    assert "12.50" not in shown(changed(run, copy, **old, best_update=1))

    signatures = {"scorer": "secret.py", "bleu": "tok:/secret"}
    scores = ValidationScores("../secret/secret", 2, 9, {"scorer": 0.5, "bleu": 1}, signatures)
    body = shown(changed(run, copy, last_validation=[scores]))
    assert "scorer: 0.500" in body and "secret" not in body


@pytest.mark.parametrize("name", ["format_1", "format_2", "format_3", "format_3_frozen"])
def test_stored_checkpoints_get_a_card(name, tmp_path):
    folder = export(Path(__file__).parents[1] / "checkpoints" / name, "fairseq", tmp_path / "out")
    fields, body = read_card(folder)
    assert fields["language"] == ["de", "en"] and "license" not in fields
    assert "/" not in body and "hidden" not in body


@pytest.mark.parametrize(
    ("source", "target", "codes"),
    [("no", "deu_Latn", ["no", "de"]), ("German", "pt-BR", ["de", "pt"]), ("src", "tgt", None)],
)
def test_only_iso_codes_are_languages(source, target, codes, tmp_path):
    tokenizer = replace(subwords("none"), source_lang=source, target_lang=target)
    model = save_own(tmp_path / "model.safetensors", tokenizer, {})
    assert read_card(export(model, "fairseq", tmp_path / "out"))[0].get("language") == codes


def test_a_users_text_stays_text(tmp_path):
    signs = [*"`'\"\\\n\r\t #$*_|<>[](){}:;&!-ж\u2028\x85", "```", "\n---\n", "<!--", "{{", "$(a)"]
    texts = st.lists(st.sampled_from(signs), min_size=1, max_size=8).map("".join)

    def parsed(language, prefix):
        tokenizer = replace(subwords("none"), source_lang=language, source_prefix=prefix)
        model = save_own(tmp_path / "model.safetensors", tokenizer, {})
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        fields, body = read_card(export(model, "fairseq", tmp_path / "out"))
        blocks = MarkdownIt().enable("table").parse(body)
        return fields, [token for block in blocks for token in [block, *(block.children or ())]]

    plain_fields, plain_tokens = parsed("src", "a")

    @settings(max_examples=10, deadline=None, derandomize=True, database=None)
    @given(texts, texts)
    @example("'\n```\n# $(a)", "`\n---\nlicense: mit\n---\n<b>[a](b)")
    def check(language, prefix):
        fields, tokens = parsed(language, prefix)
        assert fields == plain_fields
        assert [token.type for token in tokens] == [token.type for token in plain_tokens]
        spans = [token.content for token in tokens if token.type == "code_inline"]
        assert [json.loads(span) for span in spans if span[0] == '"'] == [language, prefix]
        command = next(token.content for token in tokens if token.type == "fence")
        if "\r" not in language:  # Markdown reads that as a line break.
            assert f"--source-lang={language}" in shlex.split(command)

    check()
