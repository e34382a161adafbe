"""What a command takes from a stored model, and what an earlier release's settings become."""

from dataclasses import asdict

import pytest

from pipetrain.schema import Config, flatten, nest, with_settings
from pipetrain.schema.inheritance import Purpose, inherited_settings
from pipetrain.schema.origin import HuggingFaceDetails
from pipetrain.schema.paths import hide_path
from pipetrain.schema.upgrading import read_stored_config

RESUME, FINETUNE, DECODE, GENERATE = Purpose
MARIAN = with_settings(Config(), {"model.pretrained": HuggingFaceDetails("marian").to_json()})


def purposes_that_inherit(name, stored):
    return {purpose for purpose in Purpose if name in inherited_settings(stored, (), purpose)}


@pytest.mark.parametrize(
    ("name", "from_pipetrain", "added_by_huggingface"),
    [
        ("optimization.lr", {RESUME}, set()),
        ("model.encoder_layers", {RESUME, FINETUNE}, set()),
        ("model.dropout", {RESUME}, {FINETUNE}),
        ("model.max_source_positions", {RESUME}, {FINETUNE}),
        ("model.arch", {RESUME}, set()),
        ("model.lora_rank", {RESUME}, set()),
        ("generation.beam", {RESUME, DECODE}, {FINETUNE, GENERATE}),
        ("generation.use_ema", {RESUME, DECODE}, {GENERATE}),
        ("data.truncate_source", {RESUME, DECODE, GENERATE}, set()),
        ("model.factory", set(), set()),
        ("common.cpu", set(), set()),
        ("checkpoint.save_dir", set(), set()),
        ("checkpoint.reset_optimizer", set(), set()),
    ],
)
def test_which_purposes_inherit_a_key(name, from_pipetrain, added_by_huggingface):
    assert purposes_that_inherit(name, Config()) == from_pipetrain
    assert purposes_that_inherit(name, MARIAN) == from_pipetrain | added_by_huggingface


@pytest.mark.parametrize("purpose", Purpose)
def test_a_key_is_stored_unless_it_is_given(purpose):
    stored = with_settings(MARIAN, {"generation.beam": 7, "generation.lenpen": 0.6})
    settings = inherited_settings(stored, {"generation.beam"}, purpose)
    assert settings["generation.lenpen"] == 0.6 and "generation.beam" not in settings


def test_learned_positions_keep_their_number_in_finetuning():
    stored = with_settings(Config(), {"model.decoder_learned_pos": True})
    assert FINETUNE in purposes_that_inherit("model.max_target_positions", stored)


def test_the_stand_in_for_a_path_is_not_inherited():
    stored = with_settings(Config(), {"data.path": hide_path("/home/me/text")})
    assert not purposes_that_inherit("data.path", stored)


def test_a_run_from_before_the_averages_warm_up_goes_on_without_it():
    today = with_settings(Config(), {"generation.use_ema": True})
    assert read_stored_config(asdict(today)) == today and today.optimization.ema_warmup
    earlier = flatten(asdict(today))
    del earlier["optimization.ema_warmup"]
    assert not read_stored_config(nest(earlier)).optimization.ema_warmup
