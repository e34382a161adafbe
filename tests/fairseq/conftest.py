import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    """As fairseq had. On a busy machine, more threads make these tiny models far slower, too."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield
    torch.set_num_threads(threads)
