"""Translate standard input with the model in this folder, as pipetrain would:

    python example.py < source.txt

pipetrain copies this file into each export, and writes the model's settings to example.json. It
needs no pipetrain. Give it one sentence on each line.

For a fairseq model it only prepares the sources, to be piped into fairseq-interactive.
"""

import importlib
import json
import sys
import unicodedata
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
Settings = dict[str, Any]
Translate = Callable[[str], str]


def main() -> None:
    translate = load_translator()
    for raw in sys.stdin.buffer:
        sys.stdout.buffer.write(f"{translate(raw.decode('utf-8-sig'))}\n".encode())


def load_translator() -> Translate:
    """Load the model, and return a function from a sentence to its translation."""
    settings = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    run_model = OPENERS[settings["format"]](settings)

    def translate(line: str) -> str:
        line = line.strip()
        return line and restore(run_model(prepare(line, settings)), settings)

    return translate


def prepare(line: str, settings: Settings) -> str:
    """Return a source as the model's tokenizer expects it."""
    line = settings["prefix"] + line
    if settings["moses"]:
        tokenizer, _ = moses(settings["source_lang"])
        line = tokenizer.tokenize(line, aggressive_dash_splits=True, return_str=True)
    return settings["tag"] + (line.lower() if settings["lowercase"] else line)


def restore(output: str, settings: Settings) -> str:
    """Return the model's output as plain text."""
    if settings["moses"] and settings["format"] != "fairseq":
        _, detokenizer = moses(settings["target_lang"])
        return detokenizer.detokenize(output.split())
    return " ".join(output.split())


@cache
def moses(lang: str) -> tuple[Any, Any]:
    """Return the Moses tokenizer and detokenizer of a language."""
    import sacremoses

    return sacremoses.MosesTokenizer(lang), sacremoses.MosesDetokenizer(lang)


def open_transformers(settings: Settings) -> Translate:
    """Load a Hugging Face or PEFT export, and return a function that translates a line."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER)
    search = transformers.GenerationConfig.from_pretrained(FOLDER)
    if settings["format"] == "peft":
        peft = importlib.import_module("peft")
        adapter = peft.PeftConfig.from_pretrained(FOLDER)
        name = FOLDER / "base" if (FOLDER / "base").is_dir() else adapter.base_model_name_or_path
        base = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, revision=adapter.revision)
        model = peft.PeftModel.from_pretrained(base.float(), FOLDER)
        base.generation_config = search
    else:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(FOLDER)

    def translate(line: str) -> str:
        batch = tokenizer(line, return_tensors="pt")
        if settings["first_source_id"] is not None:  # A language that the tokenizer cannot add.
            batch["input_ids"][0, 0] = settings["first_source_id"]
        return decode(tokenizer, model.generate(**batch)[0].tolist())

    return translate


def decode(tokenizer: Any, ids: list[int]) -> str:
    """Return ids as text, without the language tokens, which M2M-100's tokenizer may keep."""
    languages = getattr(tokenizer, "lang_code_to_id", {}).values()
    kept = [index for index in ids if index not in languages]
    return str(tokenizer.decode(kept, skip_special_tokens=True))


def open_ctranslate2(settings: Settings) -> Translate:
    """Load a CTranslate2 export, and return a function that translates a line."""
    translator = importlib.import_module("ctranslate2").Translator(str(FOLDER))
    decoding = json.loads((FOLDER / "decoding.json").read_bytes())
    split, join = SUBWORDS[settings["subwords"]](settings)

    def translate(line: str) -> str:
        start = decoding["target_prefix"]
        (result,) = translator.translate_batch([split(line)], [start], **decoding["options"])
        return join(result.hypotheses[0][len(start) :])

    return translate


def open_fairseq(settings: Settings) -> Translate:
    """Return a function that changes nothing, since fairseq-interactive does the translating."""
    return str


# The next four each return a function that splits a line into tokens, and one that joins tokens.


def pretrained_subwords(settings: Settings) -> tuple[Callable, Callable]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER)
    source_tokens, target_tokens = map(read_vocabulary, ("source", "target"))
    target_ids = {token: index for index, token in enumerate(target_tokens)}

    def split(line: str) -> list[str]:
        ids = tokenizer.encode(line)
        if settings["first_source_id"] is not None:
            ids[0] = settings["first_source_id"]
        return [source_tokens[index] for index in ids]

    def join(tokens: list[str]) -> str:
        return decode(tokenizer, [target_ids[token] for token in tokens])

    return split, join


def sentencepiece_subwords(settings: Settings) -> tuple[Callable, Callable]:
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(str(FOLDER / "sentencepiece.model"))
    return lambda line: model.encode(unicodedata.normalize("NFC", line), out_type=str), model.decode


def subword_nmt_subwords(settings: Settings) -> tuple[Callable, Callable]:
    from subword_nmt.apply_bpe import BPE

    with (FOLDER / "bpe.codes").open(encoding="utf-8") as codes:
        merges = BPE(codes)

    def pieces(word: str) -> list[str]:
        return [word] if word in settings["whole_words"] else merges.segment_tokens([word])

    return (
        lambda line: [piece for word in line.split() for piece in pieces(word)],
        lambda tokens: f"{' '.join(tokens)} ".replace("@@ ", ""),
    )


def whole_words(settings: Settings) -> tuple[Callable, Callable]:
    return str.split, " ".join


def read_vocabulary(side: str) -> list[str]:
    """Return CTranslate2's list of the source's or the target's tokens."""
    path = FOLDER / f"{side}_vocabulary.json"
    return json.loads((path if path.exists() else FOLDER / "shared_vocabulary.json").read_bytes())


OPENERS = {
    "huggingface": open_transformers,
    "peft": open_transformers,
    "ctranslate2": open_ctranslate2,
    "fairseq": open_fairseq,
}
SUBWORDS = {
    "pretrained": pretrained_subwords,
    "sentencepiece": sentencepiece_subwords,
    "subword_nmt": subword_nmt_subwords,
    "none": whole_words,
}

if __name__ == "__main__":
    main()
