from functools import cache

import pytest
import torch


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a small random pretrained model of some kind. Leave it unchanged."""
    from tests.pretrained.made_up import save_model

    return cache(lambda kind: save_model(kind, tmp_path_factory.mktemp(kind) / "model"))


@pytest.fixture(autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """Gives the folder of a small random decoder-only model of some kind. Leave it unchanged."""
    from tests.export.decoder_models import save_chat_model

    return cache(lambda kind: save_chat_model(kind, tmp_path_factory.mktemp(kind) / "model"))
