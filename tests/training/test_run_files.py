"""A run lists its text files, and leaves every other file of those names as it is."""

import shutil
from pathlib import Path

import pytest

from pipetrain.reporting import run_files
from pipetrain.reporting.run_files import (
    CONFIG,
    FILE_LIST,
    LOG,
    METRICS,
    TRACE,
    run_file,
    write_run_file,
)
from tests.command import in_process
from tests.toy import history

STORED_RUNS = Path(__file__).parents[1] / "checkpoints"
USERS_FILES = {
    CONFIG: "optimization:\n  clip_norm: 0.0\n",
    METRICS: '{"event": "valid", "bleu": 31}\n',
    LOG: "12:00:00 backend: streams\n",
    TRACE: '{"traceEvents": []}',
}


def write_users_files(folder):
    for name, text in USERS_FILES.items():
        (folder / name).write_text(text)


def read_usual_names(folder):
    return {name: (folder / name).read_text() for name in USERS_FILES}


def test_a_kill_between_the_list_and_the_file_leaves_the_file_the_runs(tmp_path, monkeypatch):
    def list_and_die(*args):
        list_run_file(*args)
        raise SystemExit

    list_run_file = run_files.list_run_file
    write_run_file(tmp_path, CONFIG, "first")
    monkeypatch.setattr(run_files, "list_run_file", list_and_die)
    for text in ("second", "third"):
        with pytest.raises(SystemExit):
            write_run_file(tmp_path, CONFIG, text)
        assert run_file(tmp_path, CONFIG).read_text() == "first"


@pytest.mark.parametrize("has_list", [True, False])
def test_a_users_files_in_the_place_of_the_runs_survive(has_list, train, tmp_path):
    run = tmp_path / "run"
    train("--max-update", 2, "--profile")
    write_users_files(run)
    if not has_list:
        (run / FILE_LIST).unlink()
    assert "writes metrics.pipetrain.jsonl" in train("--max-update", 4, "--profile")
    assert read_usual_names(run) == USERS_FILES
    assert len(list(run.glob("*.pipetrain.*"))) == len(USERS_FILES)


def test_a_run_without_a_list_keeps_its_files(train, tmp_path):
    run = tmp_path / "run"
    train("--max-update", 2, "--profile", "--num-workers", 2)
    (run / FILE_LIST).unlink()
    train("--max-update", 4, "--profile")
    assert not list(run.glob("*.pipetrain.*"))
    assert "max_update: 4" in (run / CONFIG).read_text()
    assert len(history(run, "train_inner")) == 4


def test_without_a_list_or_a_checkpoint_no_file_is_a_runs(toy_run, tmp_path):
    for name in (CONFIG, METRICS, LOG):
        shutil.copy(toy_run / name, tmp_path)
        assert run_file(tmp_path, name).name != name


@pytest.mark.parametrize("stored", ["format_1", "format_2"])
def test_an_earlier_releases_config_is_the_runs_until_it_is_edited(stored, tmp_path):
    config = shutil.copytree(STORED_RUNS / stored, tmp_path / "run") / CONFIG
    text = config.read_text()
    assert run_file(config.parent, CONFIG) == config
    for edited in (f"# The best.\n{text}", text.replace("seed: ", "seed: 1")):
        config.write_text(edited)
        assert run_file(config.parent, CONFIG) != config


def test_a_config_that_is_edited_to_train_on_stays_the_runs(train, tmp_path):
    train("--max-update", 2)
    config = tmp_path / "run" / CONFIG
    config.write_text(config.read_text().replace("max_update: 2", "max_update: 3"))
    assert "done after update 3" in in_process("train", "--config", config).stderr
    assert run_file(config.parent, CONFIG) == config
