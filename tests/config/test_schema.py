import contextlib
import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetrain.config import parse
from pipetrain.errors import UserError
from pipetrain.schema import KEYS, from_dict, nest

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
        from_dict(tree)


@settings(max_examples=150)
@given(st.sampled_from(list(KEYS.values())), JSON)
def test_any_value_is_refused_or_survives_a_checkpoint_header(key, value):
    for read in (key.check, lambda raw: parse(key, raw)):
        with contextlib.suppress(UserError):
            stored = json.dumps(dataclasses.asdict(from_dict(nest({key.name: read(value)}))))
            assert "NaN" not in stored and "Infinity" not in stored
            assert json.loads(stored)[key.section][key.field] == read(value)
