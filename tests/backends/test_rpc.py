"""The rpc backend's processes and failures. test_parity.py checks its numbers."""

import os
import signal
import socket
import tempfile
import traceback
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import torch
from torch.distributed.rpc import internal

from pipetrain.backends import rpc
from pipetrain.backends.rpc import access
from pipetrain.backends.rpc.engine import RpcEngine
from pipetrain.errors import RunError, UserError
from pipetrain.runtime.tensors import TensorSource
from tests.backends import puppets
from tests.backends.puppets import ask, nap, pid_of, puppet_job
from tests.tiny import state_of


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before
    assert not list(tmp_path.glob("pipetrain*"))


def addresses_of(process):
    return {end.laddr for end in process.net_connections("unix") if end.laddr.startswith("@")}


def assert_refuses_connections(process, but):
    (address,) = addresses_of(process) - but  # The connections that it has accepted show it.
    with socket.socket(socket.AF_UNIX) as end, pytest.raises(ConnectionRefusedError):
        end.connect(f"\0{address[1:]}")


def test_a_call_without_the_groups_secret_is_not_unpickled():
    plain = internal.serialize("call")
    access.require_secret(b"ours")
    try:
        assert internal.deserialize(*internal.serialize("call")) == "call"
        for content in plain[0], b"sour" + plain[0]:
            with pytest.raises(RunError, match="from outside the run"):
                internal.deserialize(content, [])
    finally:
        access.drop_secret()
    assert internal.deserialize(*plain) == "call"


def test_another_user_who_connected_while_the_group_started_ends_the_run(monkeypatch):
    monkeypatch.setattr(access, "_CLOSING_SECONDS", 0)
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind("")
        server.listen()
        client.connect(server.getsockname())
        with server.accept()[0]:
            access.stop_listening([server.getsockname()])
            monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
            with pytest.raises(RunError, match=f"process {os.getpid()} of user .* connected"):
                access.stop_listening([server.getsockname()])


def test_named_workers_from_start_to_an_exception(monkeypatch, capfd):
    monkeypatch.setattr("pipetrain.runtime.cores.usable_cores", lambda: 4)
    ports, addresses = psutil.Process().net_connections("inet"), addresses_of(psutil.Process())
    with closing(RpcEngine(puppet_job("a/cpu:0", "b/cpu:0", "a/cpu:1"))) as engine:
        pids = [pid_of(engine, stage) for stage in range(3)]
        assert pids[0] == pids[2] and len({*pids, os.getpid()}) == 3
        assert [ask(engine, stage, torch.get_num_threads) for stage in range(3)] == [2, 1, 1]

        assert psutil.Process().net_connections("inet") == ports
        for process in psutil.Process(), *map(psutil.Process, pids):
            assert_refuses_connections(process, but=addresses)
        for worker in map(psutil.Process, pids):
            assert worker.net_connections("inet") == []
            for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP:
                worker.send_signal(number)

        state, reads = {f"model/puppet{i}.weight": torch.tensor(i + 2.0) for i in range(3)}, []
        specs = TensorSource.of({**state, "model/unused": torch.zeros(())}).specs
        engine.load(TensorSource.lazy(specs, lambda key: reads.append(key) or state[key]))
        assert reads == list(state)
        assert state_of(engine) == state

        with pytest.raises(ZeroDivisionError, match="usér 数据") as caught:
            ask(engine, 1, puppets.the_faulty_line, chunks=3)
        shown = "".join(traceback.format_exception(caught.value))
        assert "in the_faulty_line" in shown and "stage 1 (puppet1) on b/cpu:0" in shown
        assert not any(map(psutil.pid_exists, pids))
    assert capfd.readouterr().err == ""


def test_a_user_error_while_building_keeps_its_type_and_message():
    with pytest.raises(UserError) as caught:
        RpcEngine(replace(puppet_job("cpu"), make_blocks=puppets.refuse))
    assert str(caught.value) == "no such model"


def test_running_out_of_memory_is_a_run_error_that_names_the_stage():
    with (
        closing(RpcEngine(puppet_job("a/cpu:0", "a/cpu:1"))) as engine,
        pytest.raises(RunError, match=r"^stage 1 .* out of memory"),
    ):
        ask(engine, 1, puppets.exhaust_memory)


@pytest.mark.slow
def test_a_long_call_is_no_freeze_but_a_stopped_worker_is():
    with closing(RpcEngine(puppet_job("cpu:0", "cpu:1"))) as engine:
        pid = pid_of(engine, 1)
        assert pid != pid_of(engine, 0)
        engine.job = replace(engine.job, timeout=1.5)
        assert ask(engine, 1, nap(0.1), chunks=25) == 0
        os.kill(pid, signal.SIGSTOP)
        with pytest.raises(RunError, match=rf"^the worker for cpu:1 \(process {pid}\) made no"):
            ask(engine, 0, int)


def test_a_stuck_lane_is_told_from_those_that_wait_for_it():
    with closing(RpcEngine(puppet_job("a/cpu:0", "a/cpu:1", "a/cpu:2"))) as engine:
        ask(engine, 0, int)
        engine.job = replace(engine.job, timeout=1)
        with pytest.raises(RunError, match=r"^a/cpu:1 made no progress for 1 seconds"):
            ask(engine, 1, nap(600))


def test_a_worker_that_cannot_start_is_reported(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "Python exits at once on this")
    with pytest.raises(RunError, match=r"worker for cpu:0 .* exited with status 1"):
        RpcEngine(puppet_job("cpu"))


def test_a_build_of_torch_without_rpc_is_refused(monkeypatch):
    monkeypatch.delattr(torch._C, "_rpc_init")
    with pytest.raises(UserError, match=r"needs torch.distributed.rpc.*--pipeline-backend streams"):
        rpc.join(timeout=1)
