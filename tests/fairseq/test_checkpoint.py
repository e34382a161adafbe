"""Reading `.pt` files. That the weights compute what fairseq's do is test_parity.py's job."""

import argparse
import json
import os
import random
import re
import sys
import types
from pathlib import Path

import pytest
import torch

from pipetrain.errors import UserError
from pipetrain.interop.fairseq.checkpoint import read_fairseq
from pipetrain.interop.fairseq.parameter_names import parameter_names
from pipetrain.schema import GenerationConfig, ModelConfig
from tests.tiny import whole

FIXTURES = Path(__file__).parent / "fixtures"


def load(name):
    return torch.load(FIXTURES / f"{name}.pt", weights_only=False)


@pytest.fixture
def reread(tmp_path):
    def save_and_read(state, **options):
        torch.save(state, tmp_path / "edited.pt", **options)
        return read_fairseq(tmp_path / "edited.pt")

    return save_and_read


def assert_same_tensors(found, name):
    expected = read_fairseq(FIXTURES / f"{name}.pt").tensors
    torch.testing.assert_close(whole(found.tensors), whole(expected), rtol=0, atol=0)


def test_settings_and_progress():
    checkpoint = read_fairseq(FIXTURES / "post_norm.pt")
    config = checkpoint.config
    assert config.model == ModelConfig(
        encoder_layers=2,
        encoder_embed_dim=16,
        encoder_ffn_embed_dim=24,
        encoder_attention_heads=2,
        decoder_layers=1,
        decoder_embed_dim=16,
        decoder_ffn_embed_dim=24,
        decoder_attention_heads=2,
        dropout=0.0,
        share_decoder_input_output_embed=True,
    )
    assert config.generation == GenerationConfig(
        beam=4, max_len_a=1.2, max_len_b=3, remove_bpe="@@ ", detok="moses"
    )
    assert (config.data.source_lang, config.data.target_lang) == ("de", "en")
    assert config.optimization.label_smoothing == 0.1
    entries = [(FIXTURES / f"separate/dict.{lang}.txt").read_bytes() for lang in ("de", "en")]
    tables = [checkpoint.tensors.specs[f"model/{s}_embedding.weight"] for s in ("source", "target")]
    assert [table.shape[0] for table in tables] == [4 + text.count(b"\n") for text in entries]
    assert (checkpoint.progress.num_updates, checkpoint.progress.optimizer_steps) == (610, 610)
    assert (
        checkpoint.progress.epoch - 1
    ) * 22 + checkpoint.progress.batches_done == 610  # 22 batches an epoch
    assert (
        checkpoint.progress.best
        == json.loads((FIXTURES / "post_norm.json").read_text())["valid"]["bleu"]
    )
    assert checkpoint.progress.loss_scale is None


@pytest.mark.parametrize(
    ("name", "tables"),
    [
        ("pre_norm_joined", {"source_embedding"}),
        ("post_norm", {"source_embedding", "target_embedding"}),
        ("unequal_untied", {"source_embedding", "target_embedding", "output"}),
        ("pipelined", {"source_embedding", "target_embedding", "output"}),
    ],
)
def test_a_tied_weight_is_stored_once(name, tables):
    tensors = read_fairseq(FIXTURES / f"{name}.pt").tensors.specs
    assert {m[1] for key in tensors if (m := re.fullmatch(r"model/(\w+)\.weight", key))} == tables


def test_every_worker_has_consumed_batches(reread):
    state = load("post_norm")
    state["cfg"]["distributed_training"]["distributed_world_size"] = 4
    done = state["extra_state"]["train_iterator"]["iterations_in_epoch"]
    assert reread(state).progress.batches_done == 4 * done > 0


def test_flat_fp16_moments_are_those_of_a_run_that_kept_them_apart():
    checkpoint = read_fairseq(FIXTURES / "fp16.pt")
    assert (checkpoint.progress.optimizer_steps, checkpoint.progress.loss_scale) == (3, 4.0)
    for moment, expected in json.loads((FIXTURES / "fp16.json").read_text()).items():
        first = checkpoint.tensors.read(f"{moment}/source_embedding.weight")
        last = checkpoint.tensors.read(f"{moment}/decoder.0.feed_forward_norm.bias")
        assert first[4].tolist() == expected["first_parameter_row_4"]
        assert last.tolist() == expected["last"]


def test_half_precision_weights_become_float32(reread):
    state = load("fp16")
    state["model"] = {key: tensor.half() for key, tensor in state["model"].items()}
    assert_same_tensors(reread(state), "fp16")


def test_the_layout_of_old_releases(reread, monkeypatch):
    """Flat `args`, fused projections, numbered norms, pickled meters and torch's first format."""
    state = load("unequal_untied")
    state["args"] = state.pop("cfg")["model"]
    del state["args"].activation_fn, state["args"].activation_dropout
    state["args"].relu_dropout = 0.25
    state["extra_state"]["train_iterator"] = {"epoch": 0, "iterations_in_epoch": 5}

    weights = {}
    for key, tensor in state["model"].items():
        if fused := re.fullmatch(r"(.+self_attn)\.[qkv]_proj\.(\w+)", key):
            parts = [state["model"][f"{fused[1]}.{letter}_proj.{fused[2]}"] for letter in "qkv"]
            weights[f"{fused[1]}.in_proj_{fused[2]}"] = torch.cat(parts)
        elif not re.search("_(weight|bias)$", key):
            if key.startswith("encoder"):
                key = key.replace("self_attn_layer_norm", "layer_norms.0")
                key = key.replace("final_layer_norm", "layer_norms.1")
            weights[key.replace("output_projection.weight", "embed_out")] = tensor
    state["model"] = weights

    meters = types.ModuleType("fairseq.meters")
    meters.AverageMeter = type("AverageMeter", (), {"__module__": meters.__name__})
    meter = meters.AverageMeter()
    meter.count = 3
    state["extra_state"]["train_meters"] = {"loss": meter}
    monkeypatch.setitem(sys.modules, "fairseq", types.ModuleType("fairseq"))
    monkeypatch.setitem(sys.modules, meters.__name__, meters)

    checkpoint = reread(state, _use_new_zipfile_serialization=False)
    assert_same_tensors(checkpoint, "unequal_untied")
    assert checkpoint.config.model.activation_dropout == 0.25
    assert (checkpoint.progress.epoch, checkpoint.progress.batches_done) == (1, 5)


def test_files_from_numpy_1_and_optimisers_that_number_by_address(tmp_path):
    state = load("post_norm")
    optimizer = state["last_optimizer_state"]
    addresses = random.Random(1).sample(range(2**40), len(optimizer["param_groups"][0]["params"]))
    optimizer["state"] = {addresses[number]: each for number, each in optimizer["state"].items()}
    optimizer["param_groups"][0]["params"] = addresses
    path = tmp_path / "old.pt"
    torch.save(state, path, _use_new_zipfile_serialization=False)
    assert re.search(rb"numpy\._?core", path.read_bytes())
    path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    assert_same_tensors(read_fairseq(path), "post_norm")


def test_blocks_numbered_within_each_stage_and_embeddings_in_columns(reread):
    """As torch's own Pipe numbers them, and as --num-embedding-chunks 2 stores them."""
    state = load("pipelined")
    del state["last_optimizer_state"]
    first_blocks = [0, 1, 4, 6]
    weights = {}
    for key, tensor in state["model"].items():
        _, _, stage, block, name = key.split(".", 4)
        prefix = f"model.partitions.{stage}.{int(block) - first_blocks[int(stage)]}"
        if name == "embed_tokens.0.weight":
            for i, columns in enumerate(tensor.chunk(2, dim=1)):
                weights[f"{prefix}.embed_tokens.{i}.weight"] = columns
        else:
            weights[f"{prefix}.{name}"] = tensor
    expected = whole(reread(state).tensors)
    torch.testing.assert_close(
        whole(reread(state | {"model": weights}).tensors), expected, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("name", "task"), [("bart", "denoising"), ("mbart", "multilingual_denoising")]
)
def test_a_pretrained_bart_as_it_was_published(reread, name, task):
    """Flat `args` that lack the later flags, a row for <mask>, and a head for classifying."""
    state = load(name)
    args = state["args"] = state.pop("cfg")["model"]
    state.pop("last_optimizer_state", None)
    del args.layernorm_embedding, args.no_scale_embedding
    del args.max_source_positions, args.max_target_positions
    args.task, weights = task, state["model"]
    del weights["decoder.output_projection.weight"]
    for key in ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"):
        weights[key] = torch.cat([weights[key], weights[key][:1]])
    weights["classification_heads.mnli.dense.bias"] = torch.zeros(3)

    found, expected = reread(state), read_fairseq(FIXTURES / f"{name}.pt")
    model = found.config.model
    assert model == expected.config.model
    assert (model.max_source_positions, model.max_target_positions) == (48, 40)
    torch.testing.assert_close(whole(found.tensors), whole(expected.weights), rtol=0, atol=0)


def test_an_early_decoder_has_no_last_norm(reread):
    state = load("truncating")
    del state["cfg"]["model"].no_decoder_final_norm
    with pytest.raises(UserError, match=r"lacks parameters .* decoder\.layer_norm"):
        reread(state)
    state["model"]["decoder.version"] = torch.tensor([2.0])
    assert reread(state).config == read_fairseq(FIXTURES / "truncating.pt").config


def test_a_rate_that_plateaus_have_lowered(reread):
    state = load("post_norm")
    state["cfg"]["lr_scheduler"] = {"_name": "reduce_lr_on_plateau", "lr": [0.01]}
    state["optimizer_history"][-1]["lr_scheduler_state"] = {"best": 3.5, "last_epoch": 9}
    state["last_optimizer_state"]["param_groups"][0]["lr"] = 0.0025
    progress = reread(state).progress
    assert (progress.plateau_best, progress.plateau_factor) == (3.5, 0.25)


def test_another_optimisers_state_is_left_out(reread, caplog):
    state = load("post_norm")
    state["cfg"]["optimizer"]["_name"] = "adamax"
    checkpoint = reread(state)
    assert {key.split("/")[0] for key in checkpoint.tensors.specs} == {"model"}
    assert checkpoint.progress.optimizer_steps == 0
    assert "left out" in caplog.text


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [
        ("encoder_learned_pos", True, "lacks parameters .* encoder.embed_positions"),
        ("no_token_positional_embeddings", True, "--no-token-positional-embeddings"),
        ("adaptive_softmax_cutoff", "100,200", "--adaptive-softmax-cutoff"),
        ("cross_self_attention", True, "--cross-self-attention"),
        ("activation_fn", "mish", "--activation-fn mish"),
        ("arch", "lstm", "--arch lstm"),
        ("encoder_layers", 2, "has parameters .* encoder.layers.2"),
        ("decoder_layers", 2, "lacks parameters .* decoder.layers.1"),
        ("decoder_ffn_embed_dim", 99, r"fc1.weight of shape \(24, 16\).* \(99, 16\)"),
    ],
)
def test_other_models_are_refused_by_name(reread, setting, value, named):
    state = load("unequal_untied")
    setattr(state["cfg"]["model"], setting, value)
    with pytest.raises(UserError, match=f"edited.pt .*{named}"):
        reread(state)


@pytest.mark.parametrize("task", ["language_modeling", "translation_from_pretrained_bart"])
def test_other_tasks_are_refused_by_name(reread, task):
    state = load("unequal_untied")
    state["cfg"]["task"]["_name"] = task
    with pytest.raises(UserError, match=f"--task {task}"):
        reread(state)


@pytest.mark.parametrize(
    "content",
    [
        torch.zeros(3),
        [1, 2],
        {"weight": torch.zeros(3)},
        {"args": argparse.Namespace(arch="transformer"), "model": None},
    ],
)
def test_other_torch_files_are_refused(reread, content):
    with pytest.raises(UserError, match=r"edited\.pt is a torch file, but not a fairseq"):
        reread(content)


def test_nothing_in_a_file_is_executed(reread, tmp_path, monkeypatch):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    state = load("unequal_untied")
    # fairseq's users often have this set.
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(UserError, match=r"edited\.pt holds an object of type \w+\.mkdir"):
        reread(state | {"extra": MakesAFolder()})
    assert not (tmp_path / "executed").exists()


def test_truncated_and_missing_files_are_refused(tmp_path):
    full = (FIXTURES / "unequal_untied.pt").read_bytes()
    path = tmp_path / "cut.pt"
    with pytest.raises(UserError, match=r"cannot open .*cut\.pt"):
        read_fairseq(path)
    cuts = [0, 3, len(full) - 1, *random.Random(1).sample(range(len(full)), 20)]
    for content in [b"<html>Not found</html>", *(full[:cut] for cut in cuts)]:
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"cut\.pt is truncated"):
            read_fairseq(path)


def test_a_parameter_that_missed_steps_keeps_its_own_count(reread):
    state = load("post_norm")
    keys = list(
        parameter_names(state["model"], read_fairseq(FIXTURES / "post_norm.pt").config.model)
    )
    states = state["last_optimizer_state"]["state"]
    steps = int(states[0]["step"])
    for number, key in enumerate(keys):
        if key.startswith("encoder.layers.1.self_attn."):  # As LayerDrop leaves them.
            states[number]["step"] = steps - 2
    checkpoint = reread(state)
    late = whole(checkpoint.tensors.replace_prefix("first_step/encoder.1.attention.", ""))
    assert late == dict.fromkeys(["qkv.weight", "qkv.bias", "out.weight", "out.bias"], 3)
    assert len(checkpoint.tensors.with_prefix("first_step/").specs) == 4
    assert checkpoint.progress.optimizer_steps == steps
