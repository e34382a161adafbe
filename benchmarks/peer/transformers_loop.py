"""Fine-tuning and beam search as a user of transformers writes them. It prints one JSON object.

    python benchmarks/peer/transformers_loop.py WORK MODEL TEXT PREFIX fp32|bf16 BATCH [DEVICE]

WORK is train or translate. TEXT has train.en and train.de, already in batches of BATCH pairs of
like length, and test.en.
"""

import json
import random
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer


def make_batch(tokenizer, sources: list[str], targets: list[str]):
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return batch


def make_optimizer(model) -> torch.optim.Optimizer:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.optim.AdamW(trained, 1e-4, weight_decay=0, fused=True)


def accumulate(model, batch, bf16: bool) -> None:
    inputs = {name: tensor.to(model.device) for name, tensor in batch.items()}
    with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
        loss = model(**inputs, use_cache=False).loss
    loss.backward()


def update(model, optimizer, batch, bf16: bool) -> None:
    accumulate(model, batch, bf16)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def train(model, tokenizer, sources, targets, bf16: bool, batch_size: int) -> float:
    """Return target tokens a second, without the first update."""
    starts = list(range(0, len(sources), batch_size))
    random.Random(1).shuffle(starts)
    optimizer = make_optimizer(model.train())
    tokens, ends = [], []
    for start in starts:
        rows = slice(start, start + batch_size)
        batch = make_batch(tokenizer, sources[rows], targets[rows])
        update(model, optimizer, batch, bf16)
        if model.device.type == "cuda" and start in (starts[0], starts[-1]):
            torch.cuda.synchronize()
        tokens.append(int((batch["labels"] >= 0).sum()))
        ends.append(time.perf_counter())
    return sum(tokens[1:]) / (ends[-1] - ends[0])


def translate(model, tokenizer, sources, bf16: bool) -> float:
    """Return sentences a second."""
    sources = sorted(sources, key=lambda line: len(tokenizer.encode(line)))
    model.to(torch.bfloat16 if bf16 else torch.float32)
    started = time.perf_counter()
    for start in range(0, len(sources), 32):
        batch = tokenizer(sources[start : start + 32], padding=True, return_tensors="pt")
        batch = batch.to(model.device)
        ids = model.generate(**batch, num_beams=4, max_new_tokens=100, early_stopping=True)
        tokenizer.batch_decode(ids, skip_special_tokens=True)
    return len(sources) / (time.perf_counter() - started)


def main(work, name, text, prefix, precision, batch_size, device="cpu") -> None:
    def lines(file: str, before: str = "") -> list[str]:
        return [before + line for line in Path(text, file).read_text("utf-8").splitlines()]

    tokenizer, bf16 = AutoTokenizer.from_pretrained(name), precision == "bf16"
    model = AutoModelForSeq2SeqLM.from_pretrained(name).to(device)
    if work == "train":
        pairs = lines("train.en", prefix), lines("train.de")
        speed = train(model, tokenizer, *pairs, bf16, int(batch_size))
    else:
        speed = translate(model, tokenizer, lines("test.en", prefix), bf16)
    print(json.dumps({"speed": speed}))


if __name__ == "__main__":
    main(*sys.argv[1:])
