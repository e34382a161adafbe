from dataclasses import asdict

import pytest

from pipetrain.errors import UserError
from pipetrain.schema import Config, ModelConfig, Origin, config_from_dict
from pipetrain.schema.origin import MODEL_TYPES, HuggingFaceDetails


def test_a_model_is_pipetrains_own_by_default():
    origin = ModelConfig().origin
    assert origin == Origin()
    assert not (origin.is_huggingface or origin.is_custom or origin.is_t5 or origin.model_type)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_origin_survives_storing(model_type):
    details = HuggingFaceDetails(model_type, banned=[3])
    config = Config(model=ModelConfig(pretrained=details.to_json()))
    assert config.model.origin.is_huggingface
    stored = config_from_dict(asdict(config))
    assert stored == config and "origin" not in vars(stored.model)
    assert stored.model.origin.huggingface == details
    assert stored.model.origin.model_type == model_type
    assert stored.model.origin.is_t5 == (model_type in ("t5", "mt5"))


def test_the_origin_follows_a_change_of_the_config():
    model = ModelConfig()
    assert not model.origin.is_custom
    model.factory = "mine:blocks"
    assert model.origin.is_custom and model.origin.factory == "mine:blocks"


@pytest.mark.parametrize("text", ["t5", "[]", '{"type": "gpt2"}', '{"type": "t5", "gated": 1}'])
def test_details_that_pipetrain_did_not_write_are_refused(text):
    with pytest.raises(UserError, match="did not write"):
        config_from_dict({"model": {"pretrained": text}})
