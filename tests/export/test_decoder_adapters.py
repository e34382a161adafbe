"""Other people's PEFT adapters of decoder-only models, and averages of such models."""

import json

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from pipetrain.loading.models import open_model
from tests.command import in_process
from tests.export.decoder_models import (
    LANGS,
    SOURCES,
    fine_tuned,
    our_log_probability,
    pair_ids,
    save_chat_model,
    their_log_probability,
    translate,
)
from tests.export.models import by_example, export

ATTENTION = {"target_modules": ["q_proj", "k_proj", "v_proj"]}
CASES = {
    "as ALMA's": ("llama", {"target_modules": ["down_proj"]}),
    "saved head": ("qwen3", ATTENTION | {"modules_to_save": ["lm_head", "norm"]}),
    "wrapper": ("gemma3", ATTENTION | {"alpha_pattern": {r"language_model\.layers\.1\..*": 20}}),
    "dora": ("mistral", {"target_modules": "all-linear", "use_dora": True}),
    "biases": ("qwen2", ATTENTION | {"bias": "all", "use_rslora": True}),
    "saved embedding": ("llama", ATTENTION | {"modules_to_save": ["embed_tokens"]}),
    "saved tables": ("gemma3", ATTENTION | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "tied copies": (
        "qwen3",
        ATTENTION | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "adapted tables": ("gemma2", {"target_modules": ["embed_tokens", "lm_head", "up_proj"]}),
    "tokens, tied": ("llama", ATTENTION | {"trainable_token_indices": list(range(40, 120))}),
    "tokens, scaled": ("gemma3", ATTENTION | {"trainable_token_indices": list(range(40, 120))}),
    "tokens, untied": ("hunyuan_v1_dense", ATTENTION | {"trainable_token_indices": [1, 4, 80]}),
}
QUICK = ("as ALMA's", "saved head", "wrapper")


def save_adapter(base, folder, rows=None, **settings):
    """Save a random adapter, and return PEFT's model with it."""
    model = tf.AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    model.resize_token_embeddings(rows, mean_resizing=False)
    config = peft.LoraConfig(r=2, lora_alpha=6, task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(model, config).eval()
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=bool(rows) or "auto")
    return model


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in CASES]
)
def test_an_adapter_computes_what_peft_does(name, chat_model, tmp_path):
    kind, settings = CASES[name]
    model = save_adapter(chat_model(kind), tmp_path / "adapter", **settings)
    expected = their_log_probability(model, *pair_ids(chat_model(kind)))
    assert our_log_probability(tmp_path / "adapter", tmp_path) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", ["mistral", "gemma3"])
def test_an_adapter_with_resized_tables_is_a_model_for_every_command(
    kind, chat_model, toy, tmp_path
):
    adapter = tmp_path / "adapter"
    model = save_adapter(chat_model(kind), adapter, 320, **ATTENTION)
    ids = pair_ids(adapter)
    expected = pytest.approx(their_log_probability(model, *ids), rel=1e-5)
    assert our_log_probability(adapter, tmp_path) == expected
    merged = export(adapter, "huggingface", tmp_path / "out", *LANGS)
    assert their_log_probability(tf.AutoModelForCausalLM.from_pretrained(merged), *ids) == expected
    run = fine_tuned(adapter, toy, tmp_path / "run", "--lr", 0)
    assert our_log_probability(run, tmp_path) == expected
    in_process("plan", "--finetune-from-model", adapter, "--cpu", "--sentence-length", 8)


@pytest.mark.slow
def test_a_wrappers_names_of_an_earlier_transformers(chat_model, tmp_path):
    model = save_adapter(chat_model("gemma3"), tmp_path / "adapter", **ATTENTION)
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    old = ("model.model.language_model.", "model.language_model.model.")
    save_file({key.replace(*old): weight for key, weight in load_file(path).items()}, path)
    expected = their_log_probability(model, *pair_ids(chat_model("gemma3")))
    assert our_log_probability(path.parent, tmp_path) == pytest.approx(expected, rel=1e-5)


def test_an_adapter_for_another_task_is_refused(chat_model, tmp_path):
    save_adapter(chat_model("llama"), folder := tmp_path / "adapter", **ATTENTION)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"task_type": "SEQ_CLS"}))
    assert "has CAUSAL_LM" in export(folder, "huggingface", tmp_path / "out", *LANGS, status=2)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("qwen3", ["--lora-rank", 2]), pytest.param("gemma3", [], marks=pytest.mark.slow)],
)
def test_the_mean_of_a_runs_checkpoints(kind, flags, chat_model, toy, tmp_path):
    saving = ["--save-interval-updates", 1, "--keep-interval-updates", 2]
    run = fine_tuned(chat_model(kind), toy, tmp_path / "run", *saving, *flags)
    first, second = sorted(run.glob("checkpoint_*_[12].safetensors"))
    in_process("average", first, second, "--output", mean := tmp_path / "mean.safetensors")
    one, other, found = (
        load_file(export(path, "huggingface", tmp_path / path.stem) / "model.safetensors")
        for path in (first, second, mean)
    )
    assert any(not torch.equal(one[name], other[name]) for name in one)
    torch.testing.assert_close(found, {name: (one[name] + other[name]) / 2 for name in one})
    folder = export(mean, "peft", tmp_path / "adapter") if flags else tmp_path / "mean"
    assert by_example(folder, SOURCES) == translate(mean, SOURCES, tmp_path)
    in_process("plan", "--path", mean, "--pipeline-memory-cap", 8)


def test_models_that_cannot_be_averaged(chat_model, tmp_path):
    def refusal(other):
        arguments = [chat_model("llama"), other, "--output", tmp_path / "mean.safetensors"]
        return in_process("average", *arguments, status=2).stderr

    assert "llama there and qwen3 here" in refusal(chat_model("qwen3"))
    shorter = refusal(save_chat_model("llama", tmp_path / "short", {"num_hidden_layers": 2}))
    assert "--decoder-layers is 3 there and 2 here" in shorter and "encoder" not in shorter
    other_heads = save_chat_model("llama", tmp_path / "heads", {"num_key_value_heads": 3})
    assert "(key value heads)" in refusal(other_heads)
    prompted = export(
        chat_model("llama"), "huggingface", tmp_path / "out", "--prompt", "A {source}"
    )
    assert "has 'A {source}'" in refusal(prompted)
    assert open_model(prompted).tokenizer.prompt == "A {source}"
