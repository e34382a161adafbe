import contextlib
import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetrain.config import parse_value
from pipetrain.errors import UserError
from pipetrain.schema import KEYS, Tag, config_from_dict, fields_with, keys_with, nest

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=4,
)


def test_each_flag_belongs_to_one_key():
    flags = [flag for key in KEYS.values() for flag in key.flags]
    assert len(flags) == len(set(flags))


@pytest.mark.parametrize(
    "tree",
    [
        None,
        [],
        {"model": 3},
        {"models": {"dropout": 0.1}},
        {"model": {"encoder_layers": "6"}},
        {"model": {"encoder_layers": True}},
        {"model": {"encoder_layers": 6.5}},
        {"model": {"encoder_layers": 10**9}},
        {"model": {"encoder_attention_heads": 7}},
        {"model": {"dropout": float("nan")}},
        {"model": {"dropout": None}},
        {"model": {"share_all_embeddings": 1}},
        {"generation": {"lenpen": 10**400}},
        {"optimization": {"update_freq": []}},
        {"optimization": {"adam_betas": [0.9]}},
        {"pipeline": {"balance": "8,8"}},
    ],
    ids=lambda tree: str(tree)[:50],
)
def test_a_damaged_header_is_refused(tree):
    with pytest.raises(UserError):
        config_from_dict(tree)


@settings(max_examples=150)
@given(st.sampled_from(list(KEYS.values())), JSON)
def test_any_value_is_refused_or_survives_a_checkpoint_header(key, value):
    for read in (key.check, lambda raw: parse_value(key, raw)):
        with contextlib.suppress(UserError):
            stored = json.dumps(dataclasses.asdict(config_from_dict(nest({key.name: read(value)}))))
            assert "NaN" not in stored and "Infinity" not in stored
            assert json.loads(stored)[key.section][key.field] == read(value)


@pytest.mark.parametrize("tag", Tag)
def test_a_tag_finds_the_keys_that_declare_it(tag):
    declared = [key for key in KEYS.values() if tag in key.tags]
    assert declared and keys_with(tag) == {key.name for key in declared}
    assert fields_with(tag) == [key.field for key in declared]
    assert keys_with(tag | Tag.PATH) == keys_with(tag) | keys_with(Tag.PATH)


def test_keys_name_only_optimisers_and_schedules_that_exist():
    for key in KEYS.values():
        assert set(key.optimizers) <= set(KEYS["optimization.optimizer"].choices)
        assert set(key.schedules) <= set(KEYS["optimization.lr_scheduler"].choices)
