import pytest

from pipetrain.planning.placement import parse_place
from pipetrain.schema import Config
from pipetrain.training import precision
from tests.tiny import model_config


@pytest.mark.parametrize(
    ("units", "width", "bf16", "place", "advice"),
    [
        (True, 512, False, "cpu", "--bf16 would train this model faster"),
        (True, 512, True, "cpu", None),
        (True, 128, False, "cpu", None),
        (True, 128, True, "cpu", "gains little"),
        (False, 512, True, "cpu", "slower than fp32"),
        (False, 512, False, "cpu", None),
        (False, 512, True, "cuda:0", None),
        (False, 512, True, "worker1/cpu", None),
    ],
)
def test_the_log_says_whether_bf16_pays(units, width, bf16, place, advice, monkeypatch):
    said = []
    monkeypatch.setattr(precision, "has_bf16_units", lambda: units)
    for level in ("info", "warning"):
        monkeypatch.setattr(precision.log, level, said.append)
    config = Config(model=model_config(encoder_embed_dim=width, decoder_embed_dim=width))
    config.common.bf16 = bf16
    precision.advise_on_precision(config, [parse_place(place)])
    assert [advice in line for line in said] == [True] * bool(advice)
