"""What --output and --plot may replace, and which model and data a command takes."""

import os
import shutil
import signal
import subprocess
from contextlib import redirect_stdout

import pytest

from pipetrain.cli.main import main
from tests.command import COMMAND, in_process
from tests.fairseq.parity import FIXTURES
from tests.toy import TOY, contents, tensors


@pytest.fixture
def run(toy_run, tmp_path):
    return shutil.copytree(toy_run, tmp_path / "run")


@pytest.fixture
def refused(tmp_path):
    def attempt(*arguments):
        before = contents(tmp_path)
        log = in_process(*arguments, status=2).stderr
        assert contents(tmp_path) == before
        return log

    return attempt


def test_a_translation_replaces_no_model(run, toy, toy_run, tmp_path, refused):
    command = ["translate", "--input", toy / "test.de", "--output"]
    (tmp_path / "link").symlink_to(run / "checkpoint_best.safetensors")
    for output in ("run/checkpoint_last.safetensors", "run/config.yaml", "link"):
        assert "is an input" in refused(*command, tmp_path / output, "--path", run)
    assert "not what this command" in refused(*command, tmp_path / "link", "--path", toy_run)
    (run / "out").write_text("earlier\n")
    (run / "out").chmod(0o640)
    in_process(*command, run / "out", "--path", run)
    assert (run / "out").stat().st_mode & 0o777 == 0o640
    assert len((run / "out").read_text().splitlines()) == 12


def test_nor_a_file_of_another_tools_model(toy, tmp_path, refused):
    pytest.importorskip("transformers")
    from tests.pretrained.made_up import save_model

    data, model = FIXTURES / "separate", FIXTURES / "post_norm.pt"
    data, model = shutil.copytree(data, tmp_path / "data"), shutil.copy(model, tmp_path)
    command = ["translate", "--input", toy / "test.de", "--output"]
    for output in (model, data / "dict.en.txt"):
        assert "is an input" in refused(*command, output, data, "--path", model)
    hub = save_model("marian", tmp_path / "hub")
    for output in hub.iterdir():
        assert "is an input" in refused("average", hub, hub, "--output", output)
    flags = ["--path", hub, "-s", "de", "-t", "en"]
    assert "is an input" in refused(*command, hub / "config.json", *flags)


def test_a_descriptor_is_written_to(run, toy, tmp_path):
    command = ["translate", "--path", run, "--input", toy / "test.de"]
    with (tmp_path / "all").open("w") as file:
        print("first", file=file, flush=True)
        in_process(*command, "--output", f"/dev/fd/{file.fileno()}")
        print("last", file=file)
    assert (tmp_path / "all").read_text() == f"first\n{in_process(*command).stdout}last\n"


def test_an_unfinished_output_outlasts_a_training_and_not_a_signal(run, train):
    def translating(name):
        command = [*COMMAND, "translate", "--path", run, "--output", run / name]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    with translating("kept") as kept, translating("stopped") as stopped:
        for process in (kept, stopped):
            print("a ж", file=process.stdin, flush=True)
            assert "line 1:" in process.stderr.readline()
        train("--max-update", 109)
        names = {path.name for path in run.iterdir() if not path.name.startswith(".")}
        stopped.send_signal(signal.SIGTERM)
        stopped.wait()
        kept.communicate("a b\n")
    assert {path.name for path in run.iterdir()} == {
        *names,
        "kept",
        ".pipetrain-paths.json",
        ".pipetrain-run.json",
    }
    assert len((run / "kept").read_text().splitlines()) == 2


def test_a_mean_replaces_only_a_mean(run, tmp_path, refused):
    command = ["average", *run.glob("checkpoint1[01].safetensors"), "--output"]
    (tmp_path / "notes").write_text("mine")
    assert "is an input" in refused(*command, run / "checkpoint10.safetensors")
    for output in (run / "checkpoint_best.safetensors", tmp_path / "notes"):
        assert "not what this command writes" in refused(*command, output)
    assert "mean.safetensors" in refused(*command, tmp_path / "mean.pt")
    assert "checkpoint[0-9]*" in refused("average", run, "--output", tmp_path / "mean")
    for _ in range(2):
        assert "warning" not in in_process(*command, run / "mean.safetensors").stderr
    with (tmp_path / "piped.safetensors").open("wb") as file:
        in_process(*command, f"/dev/fd/{file.fileno()}")
    assert tensors(tmp_path, "piped").keys() == tensors(run, "mean").keys()


def test_a_mean_away_from_its_run_asks_for_the_data(train, tmp_path):
    train("--max-update", 1)
    last, mean = tmp_path / "run" / "checkpoint_last.safetensors", tmp_path / "mean.safetensors"
    in_process("average", last, last, "--output", mean)
    error = in_process("evaluate", "--path", mean, status=2).stderr
    assert "Give that folder as DATA" in error and "hidden" not in error


def test_a_mean_that_makes_no_sense_is_pointed_out(toy_run, train, tmp_path, refused):
    output = ["--output", tmp_path / "mean"]
    train("--max-update", 1)
    train("--max-update", 1, "-s", "en", "-t", "de", name="back")
    assert "different runs" in in_process("average", toy_run, tmp_path / "run", *output).stderr
    assert "translates de to en" in refused("average", toy_run, tmp_path / "back", *output)
    same = toy_run / "checkpoint12.safetensors", toy_run / "checkpoint_last.safetensors"
    assert "counts twice" in in_process("average", *same, *output).stderr


def test_a_picture_does_not_replace_the_config(tmp_path, refused):
    pytest.importorskip("matplotlib")
    (tmp_path / "own.yaml").write_text("common:\n  cpu: true\n")
    (tmp_path / "plan.png").symlink_to("own.yaml")
    flags = ["--config", tmp_path / "own.yaml", "--plot", tmp_path / "plan.png"]
    assert "is an input" in refused("plan", *TOY, *flags)


def test_a_name_pasted_from_fairseq_finds_the_checkpoint(toy_run):
    done = in_process("evaluate", "--path", toy_run / "checkpoint_best.pt", "--beam", 2)
    assert "checkpoint_best.safetensors is used" in done.stderr
    assert "checkpoint_best.safetensors on test of" in done.stdout and "--beam 2" in done.stdout
    assert "does not exist" in in_process("evaluate", "--path", toy_run / "x.pt", status=2).stderr


def test_the_runs_data_is_found_from_another_folder(toy, tmp_path, monkeypatch):
    def scored(model):
        return in_process("evaluate", "--path", model, "--json").stderr

    shutil.copytree(toy, tmp_path / "project/data")
    monkeypatch.chdir(tmp_path / "project")
    in_process("train", "data", *TOY, "--max-update", 1, "--save-dir", "runs/a")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert f"test of {tmp_path}/project/data" in scored("project/runs/a")
    (tmp_path / "project").rename("moved")
    assert f"test of {tmp_path}/moved/data" in scored("moved/runs/a")


def test_closed_standard_output_is_named():
    done = subprocess.run([*COMMAND, "--help"], preexec_fn=lambda: os.close(1), stderr=-1)
    assert done.returncode == 1 and done.stderr.startswith(b"error: standard output is closed")


def test_a_translation_replaces_neither_its_input_nor_the_corpus(toy, train, tmp_path, refused):
    data = shutil.copytree(toy, tmp_path / "data")
    train("--max-update", 1, data=data)
    text = shutil.copy(data / "test.de", tmp_path / "mine")
    (tmp_path / "soft").symlink_to(text)
    (tmp_path / "hard").hardlink_to(data / "valid.en")
    model, files = ["--path", tmp_path / "run"], ["--input", text, "--reference", text]
    for command in (["translate", *files[:2]], ["score", *files], ["evaluate", *files]):
        for output in (text, tmp_path / "soft", tmp_path / "hard", data / "test.en"):
            assert "is an input" in refused(*command, *model, "--output", output)
    for _ in range(2):
        in_process("translate", *model, "--input", text, "--output", data / "test.out")


def test_nor_through_a_redirection(toy, toy_run, tmp_path, refused):
    text = shutil.copy(toy / "test.de", tmp_path / "mine")
    with text.open("a") as file, redirect_stdout(file):
        assert main(["translate", "--path", str(toy_run), "--input", str(text)]) == 2
    assert text.read_text() == (toy / "test.de").read_text()
    stdin = os.dup(0)
    try:
        with text.open() as file:
            os.dup2(file.fileno(), 0)
        assert "is an input" in refused("translate", "--path", toy_run, "--output", text)
    finally:
        os.dup2(stdin, 0)
        os.close(stdin)


def test_a_name_may_start_with_a_tilde(toy, toy_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(toy_run, "~run")
    shutil.copy(toy / "test.de", "~draft.de")
    in_process("translate", "--path", "~run", "--input", "~draft.de", "--output", "~draft.en")
    assert len((tmp_path / "~draft.en").read_text().splitlines()) == 12
    in_process("prepare", "synthetic", "--destdir", "~data")
    assert (tmp_path / "~data/pipetrain.json").is_file()
