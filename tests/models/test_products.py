from contextlib import closing

import pytest
import torch

from pipetrain.backends.streams.engine import StreamsEngine
from pipetrain.models.layers import products
from tests import tiny


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_every_library_trains_alike(monkeypatch):
    monkeypatch.setattr(products, "_LARGE", 0)
    monkeypatch.setattr(products, "_WORTH_A_KERNEL", 0)
    found = []
    for amd, onednn in [(False, False), (True, False), (True, True)]:
        monkeypatch.setattr(products, "_is_amd", lambda amd=amd: amd)
        monkeypatch.setattr(products, "_onednn_is_fast", lambda onednn=onednn: onednn)
        with closing(StreamsEngine(tiny.make_job(tiny.model_config()))) as engine:
            found.append((tiny.curve(engine, updates=1), tiny.gradients_of(engine)))
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=1e-4, atol=1e-5)
