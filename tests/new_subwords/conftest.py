from functools import cache

import pytest


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a small random model with some kind of tokenizer. Leave it unchanged."""
    from tests.new_subwords.made_up import save

    return cache(lambda kind: save(kind, tmp_path_factory.mktemp(kind) / "model"))
