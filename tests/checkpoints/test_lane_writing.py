"""Lanes write their own tensors, and the file is the one that the leader would write alone."""

import errno
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, closing

import numpy as np
import pytest
import torch

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.checkpoints import tensor_file
from pipetrain.checkpoints.folder import LAST
from pipetrain.checkpoints.format import Checkpoint, read_checkpoint, write_into
from pipetrain.checkpoints.progress import Progress
from pipetrain.runtime import lane_writers, saving
from pipetrain.runtime.weights import Weights
from pipetrain.schema import Config
from tests.backends.runs import running, wait_for
from tests.command import COMMAND
from tests.soak import partial_checkpoints
from tests.tiny import curve, make_job, model_config, random_split, whole
from tests.toy import TOY, contents, tensors

PAGE = 256
MODEL = model_config(share_all_embeddings=True)
WIDE = ["--encoder-ffn-embed-dim", 9000, "--decoder-ffn-embed-dim", 9000]
TWO_LANES = ["--pipeline-balance", "3,3", "--pipeline-devices", "0,1", "--pipeline-chunks", 2]


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setattr(lane_writers, "PAGE_BYTES", PAGE)
    monkeypatch.setattr(saving, "_BLOCK_BYTES", 4 * PAGE)


@pytest.fixture
def engine():
    with closing(StreamsEngine(make_job(MODEL, [2, 3, 2, 1], [0, 1, 2, 0], timeout=0.4))) as engine:
        yield engine


def write(engine, path, by_lanes=True):
    def use(state):
        write_into(path, Checkpoint(Config(), None, Progress(), state), by_lanes and state.writers)
        return path.read_bytes()

    return engine.read_state(use)


def in_lane(monkeypatch, lane, name, replacement):
    """Replace a function of `os` for the thread that writes one lane's tensors."""
    original = getattr(os, name)

    def either(*args):
        if threading.current_thread().name == f"saving lane {lane}":
            return replacement(original, *args)
        return original(*args)

    monkeypatch.setattr(os, name, either)


def record_writers(monkeypatch):
    """Return the threads that write to each page, by its number."""
    writers = defaultdict(set)

    def note(offset, count):
        for page in {byte // PAGE for byte in range(offset, offset + count)}:
            writers[page].add(threading.current_thread().name)

    def write_at(descriptor, buffers, offset):
        count = os.pwrite(descriptor, b"".join(buffers)[:700], offset)  # The system may take less.
        note(offset, count)
        return count

    def open_noting(path, opener=tensor_file._open_to_overwrite):
        file = opener(path)
        file.write = lambda content: (
            note(file.tell(), len(content)) or type(file).write(file, content)
        )
        return file

    monkeypatch.setattr(os, "pwritev", write_at)
    monkeypatch.setattr(tensor_file, "_open_to_overwrite", open_noting)
    return writers


@pytest.mark.parametrize("seed", range(4))
def test_the_bytes_are_the_same_and_no_page_has_two_writers(seed, tmp_path, monkeypatch):
    rng, find = np.random.default_rng(seed), saving.FindFile.run
    job = make_job(MODEL, *random_split(rng, 8, fewest=4))
    lanes = range(len(job.plan.places))
    apart = set(rng.choice(lanes, seed % 2 + (seed == 3)))
    monkeypatch.setattr(saving.FindFile, "run", lambda *args: args[2] not in apart and find(*args))
    with closing(StreamsEngine(job)) as engine:
        curve(engine, updates=1)
        expected = write(engine, tmp_path / "leader", by_lanes=False)
        writers = record_writers(monkeypatch)
        assert write(engine, tmp_path / "lanes") == expected
    assert {len(names) for names in writers.values()} == {1}
    sharing = {f"saving lane {lane}" for lane in lanes if lane not in apart}
    assert set().union(*writers.values()) == {threading.current_thread().name, *sharing}


def test_no_piece_goes_through_the_leader(engine, tmp_path, monkeypatch):
    expected = write(engine, tmp_path / "leader", by_lanes=False)
    monkeypatch.delattr(Weights, "read")
    assert write(engine, tmp_path / "lanes") == expected


@pytest.mark.parametrize("content", [None, b"", b"an older token!!", b"the token" + bytes(99)])
def test_another_file_of_that_name_is_not_taken_for_the_leaders(content, tmp_path):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    before = contents(tmp_path)
    assert not saving.FindFile(tmp_path / "file", b"the token").run(None, 1, 0)
    assert contents(tmp_path) == before


def lose(pwritev, descriptor, buffers, offset):
    return sum(map(len, buffers))


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [("pwritev", lose, "did not arrive"), ("fsync", failing(errno.ESTALE), "lane 1 could not")],
)
def test_the_leader_takes_over_where_lanes_cannot_share_a_file(
    name, fault, cause, engine, tmp_path, monkeypatch
):
    expected, warnings = write(engine, tmp_path / "leader", by_lanes=False), []
    monkeypatch.setattr(lane_writers.log, "warning", warnings.append)
    in_lane(monkeypatch, 1, name, fault)
    assert write(engine, tmp_path / "first") == write(engine, tmp_path / "second") == expected
    assert len(warnings) == 1 and cause in warnings[0]


def test_a_slow_disk_is_no_frozen_lane(engine, tmp_path, monkeypatch):
    expected = write(engine, tmp_path / "leader", by_lanes=False)
    in_lane(monkeypatch, 1, "fsync", lambda *_: time.sleep(3 * engine.job.timeout))
    assert write(engine, tmp_path / "lanes") == expected


@pytest.mark.parametrize("name", ["pwritev", "fsync"])
def test_a_full_disk_in_one_lane_loses_nothing(name, train, tmp_path, monkeypatch):
    run, flags = tmp_path / "run", [*TWO_LANES, "--disable-validation"]
    train(*flags, "--max-update", 1)
    before, names = (run / LAST).read_bytes(), sorted(run.iterdir())
    in_lane(monkeypatch, 1, name, failing(errno.ENOSPC))
    log = train(*flags, "--max-update", 2, status=1)
    assert f"could not write {run / LAST}: No space left" in log and "Traceback" not in log
    assert ((run / LAST).read_bytes(), sorted(run.iterdir())) == (before, names)


@pytest.mark.gpu
def test_a_gpu_writes_through_its_own_buffer(tmp_path, monkeypatch):
    devices = [f"cuda:{index % torch.cuda.device_count()}" for index in (1, 2)]
    with closing(StreamsEngine(make_job(MODEL, [4, 4], devices))) as engine:
        curve(engine, updates=1)
        expected = write(engine, tmp_path / "leader", by_lanes=False)
        monkeypatch.delattr(Weights, "read")
        assert write(engine, tmp_path / "lanes") == expected


def start_training(toy, run, backend):
    flags = [*TOY, *WIDE, *TWO_LANES, "--disable-validation", "--save-interval-updates", 1]
    flags += ["--keep-interval-updates", 1, "--save-dir", run, "--pipeline-backend", backend]
    return running([*COMMAND, "train", toy, *flags])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "rpc"])
def test_a_full_disk_in_another_process_is_named_once(backend, toy, tmp_path):
    """A limit on the size of that process's files stands in for it."""
    with start_training(toy, tmp_path, backend) as command:
        command.until("saved")
        command.workers()[-1].rlimit(resource.RLIMIT_FSIZE, (1 << 18, 1 << 18))
        assert command.status() == 1
        assert len(re.findall("could not write .*: File too large", command.shown)) == 1
        assert "Traceback" not in command.shown
    assert whole(read_checkpoint(tmp_path / LAST).tensors)
    assert not list(tmp_path.glob(".pipetrain-partial*"))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "rpc"])
def test_a_process_that_is_killed_in_a_save_is_named(backend, toy, tmp_path):
    with start_training(toy, tmp_path, backend) as command:
        command.until("saved")
        victim = command.workers()[-1]
        wait_for(lambda: partial_checkpoints(tmp_path, growing=True), pause=0.0002)
        victim.kill()
        assert command.status() == 1
        assert "was killed by SIGKILL" in command.shown and "Traceback" not in command.shown
    for path in tmp_path.glob("*.safetensors"):
        assert whole(read_checkpoint(path).tensors)


@pytest.mark.slow
def test_a_rank_with_another_disk_at_that_path_sends_its_pieces(toy, train, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    run, flags = tmp_path / "run", [*WIDE, *TWO_LANES, "--disable-validation"]
    run.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    other_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', run]
    command = [*COMMAND, "train", toy, *TOY, *flags, "--save-dir", run]
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(running(words, env=env | {"RANK": rank, "LOCAL_RANK": rank}))
            for rank, words in [("0", command), ("1", [*other_disk, *command])]
        ]
        ranks[0].until("wps")
        ranks[1].process.send_signal(signal.SIGTERM)
        assert [rank.status() for rank in ranks] == [128 + signal.SIGTERM] * 2
        assert "written again" not in ranks[0].shown
    update = read_checkpoint(run / LAST).progress.num_updates
    train(*flags, "--max-update", update, name="together")
    torch.testing.assert_close(tensors(run), tensors(tmp_path / "together"), rtol=1e-3, atol=1e-3)
