"""Translating raw text with CTranslate2, from a folder that `pipetrain export` wrote."""

import json
from collections.abc import Callable
from pathlib import Path

from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
from pipetrain.data.tokenizers.subwords import SubwordTokenizer


def open_ctranslate2(
    folder: Path, like: Tokenizer, batch: int, **threads: int
) -> Callable[[list[str]], list[str]]:
    """`like` only says which kind of tokeniser the folder holds."""
    import ctranslate2
    import transformers

    decoding = json.loads((folder / "decoding.json").read_text())
    translator = ctranslate2.Translator(str(folder), **threads)

    def search(rows: list[list[str]]) -> list[list[str]]:
        prefixes = [decoding["target_prefix"]] * len(rows) if decoding["target_prefix"] else None
        found = translator.translate_batch(
            rows, prefixes, max_batch_size=batch, **decoding["options"]
        )
        return [result.hypotheses[0] for result in found]

    def pretrained(sources: list[str]) -> list[str]:
        rows = search([*map(own.convert_ids_to_tokens, own(sources)["input_ids"])])
        return own.batch_decode([*map(own.convert_tokens_to_ids, rows)], skip_special_tokens=True)

    def subwords(sources: list[str]) -> list[str]:
        rows = search([own.segmenter.split(line, own.source_lang) for line in sources])
        return [own.segmenter.join(row, own.target_lang) for row in rows]

    if isinstance(like, PretrainedTokenizer):
        own = transformers.AutoTokenizer.from_pretrained(folder)
        return pretrained
    own = SubwordTokenizer.from_files({path.name: path.read_bytes() for path in folder.iterdir()})
    return subwords
