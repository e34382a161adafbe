"""Two hosts, played by network namespaces that a veth pair joins and nothing else reaches."""

import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import ExitStack

import pytest
import torch

from tests.backends.runs import SMOOTH, running
from tests.command import COMMAND, in_process
from tests.toy import history, tensors

NETWORK = "192.0.2"
FLAGS = [*SMOOTH, "--pipeline-balance", "3,3", "--pipeline-devices", "0,1", "--pipeline-chunks", 2]


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True)


@pytest.fixture
def hosts():
    """Yield, for each of two hosts, the words that run a command there."""
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    names = [f"pipetrain-{uuid.uuid4().hex}" for _ in range(2)]
    with ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add eth0 type veth peer eth0 netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.strip()}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add {NETWORK}.{number}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name, "env", "GLOO_SOCKET_IFNAME=eth0"] for name in names]


def torchrun(node):
    flags = f"--nnodes=2 --node-rank={node} --master-addr={NETWORK}.1 --max-restarts=3"
    return [sys.executable, "-m", "torch.distributed.run", *flags.split(), "-m", "pipetrain"]


def srun(task, nodes=2):
    """Return the command with the variables that Slurm gives one of a step's two tasks."""
    step = f"STEP_NUM_TASKS=2 PROCID={task} JOB_ID=41 STEP_ID=0 STEP_NUM_NODES={nodes}"
    step += f" STEP_NODELIST={NETWORK}.[1-{nodes}]"
    return [*(f"SLURM_{variable}" for variable in step.split()), *COMMAND]


@pytest.mark.slow
def test_torchrun_restarts_a_killed_rank_and_ends_where_one_process_does(hosts, toy, tmp_path):
    train = ["train", toy, *FLAGS, "--max-update", 45, "--eval-bleu", "--beam", 1, "--save-dir"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    with (
        running([*hosts[0], *torchrun(0), *train, broken]) as first,
        running([*hosts[1], *torchrun(1), *train, broken]) as second,
    ):
        first.until("num_updates 11 ")
        first.workers()
        (rank,) = second.workers()
        rank.kill()
        assert [first.status(), second.status()] == [0, 0], first.shown + second.shown
        assert first.shown.count("resuming from") == first.shown.count("done after update 45") == 1
        assert "backend: native, because torchrun" in first.shown and "| loss" not in second.shown

    in_process(*train, whole)
    assert history(broken) == history(whole)
    torch.testing.assert_close(tensors(broken), tensors(whole), rtol=0, atol=0)


@pytest.mark.slow
def test_slurm_tasks_save_on_a_signal_and_resume_with_no_shared_folder(hosts, toy, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    commands = [
        [*host, *srun(task), "train", toy, *FLAGS, "--save-dir", "run"]
        for task, host in enumerate(hosts)
    ]
    with running(commands[0], tmp_path) as first, running(commands[1], elsewhere) as second:
        first.until("| loss")
        second.process.send_signal(signal.SIGUSR1)
        assert [first.status(), second.status()] == [128 + signal.SIGUSR1] * 2
        assert "stopped by SIGUSR1" in first.shown and "| loss" not in second.shown
    saved = history(tmp_path / "run", "train_inner")[-1]["num_updates"]

    limit = ["--max-update", saved + 3]
    commands = [[*command, *limit] for command in commands]
    with running(commands[0], tmp_path) as first, running(commands[1], elsewhere) as second:
        assert [first.status(), second.status()] == [0, 0], first.shown + second.shown
    assert not list(elsewhere.iterdir())
    in_process("train", toy, *FLAGS, *limit, "--save-dir", tmp_path / "whole")
    torch.testing.assert_close(
        tensors(tmp_path / "run"), tensors(tmp_path / "whole"), rtol=0, atol=0
    )


def listening(host):
    """Return the addresses of a host's listening TCP sockets."""
    shown = subprocess.run([*host, "ss", "-Hltn"], check=True, capture_output=True, text=True)
    return [line.split()[3] for line in shown.stdout.splitlines()]


def test_slurm_tasks_on_one_host_listen_only_on_loopback(hosts, toy, tmp_path):
    train = ["train", toy, *FLAGS, "--save-dir", tmp_path]
    with (
        running([*hosts[0], *srun(0, nodes=1), *train]) as first,
        running([*hosts[0], *srun(1, nodes=1), *train]) as second,
    ):
        first.until("| loss")
        addresses = listening(hosts[0])
        second.process.terminate()
        assert [first.status(), second.status()] == [128 + signal.SIGTERM] * 2
    assert len(addresses) >= 3  # The store, and gloo in each rank.
    assert {address.rpartition(":")[0] for address in addresses} == {"127.0.0.1"}


@pytest.mark.slow
def test_on_one_host_only_torchrun_itself_listens_beyond_loopback(hosts, toy, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    train = ["-m", "pipetrain", "train", toy, *FLAGS, "--save-dir", tmp_path]
    with running([*hosts[0], *launch, "--master-port=29400", *train]) as run:
        run.until("| loss")
        addresses = listening(hosts[0])
        run.process.terminate()
        run.status()
    assert len(addresses) >= 3
    assert [address for address in addresses if "127.0.0.1:" not in address] == ["*:29400"]
