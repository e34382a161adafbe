"""What the teacher is asked for: each corpus's prefix, the language codes, and which text."""

import json

import pytest

from pipetrain.data.monolingual import find_monolingual
from pipetrain.data.size import training_size
from pipetrain.errors import UserError
from pipetrain.schema import DataConfig
from tests.command import in_process, metrics
from tests.distilling.oracle import lines, pairs, translated, without_sources
from tests.pretrained.made_up import save_model
from tests.toy import corpora, write_toy

SHORT = ["--max-update", 2]


def write_styles(folder):
    """Two corpora from de into en: one in capitals, and one in digits."""
    caps, digits = write_toy(folder / "caps", 24), write_toy(folder / "digits", 24, seed=1)
    for path in digits.glob("*.en"):
        path.write_text(path.read_text().translate(str.maketrans("ABCDEFGH", "12345678")))
    return caps, digits


@pytest.mark.slow
@pytest.mark.parametrize("second", [{"source_prefix": "<digits> "}, {}])
def test_the_teacher_writes_each_corpus_in_its_style(second, train, asked, tmp_path):
    caps, digits = write_styles(tmp_path)
    entries = [{"path": str(caps), "source_prefix": "<caps> "}, {"path": str(digits), **second}]
    teacher = tmp_path / "teacher"
    flags = ["--max-epoch", 15, "--dropout", 0, "--validate-interval", 15, "--save-interval", 15]
    train(corpora(entries), *flags, name="teacher")
    train(corpora(entries), "--teacher", teacher, *SHORT)
    valid = pairs(caps, "valid") + pairs(digits, "valid")
    for folder, entry in zip((caps, digits), entries, strict=True):
        prefix = entry.get("source_prefix", "")
        rows = translated(teacher, folder / "train.de", "--source-prefix", prefix)
        assert pairs(tmp_path / "run/distilled" / folder.name) == without_sources(rows, valid)
    assert rows != translated(teacher, digits / "train.de")

    asked.clear()
    train(corpora(entries), "--max-update", 3)
    assert not asked
    flags = [digits, "--path", tmp_path / "run/checkpoint_last.safetensors", "--split", "valid"]
    loss = json.loads(in_process("evaluate", *flags, "--json").stdout)["loss"]
    assert loss == pytest.approx(metrics(tmp_path / "run", "valid")[-1]["loss"], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags", "is_known"),
    [
        ("t5-tasks", ["--source-prefix", "c: "], True),
        ("t5-tasks", ["--source-prefix", "h: "], False),
        ("nllb", ["--lang-codes", "en=fra_Latn"], True),
    ],
)
def test_a_pretrained_teacher_gets_the_task_and_the_codes_that_it_knows(
    kind, flags, is_known, tmp_path, monkeypatch
):
    def record(teacher, work):
        read.append(teacher.task.tokenizer)
        work(lambda sources, *_: sources)

    read, base = [], save_model(kind, tmp_path / "base")
    monkeypatch.setattr("pipetrain.distilling.teacher.Teacher.run", record)
    run = ["-s", "de", "-t", "en", "--teacher", base, "--finetune-from-model", base, "--cpu"]
    run += ["--eval-bleu=false", "--save-dir", tmp_path / "run", *SHORT]
    in_process("train", write_toy(tmp_path / "corpus", 8), *run, *flags)
    (tokenizer,) = read
    if kind == "nllb":
        assert tokenizer.target_code == "fra_Latn"
    else:
        assert tokenizer.source_prefix == ("c: " if is_known else "A b: ")


@pytest.mark.slow
def test_a_teacher_of_both_directions_teaches_each(train, toy, tmp_path):
    teacher = tmp_path / "teacher"
    train("--both-directions", "--max-epoch", 4, "--dropout", 0, name="teacher")
    back = {"source_lang": "en", "target_lang": "de"}
    entries = [{"path": str(toy), "name": "there"}, {"path": str(toy), "name": "back", **back}]
    log = train(corpora(entries), "--teacher", teacher, "--both-directions-epochs", 1, *SHORT)
    found = pairs(tmp_path / "run/distilled/back", langs=("en", "de"))
    assert found and set(found) <= set(translated(teacher, toy / "train.en", "-t", "de"))

    data = DataConfig(corpora=entries, source_lang="de", target_lang="en", both_directions=True)
    data.teacher = str(teacher)
    assert "back/train.de-en" in log and "there/train.en-de" in log
    assert training_size(data).pairs == 4 * 72


@pytest.mark.parametrize(
    ("text", "columns", "found"),
    [
        ("en\tde\nA dog.\tEin Hund.\n", None, "Ein Hund."),
        ("A dog.\tEin Hund.\n", ["2", "1"], "Ein Hund."),
        ("de\nEin Hund.\n", ["german", "english"], "Ein Hund."),
        ("de\nEin Hund.\n", ["german"], "no column 'german'"),
        ("id;de\n1;Ein Hund.\n", None, "seems to name several columns"),
    ],
)
def test_a_monolingual_table_gives_its_sources_or_a_reason(text, columns, found, tmp_path):
    (path := tmp_path / "news.tsv").write_text(text)
    arguments = str(path), ("de", "en"), DataConfig(columns=columns)
    if found == "Ein Hund.":
        assert lines(find_monolingual(*arguments)) == [found]
    else:
        with pytest.raises(UserError, match=found):
            find_monolingual(*arguments)


@pytest.mark.slow
def test_columns_may_be_for_the_monolingual_table_alone(train, toy, toy_run, asked, tmp_path):
    rows = "".join(f"{source}\t{source[::-1]}\n" for source in lines(toy / "test.de"))
    (table := tmp_path / "news.tsv").write_text(f"title\tbody\n{rows}")
    log = train("--teacher", toy_run, "--monolingual", table, "--columns", "body", *SHORT)
    assert asked[72:] == [source[::-1] for source in lines(toy / "test.de")]
    assert "no effect" not in log
