"""Translate standard input with the decoder-only model in this folder, as pipetrain would:

    python example.py < source.txt

pipetrain copies this file into each export, and writes the model's prompt and limits to
example.json. It needs no pipetrain. Give it one sentence on each line.
"""

import importlib
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
SPACES = re.compile(r"[^\S\xa0\u2000-\u200a\u202f\u205f\u3000]+")
CUT = "\ud800"  # No UTF-8 text has this character.
Settings = dict[str, Any]
Generate = Callable[[list[int], int], list[int]]
"""Takes a prompt's ids and the most tokens to write, and returns those, with their end token."""


def main() -> None:
    translate = load_translator()
    for raw in sys.stdin.buffer:
        sys.stdout.buffer.write(f"{translate(raw.decode('utf-8-sig'))}\n".encode())


def load_translator() -> Callable[[str], str]:
    """Load the model, and return a function from a sentence to its translation."""
    import transformers

    settings = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER)
    generate = OPENERS[settings["format"]](settings)

    def translate(line: str) -> str:
        if not (line := line.strip()):
            return ""
        answer = search(generate, encode_prompt(line, tokenizer, settings), settings)
        return decode_answer(answer, tokenizer, settings)

    return translate


def write_prompt(line: str, tokenizer: Any, settings: Settings) -> str:
    """Return the instruction with this source, in the model's chat template if it has one."""
    content = settings["before_source"] + line + settings["after_source"]
    if not tokenizer.chat_template:
        return content
    if codes := settings["language_codes"]:  # Such a template writes its own instruction.
        content = [{"type": "text", "text": line, **codes}]
    return tokenizer.apply_chat_template(
        [{"role": "user", "content": content}],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=False,
    )


def encode_prompt(line: str, tokenizer: Any, settings: Settings) -> list[int]:
    """Return the prompt's ids. A control token in the source is cut in two, and so stays text."""
    for token in settings["control_tokens"]:
        line = line.replace(token, token[0] + CUT + token[1:])
    parts = write_prompt(line, tokenizer, settings).split(CUT)
    ids = [index for part in parts for index in tokenizer.encode(part, add_special_tokens=False)]
    if not tokenizer.chat_template and tokenizer.encode("a")[0] == tokenizer.bos_token_id:
        return [tokenizer.bos_token_id, *ids]
    return ids


def search(generate: Generate, prompt: list[int], settings: Settings) -> list[int]:
    """Generate up to this source's length limit, or to a longer one if the model ends there."""
    size, longest = max(0, len(prompt) - settings["template_length"]), settings["longest_output"]
    limit = max(1, int(min(settings["max_len_a"] * size + settings["max_len_b"], longest)))
    answer, longer = generate(prompt, limit), min(3 * size + 10, longest)
    if answer[-1] not in settings["end_ids"] and settings["extends_limit"] and longer > limit:
        again = generate(prompt, longer)
        if again[-1] in settings["end_ids"]:
            return again
    return answer


def decode_answer(ids: list[int], tokenizer: Any, settings: Settings) -> str:
    """Return the answer as one line of text, without a thought and without control tokens."""
    controls = settings["control_tokens"]
    while controls.get("</think>") in ids:
        ids = ids[ids.index(controls["</think>"]) + 1 :]
    if controls.get("<think>") in ids:
        ids = ids[: ids.index(controls["<think>"])]
    skipped = {*controls.values(), *settings["end_ids"]}
    kept = [index for index in ids if index not in skipped]
    return SPACES.sub(" ", tokenizer.decode(kept, clean_up_tokenization_spaces=False)).strip()


def open_transformers(settings: Settings) -> Generate:
    """Load a Hugging Face or PEFT export."""
    import torch
    import transformers

    if settings["format"] == "peft":
        peft = importlib.import_module("peft")
        adapter = peft.PeftConfig.from_pretrained(FOLDER)
        name = FOLDER / "base" if (FOLDER / "base").is_dir() else adapter.base_model_name_or_path
        # Only the eager attention applies Gemma 2's cap on its scores.
        base = transformers.AutoModelForCausalLM.from_pretrained(
            name, revision=adapter.revision, dtype=torch.float32, attn_implementation="eager"
        )
        base.generation_config = transformers.GenerationConfig.from_pretrained(FOLDER)
        model = peft.PeftModel.from_pretrained(base, FOLDER)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER)

    def generate(prompt: list[int], limit: int) -> list[int]:
        ids = torch.tensor([prompt])
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit)
        return output[0, len(prompt) :].tolist()

    return generate


def open_ctranslate2(settings: Settings) -> Generate:
    """Load a CTranslate2 export."""
    generator = importlib.import_module("ctranslate2").Generator(str(FOLDER))
    options = json.loads((FOLDER / "decoding.json").read_bytes())["options"]
    tokens = json.loads((FOLDER / "vocabulary.json").read_bytes())
    bos = json.loads((FOLDER / "config.json").read_bytes())["bos_token"]

    def generate(prompt: list[int], limit: int) -> list[int]:
        start, lengths, skipped = [tokens[index] for index in prompt], {"max_length": limit}, 0
        if options["include_prompt_in_result"]:  # Its lengths then count all but the first token.
            lengths["min_length"] = options["min_length"] + len(prompt) - 1
            lengths["max_length"] += len(prompt) - 1
            skipped = len(prompt) - (start[0] == bos)
        (result,) = generator.generate_batch([start], return_end_token=True, **options | lengths)
        return result.sequences_ids[0][skipped:]

    return generate


OPENERS = {
    "huggingface": open_transformers,
    "peft": open_transformers,
    "ctranslate2": open_ctranslate2,
}

if __name__ == "__main__":
    main()
