"""Drivers and batch systems, played by stand-ins."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from pipetrain import Pipeline
from pipetrain.system.environment import is_single_host, launched_world_size
from tests.command import in_process

TOO_OLD = "The NVIDIA driver on your system is too old (found version {}). Please update it."


def break_driver(monkeypatch, message):
    def init():
        raise RuntimeError(message)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


@pytest.mark.parametrize(
    ("message", "named"),
    [
        (TOO_OLD.format(12020), ["CUDA 13.0", "only CUDA 12.2", "whl/cu126"]),
        (TOO_OLD.format(11040), ["only CUDA 11.4", "Update the driver."]),
        ("Error 802: system not yet initialized", ["Error 802", "nvidia-smi"]),
    ],
)
def test_gpus_that_torch_cannot_use_are_refused(message, named, train, tmp_path, monkeypatch):
    break_driver(monkeypatch, message)
    log = train("common.cpu=false", status=2)
    assert all(words in log for words in ["4 GPU(s)", "add --cpu", *named])
    assert not (tmp_path / "run").exists()
    with pytest.raises(ValueError, match="4 GPU"):
        Pipeline([torch.nn.Tanh()])


def test_the_cpu_can_still_be_asked_for(toy, toy_run, monkeypatch):
    break_driver(monkeypatch, TOO_OLD.format(12020))
    command = ["translate", "--path", toy_run, "--input", toy / "test.de"]
    in_process(*command, status=2)
    for flags in (["--cpu"], ["--pipeline-devices", "cpu"]):
        assert len(in_process(*command, *flags).stdout.splitlines()) == 12
    assert Pipeline([torch.nn.Tanh()], devices=["cpu"]).devices == ["cpu:0"]


@pytest.mark.parametrize(
    ("task", "rank", "ranks"),
    [
        ("/bin/bash", 0, 0),
        ("-zsh -l", 0, 0),
        ("/bin/bash", 1, 4),
        ("bash train.sh", 0, 4),
        ("bash -c pipetrain", 0, 4),
        (f"{sys.executable} pipetrain train", 0, 4),
    ],
)
def test_a_command_typed_in_sruns_shell_waits_for_no_other_task(task, rank, ranks, monkeypatch):
    step = {"STEP_NUM_TASKS": 4, "PROCID": rank, "PTY_PORT": 4000, "TASK_PID": os.getpid()}
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(psutil.Process, "cmdline", lambda process: task.split())
    assert launched_world_size() == ranks


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=4", True),
        ("RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2", False),
        ("RANK=0 WORLD_SIZE=4 MASTER_ADDR=localhost", False),  # Others may know it by its name.
        ("SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=1", True),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2", False),
        # A step on each node, whose one task is torchrun.
        ("RANK=0 WORLD_SIZE=4 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NUM_NODES=1", False),
    ],
)
def test_ranks_are_on_one_host_only_if_their_launcher_says_so(variables, expected, monkeypatch):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert is_single_host() == expected


@pytest.mark.parametrize(
    ("status", "seconds", "preempted", "nodes_status", "requeues"),
    [
        (0, 900, True, 0, False),
        (138, 900, False, 0, True),
        (138, 20, False, 0, False),
        (143, 20, True, 0, True),
        (143, 900, False, 0, False),
        (1, 900, False, 0, False),
        (1, 900, False, 1, True),
        (1, 0, False, 1, False),
    ],
)
def test_the_slurm_script_requeues_what_can_go_on(
    status, seconds, preempted, nodes_status, requeues, tmp_path
):
    preempt_time = "2030-01-01T00:00:00" if preempted else "None"
    programs = {
        "srun": f'[ "$2" = true ] && exit {nodes_status}; echo srun "$@"; exit {status}',
        "scontrol": f'[ "$1" = show ] && echo PreemptTime={preempt_time} || echo scontrol "$@"',
        "timeout": 'shift 2; "$@"',
        "sleep": "",
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_CPUS_PER_TASK": "6", "SLURM_JOB_ID": "7"}
    job["SECONDS"] = str(seconds)  # bash counts on from here.
    script = Path(__file__).parents[2] / "recipes/slurm.sh"
    done = subprocess.run(["bash", script, "--lr", "1"], env=job, capture_output=True, text=True)
    first, *rest = done.stdout.splitlines()
    assert first == "srun --wait=60 --cpus-per-task=6 pipetrain train --lr 1"
    assert rest == (["scontrol requeue 7"] if requeues else []) and done.returncode == status
