import threading

import torch

from pipetrain.runtime import cores


def test_work_side_by_side_divides_the_cores_and_keeps_its_threads(monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 6)
    own, both = torch.get_num_threads(), threading.Barrier(2, timeout=10)

    def work(_):
        both.wait()
        return threading.current_thread(), torch.get_num_threads()

    rounds = []
    for _ in range(2):
        with cores.side_by_side(2) as each:
            rounds.append(dict(each(work, range(2))))
    assert list(rounds[0].values()) == [3, 3]
    assert rounds[1] == rounds[0]
    assert torch.get_num_threads() == own
