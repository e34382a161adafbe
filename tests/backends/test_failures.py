import signal

import pytest

from pipetrain.backends.failures import describe_kill, picklable_error
from pipetrain.errors import UserError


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
