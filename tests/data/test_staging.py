import errno
from pathlib import Path

import pytest

from pipetrain.data.caching.staging import build_once
from pipetrain.errors import RunError, UserError
from tests.data.corpora import contents

FILES = {"a": b"1", "done": b"2", "z": b"3"}


def write(staging):
    for name, content in FILES.items():
        (staging / name).write_bytes(content)


@pytest.mark.parametrize("moves", range(3))
def test_an_interrupted_move_is_never_taken_for_done(tmp_path, monkeypatch, moves):
    rename, allowed = Path.replace, iter(range(moves))

    def interrupted(path, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        build_once(tmp_path, ["done"], write)
    assert len(contents(tmp_path)) == moves
    assert [build_once(tmp_path, ["done"], write) for _ in range(2)] == [True, False]
    assert contents(tmp_path) == FILES


def test_nothing_is_replaced(tmp_path):
    (tmp_path / "z").write_bytes(b"mine")
    with pytest.raises(UserError, match="z exists and would be replaced"):
        build_once(tmp_path, ["done"], write)
    assert contents(tmp_path) == {"z": b"mine"}


def test_a_full_disk_leaves_nothing(tmp_path):
    def fail(staging):
        write(staging)
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(RunError, match="No space left"):
        build_once(tmp_path / "new" / "folder", ["done"], fail)
    assert not list(tmp_path.iterdir())
