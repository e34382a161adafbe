"""`recipes/slurm.sh` on two nodes of a real Slurm cluster."""

import re

import pytest
import torch

from tests.cluster.hosts import require
from tests.cluster.slurm import ROOT, slurm_cluster
from tests.command import in_process, pipetrain
from tests.toy import TOY, history, tensors

SCRIPT = ROOT / "recipes/slurm.sh"
FLAGS = [
    *(*TOY, "--pipeline-balance", "3,3", "--pipeline-devices", "0,1", "--pipeline-chunks", 2),
    *("--max-epoch", 10, "--no-epoch-checkpoints"),
]


@pytest.fixture(scope="module")
def unbroken(toy, tmp_path_factory):
    require("sbatch")
    folder = tmp_path_factory.mktemp("unbroken")
    in_process("train", toy, *FLAGS, "--save-dir", folder)
    return folder


@pytest.fixture
def cluster(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as cluster:  # A socket's path is short.
        # With a save in each epoch, a slow disk also keeps the job going until it is interrupted.
        cluster.set_save_seconds(8)
        yield cluster


@pytest.fixture
def submit(cluster, toy):
    """Return a function that submits the job with a task on each node, and returns its number."""
    job = ["--ntasks-per-node=1", SCRIPT, toy, *FLAGS, "--save-dir", "run"]
    return lambda *options: cluster.submit(*options, *job)


def assert_ends_as_unbroken(cluster, job, unbroken):
    cluster.until(job, "resuming from")
    cluster.set_save_seconds(0)
    assert cluster.final_state(job) == "COMPLETED", cluster.log
    run = cluster.folder / "run"
    assert history(run) == history(unbroken)
    torch.testing.assert_close(tensors(run), tensors(unbroken), rtol=0, atol=0)


def assert_no_update_was_lost(log, signal):
    stopped = re.findall(rf"stopped by {signal} after update (\d+)", log)
    assert stopped and stopped == re.findall(r"resuming from .* after update (\d+)", log), log


def test_before_its_time_limit_the_job_saves_and_requeues(cluster, toy, tmp_path):
    train = [toy, *FLAGS, "--data-parallel", 2, "--save-dir"]
    cluster.set_save_seconds(25)
    job = cluster.submit("--time=13", SCRIPT, *train, "run")  # The signal is due in three minutes.
    pipetrain("train", *train, tmp_path)
    assert_ends_as_unbroken(cluster, job, tmp_path)
    assert_no_update_was_lost(cluster.log, "SIGUSR1")
    job_fields = [cluster.field(job, name) for name in ("Restarts", "NumNodes", "NumTasks")]
    assert job_fields == ["1", "2", "4"]


def test_a_time_limit_that_leaves_no_time_to_train_is_not_requeued(cluster, submit):
    job = submit("--time=10")
    assert cluster.final_state(job) == "FAILED" and "longer --time" in cluster.log


@pytest.mark.parametrize("partition", ["main", "with-grace"])
def test_a_preempted_job_saves_and_comes_back(cluster, submit, unbroken, partition):
    job = submit(f"--partition={partition}")
    cluster.until(job, "num_updates 10 ")
    cluster.submit("--partition=urgent", "--nodes=3", "--exclusive", "--wrap=true")
    assert_ends_as_unbroken(cluster, job, unbroken)
    assert_no_update_was_lost(cluster.log, "SIGTERM")


@pytest.mark.parametrize(
    ("options", "save_seconds", "state"), [([], 8, "CANCELLED"), (["--signal=TERM"], 35, "FAILED")]
)
def test_a_cancelled_job_saves_and_stays_away(
    cluster, submit, unbroken, options, save_seconds, state
):
    job = submit()
    cluster.until(job, "num_updates 10 ")
    cluster.set_save_seconds(save_seconds)
    cluster.run("scancel", *options, job)
    assert cluster.final_state(job) == state
    cluster.set_save_seconds(0)
    assert_ends_as_unbroken(cluster, submit(), unbroken)
    assert_no_update_was_lost(cluster.log, "SIGTERM")


def test_the_job_goes_on_when_its_first_node_falls_silent(cluster, submit, unbroken):
    job = submit()
    cluster.until(job, "num_updates 10 ")
    first = cluster.hosts[cluster.field(job, "BatchHost")]
    first.run("ip", "link", "set", "eth0", "down")
    first.close()
    assert_ends_as_unbroken(cluster, job, unbroken)


def test_the_job_goes_on_when_its_tasks_lose_a_node_before_slurm_does(cluster, submit, unbroken):
    job = submit()
    cluster.until(job, "num_updates 73 ")  # More than a minute of saves.
    assert cluster.field(job, "NodeList") == "node[1-2]"
    cluster.hosts["node2"].close()
    assert_ends_as_unbroken(cluster, job, unbroken)


def test_a_wrong_input_is_shown_once_and_ends_the_job(cluster):
    job = cluster.submit("--ntasks-per-node=1", SCRIPT, "missing", *FLAGS)
    assert cluster.final_state(job) == "FAILED" and cluster.field(job, "ExitCode") == "2:0"
    assert cluster.log.count("error: missing") == 1 and "c10d" not in cluster.log, cluster.log
