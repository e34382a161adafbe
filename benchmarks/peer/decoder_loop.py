"""Fine-tuning and decoding a decoder-only model as a user of transformers writes them.

    python benchmarks/peer/decoder_loop.py train|translate MODEL TEXT [OPTIONS]

TEXT has train.de and train.en, already in batches of like length, and test.de. It prints one JSON
object. transformers runs without the kernels that it would download from the Hub.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers_loop import make_optimizer, update


def prompts(tokenizer, sources: list[str]) -> list[list[int]]:
    chats = [
        [{"role": "user", "content": f"Translate from German to English:\n{source}"}]
        for source in sources
    ]
    return tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, enable_thinking=False, return_dict=False
    )


def make_batch(tokenizer, sources: list[str], targets: list[str]):
    """Pad each prompt and its target at the end. Only the target's tokens are labels."""
    beginnings, ends = prompts(tokenizer, sources), tokenizer(targets, add_special_tokens=False)
    pairs = zip(beginnings, ends["input_ids"], strict=True)
    rows = [[*prompt, *target, tokenizer.eos_token_id] for prompt, target in pairs]
    batch = tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for labels, prompt in zip(batch["labels"], beginnings, strict=True):
        labels[: len(prompt)] = -100
    return batch


def train(model, tokenizer, sources, targets, args: argparse.Namespace) -> float:
    """Return target tokens a second, without the first update."""
    rows = (slice(start, start + args.batch) for start in range(0, len(sources), args.batch))
    batches = [make_batch(tokenizer, sources[each], targets[each]) for each in rows]
    tokens = [int((batch["labels"] >= 0).sum()) for batch in batches]
    if sorted(tokens) != sorted(args.order):
        sys.exit(f"the batches have {tokens} target tokens, but pipetrain's had {args.order}")
    optimizer, ends = make_optimizer(model.train()), []
    for number, count in enumerate(args.order):
        index = tokens.index(count)
        tokens[index] = None
        update(model, optimizer, batches[index], args.bf16)
        if model.device.type == "cuda" and number in (0, len(batches) - 1):
            torch.cuda.synchronize()
        ends.append(time.perf_counter())
    return sum(args.order[1:]) / (ends[-1] - ends[0])


def translate(model, tokenizer, sources, args: argparse.Namespace) -> float:
    """Return sentences a second, after a few steps that warm the device up."""
    model.to(torch.bfloat16 if args.bf16 else torch.float32)
    search = {"do_sample": False, "num_beams": args.beam, "max_new_tokens": args.max_length}
    warm_up = tokenizer(sources[:1], return_tensors="pt").to(model.device)
    model.generate(**warm_up, max_new_tokens=2, pad_token_id=tokenizer.pad_token_id).tolist()
    started = time.perf_counter()
    rows = sorted(prompts(tokenizer, sources), key=len)
    for start in range(0, len(rows), args.batch):
        unpadded = {"input_ids": rows[start : start + args.batch]}
        batch = tokenizer.pad(unpadded, padding_side="left", return_tensors="pt").to(model.device)
        ids = model.generate(**batch, **search, pad_token_id=tokenizer.pad_token_id)
        tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return len(rows) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("work", choices=["train", "translate"])
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--beam", type=int, default=1)
    parser.add_argument("--max-length", type=int, default=48)
    parser.add_argument("--order", type=int, nargs="+", help="each update's target tokens")
    args = parser.parse_args()

    def lines(file: str) -> list[str]:
        return (args.text / file).read_text("utf-8").splitlines()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, attn_implementation="sdpa", use_kernels=False
    ).to(args.device)
    if args.work == "train":
        speed = train(model, tokenizer, lines("train.de"), lines("train.en"), args)
    else:
        speed = translate(model, tokenizer, lines("test.de"), args)
    print(json.dumps({"speed": speed}))


if __name__ == "__main__":
    main()
