import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("PIPETRAIN_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def log(caplog):
    caplog.set_level("INFO", logger="pipetrain")
    return caplog
