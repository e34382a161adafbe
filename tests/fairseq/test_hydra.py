"""Checkpoints with the nested settings of fairseq-hydra-train."""

import json

import pytest
import torch

from pipetrain.errors import UserError
from pipetrain.interop.fairseq.checkpoint import read_fairseq
from tests.fairseq.parity import FIXTURES, evaluate

ENCODER = {"layers": 3, "embed_dim": 12, "ffn_embed_dim": 20, "attention_heads": 3}
DECODER = {"layers": 1, "embed_dim": 16, "ffn_embed_dim": 24, "attention_heads": 2}
NESTED = {
    "_name": "transformer",
    "dropout": 0.0,
    "encoder": ENCODER | {"normalize_before": True, "xformers_att_config": None},
    "decoder": DECODER | {"input_dim": 16, "output_dim": 16},
    "quant_noise": {"pq": 0.0, "pq_block_size": 8},
    "base_layers": 0,
}
FLAT = [f"{side}_{name}" for side in ("encoder", "decoder") for name in ENCODER]


def saved(folder, model):
    state = torch.load(FIXTURES / "unequal_untied.pt", weights_only=False)
    state["cfg"]["model"] = model
    torch.save(state, folder / "hydra.pt")
    return folder / "hydra.pt"


@pytest.mark.parametrize("unused", [None, 4], ids=["none", "the architecture's defaults"])
def test_nested_settings_give_fairseqs_loss_whatever_the_flat_ones_say(unused, tmp_path):
    flat = dict.fromkeys([*FLAT, "decoder_normalize_before"], unused)
    found = evaluate(
        FIXTURES / "separate", "--path", saved(tmp_path, flat | NESTED), "--split", "valid"
    )
    expected = json.loads((FIXTURES / "unequal_untied.json").read_text())["valid"]
    assert found["loss"] == pytest.approx(expected["loss"], abs=1e-5)


def test_one_side_may_be_flat_and_a_name_without_a_side_counts_for_it(tmp_path):
    model = {key: value for key, value in NESTED.items() if key != "decoder"}
    model |= {f"decoder_{name}": value for name, value in DECODER.items()} | {"attention_heads": 4}
    found = read_fairseq(saved(tmp_path, model)).config.model
    assert (found.encoder_attention_heads, found.decoder_attention_heads) == (3, 4)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rotary": True}, "model.rotary=True"),
        ({"decoder": DECODER | {"xformers_att_config": "{}"}}, "decoder_xformers_att_config"),
        ({"decoder": DECODER | {"attention_heads": "${heads}"}}, r"heads='\${heads}'"),
        ({"no_scale_embedding": "false"}, "no_scale_embedding='false'"),
        ({"scale_heads": True}, "--scale-heads"),
    ],
)
def test_a_setting_that_is_not_understood_is_refused_by_name(change, named, tmp_path):
    with pytest.raises(UserError, match=f"hydra.pt .*{named}"):
        read_fairseq(saved(tmp_path, NESTED | change))
