import signal

import pytest
import torch.distributed as dist

from pipetrain.backends.failures import describe_kill, picklable_error
from pipetrain.backends.selection import Placement
from pipetrain.errors import UserError
from tests.backends.faulty_rank import NO_SHARED_MEMORY


@pytest.mark.parametrize(
    ("number", "expected"),
    [
        (signal.SIGSEGV, "SIGSEGV."),
        (signal.SIGKILL, "SIGKILL. The system does that when memory runs out."),
        (40, "signal 40."),  # Real-time signals have no names.
    ],
)
def test_any_signal_can_be_named_as_a_cause(number, expected):
    assert describe_kill("rank 1", number) == f"rank 1 was killed by {expected}"


def test_an_error_keeps_its_type_if_it_can_be_unpickled_and_else_its_words():
    class Local(Exception):
        pass

    assert type(picklable_error(UserError("wrong flag"))) is UserError
    assert "Local('broken')" in str(picklable_error(Local("broken")))


@pytest.mark.parametrize(
    ("error", "named"),
    [
        (dist.DistBackendError(NO_SHARED_MEMORY), ["/dev/shm/nccl-a1B2c3", "--shm-size", "2.27"]),
        (RuntimeError("NCCL Error 1: unhandled cuda error"), ["cuda error", "NCCL_DEBUG=INFO"]),
    ],
)
def test_an_error_of_nccl_shows_its_cause(error, named, train, tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(dist, "new_group", fail)
    monkeypatch.setattr(Placement, "needs_launch", False)  # This process is the only rank.
    shown = train("--pipeline-backend", "native", status=1)
    for text in shown, (tmp_path / "run/train.log").read_text():
        assert all(words in text for words in ["NCCL failed in rank 0", *named])
        assert "lost another rank" not in text and "Traceback" not in text
