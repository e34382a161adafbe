"""`train` replaces only what it wrote itself, for the same run."""

import errno
import fcntl
import os
import shutil
import socket
from pathlib import Path

import pytest
import torch

from pipetrain.checkpoints.lock import lock_run_folder
from tests.command import in_process, pipetrain
from tests.fairseq.parity import FIXTURES
from tests.toy import TOY, contents, history, tensors, write_toy

FORMAT_1 = Path(__file__).parents[1] / "checkpoints/format_1"


@pytest.fixture
def other(tmp_path):
    return write_toy(tmp_path / "other", train=40, seed=5)


@pytest.fixture
def run(train, tmp_path):
    train("--max-epoch", 1)
    return tmp_path / "run"


def refused(folder, *arguments):
    before = contents(folder)
    log = in_process("train", *arguments, status=2).stderr
    assert contents(folder) == before
    return log


def test_fine_tuning_into_the_base_models_folder_is_refused(run, other, toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("checkpoints").symlink_to(run)  # The default --save-dir.
    for base in (run, run / "checkpoint_best.safetensors", run / "checkpoint_best.pt"):
        for flags in ([other, *TOY], [toy, "--config", run / "config.yaml", "--lora-rank", 2]):
            assert "starts a new run" in refused(run, *flags, "--finetune-from-model", base)


@pytest.mark.slow
def test_nor_do_ranks_or_replicas_overwrite_it(run, other):
    before, flags = contents(run), [*TOY, "--save-dir", run, "--data-parallel", 2]
    assert pipetrain("train", other, *flags, status=2).stderr.count("a run on other data") == 1
    assert contents(run) == before


@pytest.mark.parametrize("tuning", [[], ["--lora-rank", 2]])
def test_a_fine_tuning_resumes_only_from_its_own_base(tuning, run, train, other, tmp_path):
    def tune(base, updates, status=0):
        flags = ["--finetune-from-model", base, "--max-update", updates, *tuning]
        return train(*flags, name="tuned", data=other, status=status)

    tune(run, 1)
    assert "resuming" in tune(f"{run}/../run/", 2)
    assert "starts a new run" in tune(tmp_path / "tuned", 3, status=2)
    train("--max-update", 3, *tuning, name="tuned", data=other)
    shutil.rmtree(run)
    assert "resuming" in tune(run, 4)


def test_the_folders_of_other_tools_models_are_not_taken_over(toy, tmp_path):
    pytest.importorskip("transformers")
    from tests.pretrained.made_up import save_model

    hub = save_model("marian", tmp_path / "hub")
    flags = ["--cpu", "-s", "de", "-t", "en", "--finetune-from-model", hub, "--save-dir", hub]
    assert "holds a model already" in refused(hub, toy, *flags)

    data, model, theirs = FIXTURES / "separate", FIXTURES / "post_norm.pt", tmp_path / "fairseq"
    theirs.mkdir()
    for name in ("checkpoint_best.pt", "checkpoint_last.pt"):
        shutil.copy(model, theirs / name)
    flags = ["--cpu", "--max-update", 1, "--save-dir", theirs]
    log = refused(theirs, data, *flags, "--finetune-from-model", theirs / "checkpoint_best.pt")
    assert "holds a model already" in log


def test_data_may_move_or_change_but_not_both(run, train, toy, other, tmp_path):
    for more in ([], ["--restore-file", run, "--reset-optimizer", "--reset-dataloader"]):
        assert "a run on other data" in refused(run, other, *TOY, "--save-dir", run, *more)
    moved = shutil.copytree(toy, tmp_path / "moved")
    assert "warning" not in train("--max-update", 10, data=moved)
    write_toy(moved, train=80)
    assert "training data has changed" in train("--max-update", 11, data=moved)


def test_a_folder_of_the_first_release_knows_its_run_too(toy, other, tmp_path):
    run = shutil.copytree(FORMAT_1, tmp_path / "run")
    flags = ["--config", run / "config.yaml", "--save-dir", run, "--max-update", 61]
    assert "a run on other data" in refused(run, other, *flags)
    assert "starts a new run" in refused(run, toy, *flags, "--finetune-from-model", run)
    in_process("train", toy, *flags)
    assert "max_update: 61" in (run / "config.yaml").read_text()


def test_another_runs_checkpoints_are_not_mixed_in(run, train, toy, toy_run):
    flags = [toy, *TOY, "--save-dir", run, "--max-epoch", 2]
    assert "from another run" in refused(run, *flags, "--restore-file", toy_run)
    for content in ((toy_run / "checkpoint12.safetensors").read_bytes(), b"notes"):
        (run / "checkpoint2.safetensors").write_bytes(content)
        assert "checkpoint2.safetensors is not from the run" in refused(run, *flags)


@pytest.mark.parametrize("printed", [False, True])
def test_a_users_files_under_the_runs_names_survive(printed, train, toy, tmp_path):
    (exp := tmp_path / "exp").mkdir()
    config = in_process("train", toy, *TOY, "--print-config").stdout
    users_files = {
        "config.yaml": config if printed else "# Mine.\noptimization:\n  clip_norm: 1\n",
        "metrics.jsonl": '{"event": "valid", "bleu": 31}\n',
        **dict.fromkeys(["train.log", "trace.json", ".lock"], "mine\n"),
    }
    for name, text in users_files.items():
        (exp / name).write_text(text)
    flags = ["--config", exp / "config.yaml", "--profile"]
    assert "writes metrics.pipetrain.jsonl" in train(*flags, "--max-update", 2, name="exp")
    train(*flags, "--max-update", 4, name="exp")
    assert {name: (exp / name).read_text() for name in users_files} == users_files
    assert "max_update: 4" in (exp / "config.pipetrain.yaml").read_text()
    assert (exp / "metrics.pipetrain.jsonl").read_text().count("train_inner") == 4


def test_a_comment_in_the_runs_config_survives(run, train):
    (run / "config.yaml").write_text(text := "# The best.\n" + (run / "config.yaml").read_text())
    train("--max-epoch", 2)
    assert (run / "config.yaml").read_text() == text


def test_the_config_describes_the_checkpoints(run, train):
    before = (run / "config.yaml").read_text()
    train("--max-epoch", 1, "--lr", 0.5)
    train("--max-epoch", 2, "--no-save")
    assert (run / "config.yaml").read_text() == before
    train("--max-epoch", 2, "--lr", 0.002)
    assert "lr: 0.002" in (run / "config.yaml").read_text()
    assert [row["num_updates"] for row in history(run, "train_inner")] == list(range(1, 19))


def test_the_metrics_of_a_run_without_checkpoints_are_kept(train, tmp_path):
    for _ in range(2):
        train("--max-update", 2, "--no-save")
    first = (tmp_path / "run/metrics.jsonl").read_text()
    train("--max-update", 1, "--no-save")
    assert (tmp_path / "run/metrics.1.jsonl").read_text() == first
    assert len(history(tmp_path / "run", "train_inner")) == 1


def test_links_are_replaced_and_their_targets_stay(run, train, tmp_path):
    (linked := tmp_path / "linked").mkdir()
    for name in ("checkpoint_last.safetensors", "checkpoint_best.safetensors", "metrics.jsonl"):
        (linked / name).symlink_to(run / name)
    before = contents(run)
    assert "after update 9" in train("--max-epoch", 2, name="linked")
    assert contents(run) == before and not (linked / "checkpoint_last.safetensors").is_symlink()


def test_it_resumes_from_the_latest_numbered_checkpoint(train, tmp_path):
    flags = ["--save-interval-updates", 5]
    train(*flags, "--max-update", 12, name="unbroken")
    train(*flags, "--max-update", 10)
    for name in ("last", "best"):
        (tmp_path / f"run/checkpoint_{name}.safetensors").unlink()
    assert "checkpoint_2_10" in in_process("evaluate", "--path", tmp_path / "run").stdout
    assert "checkpoint_2_10.safetensors after update 10" in train(*flags, "--max-update", 12)
    actual, expected = tensors(tmp_path / "run"), tensors(tmp_path / "unbroken")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_second_restore_says_why_it_is_not_applied(run, train):
    flags = ["--restore-file", run / "checkpoint1.safetensors"]
    assert "restoring" in train(*flags, "--max-update", 10)
    log = train(*flags, "--max-update", 11)
    assert "was applied in this folder before" in log and "another --save-dir" in log


def test_a_refusal_leaves_no_folder_and_a_run_no_lock(run, train, tmp_path):
    train(name="new/deeper", data=tmp_path / "missing", status=2)
    assert not (tmp_path / "new").exists() and not (run / ".lock").exists()


def test_a_file_system_without_locks(run, train, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with lock_run_folder(run):
        assert f"process {os.getpid()} on" in train(status=2)
    for text in ("7\nanother-host\n", "mine\n"):
        (run / ".lock").write_text(text)
        assert f"remove {run / '.lock'}" in train(status=2)
        assert (run / ".lock").read_text() == text
    (run / ".lock").write_text(f"{2**22 + 1}\n{socket.gethostname()}\n")  # Above every process id.
    train("--max-update", 10)
    assert not (run / ".lock").exists()
