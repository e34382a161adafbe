"""The training of recipes/smollm2_multi30k.sh in transformers, on the same batches in their order.

    python benchmarks/peer/decoder_recipe.py data/smollm2_multi30k

It prints the loss of every five updates in bits, as the recipe does with --log-interval 5, and then
BLEU and chrF.
"""

import math
import sys
from pathlib import Path

import numpy as np
import sacrebleu
import torch
from decoder_loop import make_batch, prompts
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from pipetrain.data.corpora.batching import epoch_order, make_batches

MODEL, SEED, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 1, 32


def recipe_batches(tokenizer, sources: list[str], targets: list[str]) -> list[np.ndarray]:
    sides = prompts(tokenizer, sources), tokenizer(targets)["input_ids"]
    sizes = (np.array(list(map(len, side))) for side in sides)
    keep = np.ones(len(sources), bool)
    batches = make_batches(
        *sizes, keep=keep, max_tokens=None, batch_size=BATCH, multiple=8, seed=SEED
    )
    return [batches[index] for index in epoch_order(len(batches), SEED, 1)]


def train(model, tokenizer, sources: list[str], targets: list[str]) -> None:
    batches = recipe_batches(tokenizer, sources, targets)
    optimizer = torch.optim.AdamW(model.train().parameters(), 3e-4, weight_decay=0, fused=True)
    schedule, nats, tokens = get_linear_schedule_with_warmup(optimizer, 10, len(batches)), 0.0, 0
    for number, lines in enumerate(batches, 1):
        batch = make_batch(tokenizer, [sources[n] for n in lines], [targets[n] for n in lines])
        labels = batch.pop("labels")[:, 1:]
        hidden = model.model(**batch, use_cache=False).last_hidden_state[:, :-1]
        labels, logits = labels[labels >= 0], model.lm_head(hidden[labels >= 0])
        (loss := F.cross_entropy(logits, labels)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        nats, tokens = nats + loss.item() * len(labels), tokens + len(labels)
        if number % 5 == 0:
            print(f"update {number} | loss {nats / tokens / math.log(2):.3f}", flush=True)
            nats, tokens = 0.0, 0


def translate(model, tokenizer, sources: list[str]) -> list[str]:
    translations = []
    for start in range(0, len(sources), BATCH):
        rows = {"input_ids": prompts(tokenizer, sources[start : start + BATCH])}
        batch = tokenizer.pad(rows, padding_side="left", return_tensors="pt")
        ids = model.eval().generate(**batch, do_sample=False, max_new_tokens=48)
        new_ids = ids[:, batch["input_ids"].shape[1] :]
        translations += tokenizer.batch_decode(new_ids, skip_special_tokens=True)
    return translations


def main() -> None:
    def lines(file: str) -> list[str]:
        return Path(sys.argv[1], file).read_text("utf-8").splitlines()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_kernels=False)
    train(model, tokenizer, lines("train.de"), lines("train.en"))
    scored = translate(model, tokenizer, lines("test.de")), [lines("test.en")]
    print(sacrebleu.corpus_bleu(*scored), sacrebleu.corpus_chrf(*scored), sep="\n")


if __name__ == "__main__":
    main()
