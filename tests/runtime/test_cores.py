import threading

import pytest
import torch

from pipetrain.runtime import cores


def test_work_side_by_side_divides_the_callers_cores():
    before, both, counts = torch.get_num_threads(), threading.Barrier(2, timeout=10), []

    def work():
        both.wait()
        counts.append(torch.get_num_threads())

    cores.set_thread_count(6)
    cores.run_in_threads([work, work], both.abort)
    assert (counts, torch.get_num_threads()) == ([3, 3], 6)
    cores.set_thread_count(before)


def test_the_first_failure_wakes_the_others_and_is_the_one_raised():
    never = threading.Barrier(2, timeout=60)
    with pytest.raises(ZeroDivisionError):
        cores.run_in_threads([never.wait, lambda: 1 / 0], never.abort)
