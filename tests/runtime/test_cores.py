import threading

import pytest
import torch

from pipetrain.runtime import cores


def test_work_side_by_side_divides_the_callers_cores():
    before, both, counts = torch.get_num_threads(), threading.Barrier(2, timeout=10), []

    def work():
        both.wait()
        counts.append(torch.get_num_threads())

    cores.use_threads(6)
    cores.side_by_side([work, work], both.abort)
    assert (counts, torch.get_num_threads()) == ([3, 3], 6)
    cores.use_threads(before)


def test_the_first_failure_wakes_the_others_and_is_the_one_raised():
    never = threading.Barrier(2, timeout=60)
    with pytest.raises(ZeroDivisionError):
        cores.side_by_side([never.wait, lambda: 1 / 0], never.abort)
