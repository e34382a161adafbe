"""Small random decoder-only models with chat templates, and runs that fine-tune them."""

import json

import torch
from safetensors.torch import load_file, save_file

from pipetrain.loading.models import open_model
from tests.chat_tokenizers import END_OF_TURN, EOS, save_chat_tokenizer
from tests.command import in_process
from tests.decoders import save_decoder
from tests.export import models
from tests.export.models import PAIRS

STYLES = {
    **{"llama": "llama", "mistral": "mistral", "qwen2": "chatml", "qwen3": "qwen3"},
    **{"gemma2": "bare", "gemma3_text": "gemma", "gemma3": "translategemma"},
    "hunyuan_v1_dense": "hunyuan",
}
LANGS = ["-s", "de", "-t", "en"]
SOURCES = [source for source, _ in PAIRS[:6]]
SEARCH = ["--beam", 1, "--max-len-a", 0.2, "--max-len-b", 7]


def save_chat_model(kind, folder, changes=None):
    tokenizer = save_chat_tokenizer(folder, STYLES[kind])
    search = {"eos_token_id": [EOS, END_OF_TURN], "do_sample": True, "temperature": 0.6}
    save_decoder(kind, folder, tokenizer, changes, search)
    # With its scaled and tied embedding, Gemma would only repeat a token.
    if kind.startswith("gemma"):
        weights = load_file(folder / "model.safetensors")
        next(weight for name, weight in weights.items() if "embed_tokens" in name).mul_(0.2)
        save_file(weights, folder / "model.safetensors")
    return folder


def fine_tuned(base, toy, folder, *flags):
    quick = ["--cpu", "--max-update", 2, "--lr", 0.004, "--batch-size", 4, "--disable-validation"]
    where = ["--finetune-from-model", base, "--save-dir", folder]
    in_process("train", toy, *LANGS, *SEARCH, *quick, *where, *flags)
    return folder


def translate(*arguments):
    """A random model may write the same for every source, which would hide a wrong prompt."""
    lines = models.translate(*arguments)
    assert len(set(lines)) > 1
    return lines


def pair_ids(model):
    """Return the ids of a prompt and of its target, as pipetrain makes them."""
    tokenizer = open_model(model, with_weights=False).tokenizer.with_languages("de", "en")
    source, target = PAIRS[0]
    return tokenizer.encode_source(source).tolist(), tokenizer.encode_target(target).tolist()


def our_log_probability(model, folder, *flags):
    """Of the first pair, by `pipetrain score`."""
    for name, line in zip(("source", "target"), PAIRS[0], strict=True):
        (folder / name).write_text(f"{line}\n")
    files = ["--input", folder / "source", "--reference", folder / "target"]
    done = in_process("score", "--path", model, "--cpu", *LANGS, *files, *flags)
    return json.loads(done.stdout)["logprob"]


@torch.no_grad()
def their_log_probability(model, prompt, target):
    """By a model of transformers or of PEFT."""
    logits = model(input_ids=torch.tensor([prompt + target[:-1]])).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(1)[range(len(target)), target].sum().item()
