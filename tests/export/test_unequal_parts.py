"""Stacked matrices whose parts differ in size, against the same work on separate matrices."""

import json
import shutil
from functools import partial

import ctranslate2
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from pipetrain.checkpoints.format import Checkpoint, write_into
from pipetrain.checkpoints.progress import Progress
from pipetrain.errors import UserError
from pipetrain.interop.fairseq.checkpoint import read_fairseq
from pipetrain.interop.fairseq.parameter_names import parameter_names
from pipetrain.loading.models import open_model
from pipetrain.models.families import FAMILIES
from pipetrain.models.layers.linear import Linear
from pipetrain.models.pretrained import T5Family
from pipetrain.models.task import Task
from pipetrain.models.transformer import TransformerFamily
from pipetrain.models.tuned_weights import add_adapters, merge_adapters
from pipetrain.runtime.tensors import TensorSource
from tests.export.models import SCORED, both, export, log_probability, save_own, subwords
from tests.fairseq.test_checkpoint import FIXTURES, load
from tests.tiny import whole

T5_ATTENTION = "encoder.block.1.layer.0.SelfAttention"
T5_QKV = "model/encoder.1.attention.qkv"
T5_ROWS = {"q": 21, "k": 7, "v": 7}


def grouped(base, heads):
    """Return a family like `base` with so many key-value heads. Only its weights are of use."""

    def build(block, stack):
        module = block.build()
        for layer in list(module.modules()):
            for name, linear in list(layer.named_children()):
                if isinstance(linear, Linear) and "k" in linear.parts:
                    parts = linear.parts | dict.fromkeys("kv", heads * stack.head_dim)
                    setattr(layer, name, Linear(stack, linear.weight.shape[1], parts))
        return module

    class Grouped(base):
        def blocks(self, objective):
            stacks = {False: self.stack("encoder"), True: self.stack("decoder")}
            return [
                block._replace(module=partial(build, block, stacks[block.per_token]))
                for block in super().blocks(objective)
            ]

    return Grouped


def save_tensors(path, like, tensors):
    source = TensorSource.of(tensors)
    write_into(path, Checkpoint(like.config, like.tokenizer, Progress(), source))
    return path


def test_fairseqs_weights_and_adam_moments(tmp_path, monkeypatch):
    state, path = load("post_norm"), FIXTURES / "post_norm.pt"
    keys = list(parameter_names(state["model"], read_fairseq(path).config.model))
    moments = {key: state["last_optimizer_state"]["state"].get(n) for n, key in enumerate(keys)}
    for key in keys:
        if ".k_proj." in key or ".v_proj." in key:
            state["model"][key] = state["model"][key][:8]
            moments[key].update(
                {name: moments[key][name][:8] for name in ("exp_avg", "exp_avg_sq")}
            )
    torch.save(state, tmp_path / "grouped.pt")
    monkeypatch.setitem(FAMILIES, "transformer", grouped(TransformerFamily, 1))

    tensors = read_fairseq(tmp_path / "grouped.pt").tensors
    for ours, theirs, letters in [
        ("attention.qkv", "self_attn", "qkv"),
        ("cross_attention.key_value", "encoder_attn", "kv"),
    ]:
        for kind in ("weight", "bias"):
            parts = [f"decoder.layers.0.{theirs}.{letter}_proj.{kind}" for letter in letters]
            name = f"decoder.0.{ours}.{kind}"
            assert tensors.read(f"model/{name}").equal(torch.cat([*map(state["model"].get, parts)]))
            for moment in ("exp_avg", "exp_avg_sq"):
                expected = torch.cat([moments[part][moment] for part in parts])
                assert tensors.read(f"{moment}/{name}").equal(expected)
    with pytest.raises(UserError, match=r"k_proj.weight of shape \(16, 16\).* for \(8, 16\)"):
        read_fairseq(path)


@pytest.mark.parametrize("heads", [1, 2])
def test_ctranslate2_scores_as_a_model_with_repeated_heads(heads, tmp_path, monkeypatch):
    tokenizer = subwords("none")
    full = open_model(save_own(tmp_path / "full.safetensors", tokenizer, both(attention_heads=4)))
    repeated, shared = whole(full.tensors), whole(full.tensors)
    for key, tensor in shared.items():
        if ".qkv." in key or ".key_value." in key:
            *queries, keys, values = tensor.split(12)
            kept = [part.unflatten(0, (4, 3))[:heads] for part in (keys, values)]
            shared[key] = torch.cat([*queries, *(part.flatten(0, 1) for part in kept)])
            copies = (part.repeat_interleave(4 // heads, 0).flatten(0, 1) for part in kept)
            repeated[key] = torch.cat([*queries, *copies])
    expected = log_probability(save_tensors(tmp_path / "a.safetensors", full, repeated), tmp_path)

    monkeypatch.setitem(FAMILIES, "transformer", grouped(TransformerFamily, heads))
    path = save_tensors(tmp_path / "grouped.safetensors", full, shared)
    translator = ctranslate2.Translator(str(export(path, "ctranslate2", tmp_path / "out")))
    (scores,) = translator.score_batch(*([line.split()] for line in SCORED[0]))
    assert sum(scores.log_probs) == pytest.approx(expected, rel=1e-5)
    for tool in ("fairseq", "huggingface"):
        assert "grouped-query attention" in export(path, tool, tmp_path / tool, status=2)


@pytest.fixture
def grouped_t5(saved, tmp_path, monkeypatch):
    """Return the folder of a T5 with three query heads and one key-value head."""
    folder = shutil.copytree(saved("t5"), tmp_path / "t5")
    state = load_file(folder / "model.safetensors")
    state |= {k: t[:7].clone() for k, t in state.items() if k.endswith((".k.weight", ".v.weight"))}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    monkeypatch.setitem(FAMILIES, "t5", grouped(T5Family, 1))
    return folder


def merged_separately(folder, factors, scale):
    """Return the stacked q, k and v of one layer, each with its own (down, up) added, if any."""
    state = load_file(folder / "model.safetensors")
    parts = {letter: state[f"{T5_ATTENTION}.{letter}.weight"] for letter in "qkv"}
    parts |= {letter: parts[letter] + scale * up @ down for letter, (down, up) in factors.items()}
    return torch.cat(list(parts.values()))


def random_factors(letters, rank=2):
    torch.manual_seed(0)
    return {
        letter: (torch.randn(rank, 15), torch.randn(T5_ROWS[letter], rank)) for letter in letters
    }


def as_peft_tensors(factors):
    return {
        f"base_model.model.{T5_ATTENTION}.{letter}.lora_{name}.weight": tensor
        for letter, pair in factors.items()
        for name, tensor in zip("AB", pair, strict=True)
    }


def test_a_pretrained_model_is_read_and_written_part_by_part(grouped_t5, tmp_path):
    expected = merged_separately(grouped_t5, {}, 0)
    assert open_model(grouped_t5).tensors.read(f"{T5_QKV}.weight").equal(expected)
    folder = export(grouped_t5, "huggingface", tmp_path / "out")
    written, original = (load_file(f / "model.safetensors") for f in (folder, grouped_t5))
    assert_close(written, original, rtol=0, atol=0)


@pytest.mark.parametrize("letters", ["qkv", "qv", "kv"])
def test_adapters_are_merged_and_exported_part_by_part(letters, grouped_t5, tmp_path):
    base, factors = open_model(grouped_t5), random_factors(letters)
    config = base.config.model
    config.lora_rank, config.lora_alpha, config.lora_targets = 2, 6.0, [*letters]
    family = Task(base.config, base.tokenizer).family
    tensors = whole(add_adapters(base.weights, family))
    for name, parts in zip(("down", "up"), zip(*factors.values(), strict=True), strict=True):
        assert tensors[f"{T5_QKV}.lora.{name}"].shape == torch.cat(parts).shape
        tensors[f"{T5_QKV}.lora.{name}"] = torch.cat(parts)
    weights = merge_adapters(TensorSource.of(tensors), family)
    assert_close(weights.read(f"{T5_QKV}.weight"), merged_separately(grouped_t5, factors, 3))

    folder = export(
        save_tensors(tmp_path / "run.safetensors", base, tensors), "peft", tmp_path / "out"
    )
    exported = load_file(folder / "adapter_model.safetensors")
    of_layer = {key: tensor for key, tensor in exported.items() if T5_ATTENTION in key}
    assert_close(of_layer, as_peft_tensors(factors), rtol=0, atol=0)


def test_a_peft_adapter_is_merged_part_by_part(grouped_t5, tmp_path):
    factors, config = random_factors("qv"), {"peft_type": "LORA", "r": 2, "lora_alpha": 6}
    (adapter := tmp_path / "adapter").mkdir()
    config["base_model_name_or_path"] = str(grouped_t5)
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    save_file(as_peft_tensors(factors), adapter / "adapter_model.safetensors")
    weight = open_model(adapter).tensors.read(f"{T5_QKV}.weight")
    assert_close(weight, merged_separately(grouped_t5, factors, 3))
