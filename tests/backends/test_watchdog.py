import pytest

from pipetrain.backends.watchdog import Activity, Heartbeat, Watchdog
from pipetrain.errors import RunError

IDLE, WAITING, COMPUTING, LEADER_WORK = map(Heartbeat, Activity)


@pytest.mark.parametrize(
    ("heartbeats", "frozen"),
    [
        (lambda tick: [WAITING, COMPUTING], "b"),
        (lambda tick: [WAITING, IDLE], "b"),
        (lambda tick: [WAITING, WAITING], "the pipeline"),
        (lambda tick: [COMPUTING, WAITING._replace(alive=False)], "b"),
        (lambda tick: [LEADER_WORK, WAITING._replace(alive=False)], "b"),
        (lambda tick: [LEADER_WORK, WAITING], None),
        (lambda tick: [IDLE, IDLE], None),
        (lambda tick: [COMPUTING._replace(progress=tick // 7), WAITING], None),
        (lambda tick: [IDLE, IDLE._replace(alive=tick % 7 == 0)], None),
    ],
)
def test_who_is_named_as_frozen(heartbeats, frozen):
    watchdog, named = Watchdog(timeout=8), None
    try:
        for tick in range(100):
            watchdog.check(dict(zip("ab", heartbeats(tick), strict=True)))
    except RunError as error:
        named = str(error).partition(" made no progress for 8 seconds")[0]
        assert tick in (7, 8)
    assert named == frozen
