import pytest

from pipetrain.distilling import teacher


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, so that no test finds another's translations."""
    monkeypatch.setenv("PIPETRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def asked(monkeypatch):
    """The list of all sources that a teacher in this process is asked for."""
    sources, translate = [], teacher._translate_block

    def record(translator, lines, *others):
        sources.extend(lines)
        return translate(translator, lines, *others)

    monkeypatch.setattr(teacher, "_translate_block", record)
    return sources
