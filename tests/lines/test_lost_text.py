"""No sentence of a line is lost, and what cannot be translated is reported with its line."""

import json
import shutil
import tracemalloc

import pytest

from pipetrain import Translator
from pipetrain.checkpoints.format import write_into
from pipetrain.loading.models import open_model
from tests.command import in_process, metrics
from tests.pretrained.conftest import saved  # noqa: F401
from tests.toy import TOY, write_toy

THREE = "The dog runs. The red cats. The big house."


def first_sentence(source):
    return source.partition(". ")[0].removesuffix(".") + "."


def evaluate(run, tmp_path, sources, references, *flags):
    for name, lines in [("sources", sources), ("references", references)]:
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
    files = ["--input", tmp_path / "sources", "--reference", tmp_path / "references"]
    done = in_process("evaluate", "--path", run, *files, "--json", *flags)
    return json.loads(done.stdout), done.stderr


def test_every_command_translates_each_sentence(prose_run, script, translate, tmp_path):
    script(first_sentence)
    assert translate(prose_run, [THREE, "", THREE])[0] == [THREE, "", THREE]
    assert translate(prose_run, [THREE], "--split-sentences", "false")[0] == ["The dog runs."]
    assert evaluate(prose_run, tmp_path, [THREE], [THREE])[0]["bleu"] == pytest.approx(100)
    with Translator(prose_run) as model, Translator(prose_run, split_sentences=False) as whole:
        assert model.translate([THREE]) + whole.translate([THREE]) == [THREE, "The dog runs."]


def test_validation_splits_unless_the_command_is_fairseqs(prose_run, script, translate, tmp_path):
    data = shutil.copytree(prose_run.parent, tmp_path / "data", ignore=lambda *_: ["run"])
    for lang in ("de", "en"):
        (data / f"valid.{lang}").write_text(f"{THREE}\n")
    script(first_sentence)
    flags = [*TOY[: TOY.index("--max-len-b")], "--max-update", 1, "--eval-bleu"]
    flags += ["--bpe", "sentencepiece", "--vocab-size", 340]
    in_process("train", data, *flags, "--save-dir", tmp_path / "fairseqs")
    flags = ["-s", "de", "-t", "en", "--cpu", "--vocab-size", 340, "--max-update", 1]
    in_process("train", data, *flags, "--save-dir", tmp_path / "default")
    bleus = [metrics(tmp_path / name, "valid")[-1]["bleu"] for name in ("fairseqs", "default")]
    assert bleus[0] < 30 and bleus[1] == pytest.approx(100)
    assert translate(tmp_path / "fairseqs", [THREE])[0] == [THREE]


def test_several_sentences_give_what_each_gives_alone(prose_run, translate):
    sentences, flags = THREE.replace(". ", ".\n").splitlines(), ["--max-len-b", 4]
    *alone, together = translate(prose_run, [*sentences, THREE], *flags)[0]
    assert together == " ".join(filter(None, alone))
    for search in (["--beam", 3], ["--sampling"]):
        (row,), _ = translate(prose_run, [THREE], *flags, *search, "--json", "--nbest", 3)
        scores = [hypothesis["score"] for hypothesis in json.loads(row)["hypotheses"]]
        assert len(set(scores)) == 3 and scores == sorted(scores, reverse=True)


def test_a_model_of_paragraphs_or_summaries_reads_the_line_whole(trained_on, script, translate):
    def paragraph(rng, sentence):
        return " ".join(sentence(rng) for _ in range(3))

    flags = ["--max-source-positions", 32]
    paragraphs = trained_on(lambda *tools: (paragraph(*tools),) * 2, *flags)
    summaries = trained_on(lambda *tools: (text := paragraph(*tools), first_sentence(text)), *flags)
    line, long = "The red cats. The big cats.", " ".join(["The red cats."] * 20)
    read = script()
    assert translate(paragraphs, [line, long])[0] == [line, long]
    assert read[0] == line and all(part.endswith("cats.") for part in read)
    assert "line 2: cut to the 32 tokens" in translate(summaries, [line, long])[1]
    read = script(first_sentence)
    assert translate(summaries, [f"{line} 😀"])[0] == ["The red cats."]
    assert translate(summaries, [line], "--split-sentences", "true")[0] == [line]


@pytest.mark.parametrize(
    ("kind", "flags", "parts"),
    [
        ("marian", [], 2),
        ("nllb", ["-s", "de", "-t", "en"], 2),
        ("t5", ["--source-prefix", "translate German to English: "], 2),
        ("t5", ["--source-prefix", "summarize: ", "-s", "de", "-t", "en"], 1),
        ("bart", [], 1),
    ],
)
def test_a_hub_model_splits_if_it_translates(kind, flags, parts, saved, script, translate):  # noqa: F811
    read = script()
    translate(saved(kind), ["A bad cab. A dab."], *flags)
    assert len(read) == parts


def test_a_line_past_the_positions_is_divided_at_clauses(prose_run, script, translate, tmp_path):
    clauses = ", ".join(["the red dog runs over a house"] * 30)
    lines = [clauses, " ".join(["dog runs"] * 300)]
    read = script()
    assert translate(prose_run, lines)[0] == lines
    assert all(part.endswith(("house,", "house")) for part in read if "house" in part)
    scores, _ = evaluate(prose_run, tmp_path, lines, lines)
    assert scores["bleu"] == pytest.approx(100) and "cut_sources" not in scores
    lines.append(THREE)
    scores, log = evaluate(prose_run, tmp_path, lines, lines, "--split-sentences", "false")
    assert scores["cut_sources"] == 2 and "lines 1, 2" in log
    scores, _ = evaluate(prose_run, tmp_path, lines, lines, "--skip-invalid-size-inputs-valid-test")
    assert scores["sentences"] == 1


def test_memory_does_not_grow_with_the_number_of_long_lines(
    prose_run, script, tmp_path, monkeypatch
):
    monkeypatch.setattr("pipetrain.cli.reading.BLOCK_LINES", 20)
    script(lambda source: "a")

    def peak(lines):
        (tmp_path / "in").write_text(f"{'a' + ' ' * 50_000 + 'a'}\n" * lines)
        tracemalloc.start()
        in_process("translate", "--path", prose_run, "--input", tmp_path / "in")
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(60) - peak(5) < 1_000_000


def test_the_length_limit_follows_the_training_pairs(trained_on, translate):
    def pair(rng, sentence):
        source = sentence(rng, (3, 90))
        return source, " ".join([source[:-1]] * 3)

    run = trained_on(pair, "--optimizer", "muon")  # fairseq has none, and keeps its own limit.
    generation = open_model(run).config.generation
    for words in (3, 90):
        assert (
            3 * words < generation.max_len_a * (words + 1) + generation.max_len_b < 4 * words + 20
        )
    (output,), log = translate(run, ["The dog"], "--max-len-b", 3, "--min-len", 9)
    assert len(output.split()) <= 3 and "line 1: the output was cut" in log


def test_the_limit_of_an_older_model_is_extended(toy, toy_run, translate, tmp_path):
    checkpoint, older = open_model(toy_run), tmp_path / "older.safetensors"
    vars(checkpoint.config.generation).update(max_len_b=2, training_text=None)
    write_into(older, checkpoint)
    lines = (toy / "test.de").read_text().splitlines()
    short, log = translate(older, lines, "--max-len-b", 2)
    assert "lines 1-12: the output was cut" in log
    roomy = translate(older, lines, "--max-len-a", 3, "--max-len-b", 10)[0]
    ends = [
        len(one.split()) < 3 * len(line.split()) + 13
        for one, line in zip(roomy, lines, strict=True)
    ]
    expected = [long if ended else cut for cut, long, ended in zip(short, roomy, ends, strict=True)]
    assert translate(older, lines)[0] == expected != short


def test_unknown_letters_have_stand_ins_or_are_reported(toy_run, translate):
    output, log = translate(toy_run, ["a b c", "ä b ç", "a b ж 😀"])
    assert output[0] == output[1] and output[2].endswith("😀")
    assert "line 3: the model cannot read" in log and log.count("lacks: ж\n") == 1


def test_over_long_pairs_are_skipped_as_in_fairseq(tmp_path, train, script):
    data = write_toy(tmp_path / "toy")
    for split in ("valid", "test"):
        (data / f"{split}.de").write_text(f"{'a ' * 30}\na b c d e\n")
        (data / f"{split}.en").write_text("H H H H\nA B C D E\n")
    script(str.upper)
    skip = "--skip-invalid-size-inputs-valid-test"
    train("--max-update", 1, "--eval-bleu", "--max-source-positions", 20, skip, data=data)
    assert metrics(tmp_path / "run", "valid")[0]["bleu"] == pytest.approx(100)
    printed = in_process("generate", data, "--path", tmp_path / "run", skip).stdout
    assert "S-0" not in printed and "S-1" in printed and "BLEU4 = 100.00" in printed


def test_generate_keeps_its_fields_and_whole_lines(prose_run, script, tmp_path):
    for lang in ("de", "en"):
        (tmp_path / f"test.{lang}").write_text("The dog\truns. The cats.\n")
    read = script()
    flags = ["--path", prose_run, "--remove-bpe", "sentencepiece"]
    rows = [row.split("\t") for row in in_process("generate", tmp_path, *flags).stdout.splitlines()]
    assert [len(row) for row in rows[:4]] == [2, 2, 3, 3] and len(read) == 1
    assert {row[-1] for row in rows[:4]} == {"The dog runs. The cats."}


def test_a_printed_config_still_follows_the_text(toy, tmp_path):
    flags = [*TOY[: TOY.index("--max-len-b")], "--optimizer", "muon", "--max-update", 1]
    flags += ["--save-dir", tmp_path / "run"]
    (tmp_path / "own.yaml").write_text(in_process("train", toy, *flags, "--print-config").stdout)
    in_process("train", "--config", tmp_path / "own.yaml")
    assert open_model(tmp_path / "run").config.generation.max_len_a == 1.3
