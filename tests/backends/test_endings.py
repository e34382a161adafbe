"""`pipetrain train` on several processes, when something ends one of them."""

import os
import signal
import time
from contextlib import contextmanager

import pytest

from tests.backends.runs import running, wait_for
from tests.command import COMMAND, in_process, metrics
from tests.toy import TOY

backends = pytest.mark.parametrize("backend", ["native", "rpc"])

FLAGS = [*(flag for flag in TOY if flag != "--cpu"), "--pipeline-balance", "3,3"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def command(data, save_dir, backend):
    lanes = ["--pipeline-backend", backend, "--pipeline-devices", "0,1"]
    return [*COMMAND, "train", data, *FLAGS, *lanes, "--save-dir", save_dir]


@contextmanager
def training(toy, save_dir, backend, *flags):
    """Yield a run and its two workers in the middle of training."""
    with running([*command(toy, save_dir, backend), *flags], env=NO_GPU) as run:
        run.until("| loss", count=2)
        workers = run.workers()
        assert len(workers) == 2
        yield run, workers
        assert "Traceback" not in run.shown


@pytest.mark.parametrize(
    ("backend", "number"), [("native", signal.SIGINT), ("rpc", signal.SIGTERM)]
)
def test_a_signal_to_the_process_group_saves_the_run(toy, tmp_path, backend, number):
    with training(toy, tmp_path, backend) as (run, _):
        os.killpg(run.process.pid, number)
        assert run.status() == 128 + number, run.shown
        shown = run.shown
    done = metrics(tmp_path, "train_inner")[-1]["num_updates"]
    for line in [
        "there is no GPU",
        "backend: ",
        "2 stage(s)",
        f"{number.name} after update {done}",
    ]:
        assert shown.count(line) == 1, shown

    flags = ["--pipeline-backend", "streams", "--save-dir", tmp_path, "--max-update", done + 1]
    resumed = in_process("train", toy, *TOY, *flags)
    assert f"checkpoint_last.safetensors after update {done}\n" in resumed.stderr
    updates = [row["num_updates"] for row in metrics(tmp_path, "train_inner")]
    assert updates == list(range(1, done + 2))


@backends
@pytest.mark.slow
def test_a_killed_worker_ends_the_run_with_the_cause(toy, tmp_path, backend):
    with training(toy, tmp_path, backend) as (run, workers):
        workers[1].kill()
        assert run.status(within=10) == 1
        name = {"native": "rank 1", "rpc": f"the worker for cpu:1 (process {workers[1].pid})"}
        assert f"error: {name[backend]} was killed by SIGKILL" in run.shown


@pytest.mark.slow
def test_a_frozen_rank_ends_the_run_after_the_timeout(toy, tmp_path):
    """test_rpc.py has the same for rpc."""
    with training(toy, tmp_path, "native", "--pipeline-timeout", 15) as (run, workers):
        workers[1].suspend()
        assert run.status(within=15 + 10) == 1
        assert run.shown.count("error: ") == 1
        assert "error: rank 1 made no progress for 15 seconds" in run.shown


@backends
@pytest.mark.slow
def test_a_killed_driver_leaves_no_workers(toy, tmp_path, backend):
    with training(toy, tmp_path, backend) as (run, _):
        run.process.kill()
        assert run.status() == -signal.SIGKILL


@backends
def test_a_driver_that_is_killed_while_its_workers_start_leaves_none(toy, tmp_path, backend):
    """A worker must not wait for ever for a store whose folder another has removed."""
    with running(command(toy, tmp_path, backend), env=NO_GPU) as run:
        wait_for(lambda: sum(w.memory_info().rss > 2**26 for w in run.workers()) == 2)
        time.sleep(0.2)
        run.process.kill()
        assert run.status() == -signal.SIGKILL


def test_ranks_show_a_user_error_once(tmp_path):
    with running(command(tmp_path / "nowhere", tmp_path, "native"), env=NO_GPU) as run:
        assert run.status() == 2
        assert run.shown.count("error: ") == 1 and "Traceback" not in run.shown
        assert "nowhere" in run.shown.partition("error: ")[2]
