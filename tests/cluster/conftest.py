from pathlib import Path


def pytest_ignore_collect(config):
    """Collect these tests only when the command names them, as `make test-cluster` does."""
    here = Path(__file__).resolve().parent
    return None if any(Path(path).resolve().is_relative_to(here) for path in config.args) else True
