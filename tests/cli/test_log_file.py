"""--log-file appends the log, and is never a file that holds something else."""

import shutil

import pytest

from tests.command import in_process
from tests.toy import contents

SHORT = ["--optimizer", "adam", "--max-update", 1]


def messages(text, separator, fields):
    """Without the times and levels that start them."""
    return [line.split(separator, fields)[-1] for line in text.splitlines() if line[:1].isdigit()]


def test_it_gets_what_the_console_shows_after_what_it_held(train, tmp_path):
    log = tmp_path / "notes.txt"
    log.write_text("earlier\n")
    shown = train(*SHORT, "--num-workers", 2, "--log-file", log)
    assert log.read_text().startswith("earlier\n")
    expected = [line.removeprefix("warning: ") for line in messages(shown, " ", 1)]
    assert messages(log.read_text(), " | ", 2) == expected
    assert "--num-workers" in log.read_text()


def test_every_command_appends_and_so_does_an_error(toy, toy_run, tmp_path):
    log = tmp_path / "new/folder/all.log"
    model = ["--path", toy_run, "--cpu", "--log-file", log]
    languages, missing = ["-s", "de", "-t", "en", "--log-file", log], tmp_path / "missing"
    commands = [
        ["translate", *model, "--input", missing],
        ["score", *model, "--input", missing, "--reference", toy / "test.en"],
        ["evaluate", missing, *model],
        ["generate", missing, *model],
        ["plan", missing, *languages],
        ["prepare", *languages, "--trainpref", missing, "--destdir", tmp_path / "bin"],
    ]
    for count, command in enumerate(commands, 1):
        error = in_process(*command, status=2).stderr.rpartition("error: ")[2]
        assert log.read_text().endswith(f"ERROR | {error}")
        assert log.read_text().count("| ERROR |") == count


@pytest.mark.parametrize("name", ["train.log", "my.log"])
def test_it_may_lie_in_the_runs_folder(name, train, tmp_path):
    for updates in (1, 2):
        train(*SHORT, "--max-update", updates, "--log-file", tmp_path / "run" / name)
    assert {path.name for path in (tmp_path / "run").glob("*.log")} == {"train.log", name}
    assert (tmp_path / "run" / name).read_text().count("done after update") == 2


def test_it_may_lie_in_the_folder_that_is_prepared(toy, tmp_path):
    flags = ["-s", "de", "-t", "en", "--bpe", "none", "--trainpref", toy / "train"]
    in_process("prepare", *flags, "--destdir", tmp_path, "--log-file", tmp_path / "prepare.log")
    assert (tmp_path / "prepare.log").read_text() and (tmp_path / "dict.de.txt").exists()


@pytest.mark.parametrize(
    "name",
    [
        *("input.log", "alias.log", "output", "data/train.de", "run/checkpoint_last.safetensors"),
        *("run/checkpoint99.safetensors", "run/config.yaml", "run/metrics.jsonl", "run/train.log"),
    ],
)
def test_an_input_an_output_a_corpus_and_a_runs_files_are_refused(name, toy, toy_run, tmp_path):
    shutil.copytree(toy, tmp_path / "data")
    shutil.copytree(toy_run, tmp_path / "run")
    (tmp_path / "input.log").write_text("a b\n")
    (tmp_path / "alias.log").hardlink_to(tmp_path / "input.log")
    before = contents(tmp_path)
    flags = ["--input", tmp_path / "input.log", "--output", tmp_path / "output"]
    flags += ["--path", tmp_path / "run", "--log-file", tmp_path / name]
    assert "Name a new file" in in_process("translate", *flags, status=2).stderr
    assert contents(tmp_path) == before
