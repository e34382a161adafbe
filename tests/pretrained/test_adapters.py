"""LoRA adapters that PEFT itself saved, as models. PEFT says what they compute."""

import json
import shutil

import peft
import pytest
import torch

from pipetrain.loading.models import model_files
from tests.command import in_process
from tests.pretrained.made_up import Original, lines

LANGS = ["-s", "de", "-t", "en"]
SOURCES, TARGETS = lines(3), lines(3, seed=1)
T5, BART = {"target_modules": ["q", "v", "wo"]}, {"target_modules": ["q_proj", "v_proj", "fc1"]}
CASES = {
    "plain": ("t5", T5),
    "rslora": ("nllb", BART | {"use_rslora": True}),
    "patterns": (
        "bart",
        BART | {"rank_pattern": {"fc1": 5}, "alpha_pattern": {r"layers\.1\..*": 1, "q_proj": 20}},
    ),
    "dora": ("flan-t5", {"target_modules": "all-linear", "use_dora": True}),
    "biases": ("marian", BART | {"bias": "all", "lora_bias": True}),
    "saved modules": ("bart", BART | {"modules_to_save": ["lm_head", "final_layer_norm"]}),
    "saved embeddings": ("t5", T5 | {"modules_to_save": ["shared", "decoder.embed_tokens"]}),
    "tied copies": ("nllb", BART | {"modules_to_save": ["shared"], "ensure_weight_tying": True}),
    "adapted tables": ("nllb", {"target_modules": ["embed_tokens", "lm_head", "shared"]}),
    "tokens": ("bart", BART | {"trainable_token_indices": [9, 5, 25]}),
    "tokens, untied": ("flan-t5", T5 | {"trainable_token_indices": [9, 5]}),
    "tokens, mT5": ("mt5", T5 | {"trainable_token_indices": [9, 5]}),
    "tokens by module": ("t5", T5 | {"trainable_token_indices": {"lm_head": [4, 7]}}),
}


def save_adapter(original, folder, **settings):
    """Gives `original` a random adapter, and saves that."""
    config = peft.LoraConfig(r=2, lora_alpha=6, task_type="SEQ_2_SEQ_LM", **settings)
    original.model = peft.get_peft_model(original.model, config).eval()
    torch.manual_seed(0)
    for weight in original.model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    original.model.save_pretrained(folder)
    return folder


def loss(model, folder, targets=TARGETS, status=0):
    """By `pipetrain score`: summed, in nats."""
    for name, text in ("sources", SOURCES), ("targets", targets):
        (folder / name).write_text("".join(f"{line}\n" for line in text))
    files = ["--input", folder / "sources", "--reference", folder / "targets"]
    done = in_process("score", "--path", model, "--cpu", *LANGS, *files, status=status)
    return (
        done.stderr if status else -sum(json.loads(x)["logprob"] for x in done.stdout.splitlines())
    )


def change_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", CASES)
def test_an_adapter_computes_what_peft_does(name, saved, tmp_path):
    kind, settings = CASES[name]
    original = Original(kind, saved(kind))
    before = original.loss(SOURCES, TARGETS).item()
    adapter = save_adapter(original, tmp_path / "adapter", **settings)
    expected = original.loss(SOURCES, TARGETS).item()
    assert loss(adapter, tmp_path) == pytest.approx(expected, rel=1e-4) != before


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("bart", BART), ("t5", T5 | {"modules_to_save": ["lm_head"]}), ("nllb", BART)],
)
def test_a_tokenizer_beside_the_adapter_and_resized_tables(kind, settings, saved, tmp_path):
    original = Original(kind, saved(kind))
    original.tokenizer.add_tokens(["<a>"] if kind == "t5" else ["<a>", "<b>", "<c>", "<d>", "<e>"])
    size = len(original.tokenizer)  # T5's tables shrink.
    original.model.resize_token_embeddings(size, mean_resizing=False)
    if kind == "nllb":
        settings = settings | {"trainable_token_indices": list(range(size - 5, size))}
    adapter = save_adapter(original, tmp_path / "adapter", **settings)
    original.tokenizer.save_pretrained(adapter)
    targets = [f"{line} <a>" for line in TARGETS]
    expected = original.loss(SOURCES, targets).item()
    assert loss(adapter, tmp_path, targets) == pytest.approx(expected, rel=1e-4)


def test_an_adapter_is_a_model_for_every_command(saved, toy, tmp_path):
    original = Original("bart", saved("bart"))
    adapter = save_adapter(original, tmp_path / "adapter", **CASES["saved modules"][1])
    expected = pytest.approx(original.loss(SOURCES, TARGETS).item(), rel=1e-4)

    in_process("export", "--path", adapter, "--format", "huggingface", "--output", tmp_path / "out")
    assert Original("bart", tmp_path / "out").loss(SOURCES, TARGETS).item() == expected
    start = ["--finetune-from-model", adapter, "--cpu", "--add-tokens", "none"]
    still = ["--lr", 0, "--max-update", 1, "--disable-validation", "--save-dir", tmp_path / "run"]
    in_process("train", toy, *LANGS, *start, *still)
    assert loss(tmp_path / "run", tmp_path) == expected
    in_process("plan", *start[:3], "--sentence-length", 8)
    assert saved("bart") / "model.safetensors" in model_files(adapter)

    # Beside a whole model, it adapts that one.
    shutil.copytree(saved("bart"), adapter, dirs_exist_ok=True)
    change_config(adapter, base_model_name_or_path="/nowhere")
    assert loss(adapter, tmp_path) == expected


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"peft_type": "IA3"}, "of the type IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = pissa"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"a_later_invention": True}, "a_later_invention"),
        ({"base_model_name_or_path": "/nowhere"}, "Correct base_model_name_or_path"),
        ({"base_model_name_or_path": "bart"}, "does not fit"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, said, saved, tmp_path, monkeypatch):
    adapter = save_adapter(Original("t5", saved("t5")), tmp_path / "adapter", **T5)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bart").symlink_to(saved("bart"))
    change_config(adapter, **changes)
    assert said in loss(adapter, tmp_path, status=2)
