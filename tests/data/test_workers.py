import os
from functools import partial

import pytest

from pipetrain.data import workers
from pipetrain.errors import RunError


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(workers, "_BLOCK_CHARACTERS", 10)
    return partial(workers.map_lines, label="testing", total=None, workers=2)


def test_results_keep_their_order_and_the_input_is_streamed(run):
    lines = iter(map(str, range(1000)))
    results = run(tuple, lines)
    first = next(results)
    skipped = next(lines)
    assert int(skipped) < 200
    expected = [line for line in map(str, range(1000)) if line != skipped]
    assert [line for block in (first, *results) for line in block] == expected


def test_a_small_input_starts_no_process(run):
    assert list(run(lambda block: os.getpid(), ["a", "b"])) == [os.getpid()]


def test_a_dead_worker_is_an_error_not_a_hang(run):
    class Fatal:
        def __reduce__(self):  # The worker that unpickles this exits.
            return os._exit, (1,)

    with pytest.raises(RunError, match="a worker process died"):
        list(run(Fatal(), ["a sentence"] * 50))
