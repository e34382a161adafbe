"""Fine-tuning and beam search as a user of transformers writes them. It prints one JSON object.

    python benchmarks/peer/transformers_loop.py train|translate MODEL TEXT PREFIX fp32|bf16 BATCH

TEXT has train.en and train.de, already in batches of BATCH pairs of like length, and test.en.
"""

import json
import random
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

work, name, text, prefix, precision, batch_size = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForSeq2SeqLM.from_pretrained(name)


def lines(file: str, before: str = "") -> list[str]:
    return [before + line for line in Path(text, file).read_text("utf-8").splitlines()]


def train() -> dict:
    sources, targets = lines("train.en", prefix), lines("train.de")
    starts = list(range(0, len(sources), int(batch_size)))
    random.Random(1).shuffle(starts)
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4, weight_decay=0, fused=True)
    tokens, ends = [], []
    for start in starts:
        rows = slice(start, start + int(batch_size))
        batch = tokenizer(
            sources[rows], text_target=targets[rows], padding=True, return_tensors="pt"
        )
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tokens.append(int((batch["labels"] >= 0).sum()))
        ends.append(time.perf_counter())
    return {"speed": sum(tokens[1:]) / (ends[-1] - ends[0])}


def translate() -> dict:
    sources = sorted(lines("test.en", prefix), key=lambda line: len(tokenizer.encode(line)))
    model.to(torch.bfloat16 if precision == "bf16" else torch.float32)
    started = time.perf_counter()
    for start in range(0, len(sources), 32):
        batch = tokenizer(sources[start : start + 32], padding=True, return_tensors="pt")
        ids = model.generate(**batch, num_beams=4, max_new_tokens=100, early_stopping=True)
        tokenizer.batch_decode(ids, skip_special_tokens=True)
    return {"speed": len(sources) / (time.perf_counter() - started)}


print(json.dumps({"train": train, "translate": translate}[work]()))
