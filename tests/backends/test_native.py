"""The native backend's launcher, hardware and failures. test_parity.py checks its numbers."""

import signal
import sys

import psutil
import pytest
import torch.distributed as dist

from pipetrain.backends import choose_backend, native
from pipetrain.backends.native.hardware import Hardware, assign_gpus, count_rank_threads
from pipetrain.backends.native.launcher import run_ranks
from pipetrain.backends.native.rendezvous import master_address
from pipetrain.errors import RunError, UserError
from pipetrain.planning.placement import parse_place
from pipetrain.system.environment import launched_world_size
from tests.backends.runs import running, wait_for

TORCHRUN = {"RANK": "0", "WORLD_SIZE": "2"}


def places(text):
    return [parse_place(word) for word in text.split(",")]


@pytest.fixture
def environment(monkeypatch):
    for name in "RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS":
        monkeypatch.delenv(name, raising=False)
    return lambda variables: [monkeypatch.setenv(*item) for item in variables.items()]


@pytest.mark.parametrize(
    ("devices", "replicas", "variables", "backend"),
    [
        ("0,1", 1, {}, "streams"),
        ("0,1", 2, {}, "native"),
        ("a/cpu,b/cpu", 1, {}, "rpc"),
        ("0,1", 1, TORCHRUN, "native"),
        ("0,1", 1, {"SLURM_STEP_NUM_TASKS": "2"}, "native"),
        ("0,1", 1, {"SLURM_STEP_NUM_TASKS": "1"}, "streams"),
        ("0,1", 1, {"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}, "streams"),
    ],
)
def test_auto_chooses_the_backend_that_can_serve(
    environment, devices, replicas, variables, backend
):
    environment(variables)
    assert choose_backend("auto", places(devices), replicas, launched_world_size())[0] == backend


@pytest.mark.parametrize(
    ("wanted", "devices", "replicas", "variables", "why"),
    [
        ("streams", "0,1", 2, {}, "2 replicas"),
        ("rpc", "0,1", 1, TORCHRUN, "torchrun"),
        ("native", "a/cpu", 1, {}, "names a worker"),
        ("auto", "a/cpu", 2, {}, "2 replicas"),
    ],
)
def test_a_backend_that_cannot_is_refused(environment, wanted, devices, replicas, variables, why):
    environment(variables)
    with pytest.raises(UserError, match=f"but .*{why}"):
        choose_backend(wanted, places(devices), replicas, launched_world_size())


def test_a_build_of_torch_without_gloo_is_refused(monkeypatch):
    monkeypatch.setattr(dist, "is_gloo_available", lambda: False)
    with pytest.raises(UserError, match=r"needs torch\.distributed with gloo"), native.join(1):
        pass


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("n7", "n7"), ("a,b", "a"), ("gpu[09-12,15],cpu[1-2]", "gpu09"), ("r[2-3]n[5,8]", "r2n5")],
)
def test_slurm_tasks_meet_on_the_first_node(nodes, first):
    step = {"SLURM_STEP_NODELIST": nodes, "SLURM_JOB_ID": "987654321", "SLURM_STEP_ID": "0"}
    host, port = master_address(step)
    assert host == first and 1024 < int(port) < 32768
    assert master_address(step | {"SLURM_STEP_ID": "1"})[1] != port
    assert master_address(step | {"MASTER_ADDR": "x", "MASTER_PORT": "5"}) == ("x", "5")


def test_a_rank_without_an_address_is_refused():
    with pytest.raises(UserError, match="MASTER_PORT"):
        master_address(TORCHRUN | {"MASTER_ADDR": "x"})


def hardware(*views):
    """Make each rank's Hardware from a view: a host's letter and the GPUs that it sees there."""
    return [Hardware(v[0], tuple(v[0] + gpu for gpu in v[1:]), frozenset({0})) for v in views]


@pytest.mark.parametrize(
    ("devices", "views", "gpus"),
    [
        ("0,1", ["a0123"] * 4, [0, 1, 2, 3]),
        ("3,1", ["a0123"] * 2, [3, 1]),
        ("1,cpu", ["a012"] * 4, [1, None, 2, None]),
        ("0,1,2,3", ["a01", "a01", "b01", "b01"], [0, 1, 0, 1]),
        ("0,1", ["a0", "a1", "b2", "b3"], [0, 0, 0, 0]),
    ],
)
def test_every_rank_gets_a_gpu_of_its_own(devices, views, gpus):
    assert assign_gpus(places(devices), hardware(*views)) == gpus


@pytest.mark.parametrize("views", [["a012"] * 4, ["a01", "a01", "b0", "b0"]])
def test_too_few_gpus_are_refused(views):
    with pytest.raises(UserError, match=r"rank 3 \(replica 1, cuda:1\) needs"):
        assign_gpus(places("0,1"), hardware(*views))


def test_cores_are_divided_among_the_ranks_of_a_host():
    assert [count_rank_threads(rank, hardware("a", "a", "b"), 5) for rank in range(3)] == [3, 2, 5]


def ranks_of(*lines):
    """Return a command and a count of ranks, in which rank N runs line N."""
    script = f"import os, time; exec({lines!r}[int(os.environ['RANK'])])"
    return [sys.executable, "-c", script], len(lines)


def test_the_launcher_ends_ranks_that_outlive_a_failure():
    before = set(psutil.Process().children())
    assert run_ranks(*ranks_of("time.sleep(600)", "exit(2)"), timeout=600) == 2
    assert set(psutil.Process().children()) <= before


def test_the_launcher_notices_when_no_rank_is_left_to_tell_of_a_freeze():
    with pytest.raises(RunError, match="rank 0 made no progress for 1 seconds"):
        run_ranks(*ranks_of(f"os.kill(os.getpid(), {signal.SIGSTOP:d})"), timeout=1)


def test_ctrl_z_suspends_the_ranks_and_a_hangup_reaches_them():
    rank = "os.write(1, b'ready'); time.sleep(600)"
    script = (
        "from signal import *; signal(SIGHUP, SIG_DFL)\n"
        f"from {run_ranks.__module__} import run_ranks\n"
        f"exit(run_ranks(*{ranks_of(rank, rank)!r}, 600))"
    )
    with running([sys.executable, "-c", script]) as run:
        run.until("ready", count=2)
        everyone = [run.process, *run.workers()]
        run.process.send_signal(signal.SIGTSTP)
        wait_for(lambda: {process.status() for process in everyone} == {psutil.STATUS_STOPPED})
        run.process.resume()
        wait_for(lambda: psutil.STATUS_STOPPED not in {process.status() for process in everyone})
        run.process.send_signal(signal.SIGHUP)
        assert run.status() == 128 + signal.SIGHUP


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raises", "in the_faulty_line"),
        ("sticks", "rank 1 made no progress for 5 seconds"),
        pytest.param("nccl", "in rank 1:\n  Error while creating shared", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_the_first_cause_is_shown_once(fault, cause, monkeypatch, pytestconfig, capfd):
    monkeypatch.chdir(pytestconfig.rootpath)
    assert run_ranks([sys.executable, "-m", "tests.backends.faulty_rank", fault], 2, 600) == 1
    shown = capfd.readouterr().err
    assert shown.count(cause) == 1, shown
    assert "lost another rank" not in shown
