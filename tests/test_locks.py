"""Locks between processes. Two open files of one process contend as two processes do."""

import errno
import fcntl
import os

from pipetrain.system.locks import LockResult, lock_folder, try_lock


def test_a_lock_lasts_until_its_file_is_closed(tmp_path):
    with (tmp_path / "lock").open("w") as second:
        with (tmp_path / "lock").open("w") as first:
            assert try_lock(first.fileno()) is LockResult.ACQUIRED
            assert try_lock(second.fileno()) is LockResult.BUSY
        assert try_lock(second.fileno()) is LockResult.ACQUIRED


def test_a_folder_is_waited_for_and_gets_no_file(tmp_path):
    holder, waits = os.open(tmp_path, os.O_RDONLY), []
    try_lock(holder)
    with lock_folder(tmp_path, on_wait=lambda: waits.append(os.close(holder))):
        other = os.open(tmp_path, os.O_RDONLY)
        assert try_lock(other) is LockResult.BUSY
        os.close(other)
        assert len(waits) == 1 and not list(tmp_path.iterdir())


def test_work_goes_on_where_the_file_system_has_no_locks(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with lock_folder(tmp_path), (tmp_path / "lock").open("w") as file:
        assert try_lock(file.fileno(), wait=True) is LockResult.UNSUPPORTED
