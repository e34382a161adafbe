from contextlib import closing

import pytest
import torch

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.models.layers import products
from tests import tiny


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_either_library_trains_alike(monkeypatch):
    monkeypatch.setattr(products, "_LARGE", 0)
    monkeypatch.setattr(products, "_MANY_ROWS", 0)
    monkeypatch.setattr(products, "_PANEL", 100)
    found = []
    for onednn in (False, True):
        monkeypatch.setattr(products, "_prefers_onednn", lambda onednn=onednn: onednn)
        with closing(StreamsEngine(tiny.make_job(tiny.model_config()))) as engine:
            found.append((tiny.curve(engine, updates=1), tiny.gradients_of(engine)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
