from functools import cache

import pytest


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a small random model of some kind. Leave it unchanged."""
    from tests.pretrained.made_up import save_model

    return cache(lambda kind: save_model(kind, tmp_path_factory.mktemp(kind) / "model"))
