import pytest

from pipetrain.backends.watchdog import Activity, Pulse, Watchdog
from pipetrain.errors import RunError

IDLE, WAITING, COMPUTING, DECIDING = map(Pulse, Activity)


@pytest.mark.parametrize(
    ("pulses", "frozen"),
    [
        (lambda tick: [WAITING, COMPUTING], "b"),
        (lambda tick: [WAITING, IDLE], "b"),
        (lambda tick: [WAITING, WAITING], "the pipeline"),
        (lambda tick: [COMPUTING, WAITING._replace(alive=False)], "b"),
        (lambda tick: [DECIDING, WAITING._replace(alive=False)], "b"),
        (lambda tick: [DECIDING, WAITING], None),
        (lambda tick: [IDLE, IDLE], None),
        (lambda tick: [COMPUTING._replace(progress=tick // 7), WAITING], None),
        (lambda tick: [IDLE, IDLE._replace(alive=tick % 7 == 0)], None),
    ],
)
def test_who_is_named_as_frozen(pulses, frozen):
    watchdog, found = Watchdog(timeout=8), None
    try:
        for tick in range(100):
            watchdog.check(dict(zip("ab", pulses(tick), strict=True)))
    except RunError as error:
        found = str(error).partition(" made no progress for 8 seconds")[0]
        assert tick in (7, 8)
    assert found == frozen
