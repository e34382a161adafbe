"""A pretrained model's tokenizer, with its added tokens and set to its two languages."""

import json
import tempfile
from pathlib import Path

from pipetrain.data.tokenizers.pretrained import PretrainedTokenizer
from pipetrain.extras import import_extra
from pipetrain.interop.exports.model import as_json, cannot, write_files

_SETTINGS = "tokenizer_config.json"


def tokenizer_files(tokenizer: PretrainedTokenizer) -> dict[str, bytes]:
    """They open without the model's config beside them."""
    library = tokenizer.library
    files = dict(tokenizer.files)
    if tokenizer.added_tokens:
        with tempfile.TemporaryDirectory(prefix="pipetrain-") as folder:
            library.save_pretrained(folder)
            files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    files = {n: c for n, c in files.items() if n not in ("config.json", "generation_config.json")}
    settings = json.loads(files.get(_SETTINGS, "{}")) | {"tokenizer_class": type(library).__name__}
    settings |= zip(("src_lang", "tgt_lang"), tokenizer.language_codes, strict=False)
    if tokenizer.added_languages:
        known = [*map(str, library.extra_special_tokens), *tokenizer.added_languages]
        settings["extra_special_tokens"] = list(dict.fromkeys(known))
    files[_SETTINGS] = as_json(settings)
    if tokenizer.added_languages and not _knows_its_languages(tokenizer, files):
        raise cannot(
            type(library).__name__,
            f"its list of languages is fixed, and lacks {', '.join(tokenizer.added_languages)}",
            "Fine-tune with --lang-codes naming one of its own languages that you do not need.",
        )
    return files


def _knows_its_languages(tokenizer: PretrainedTokenizer, files: dict[str, bytes]) -> bool:
    transformers, vocabulary = import_extra("transformers", "huggingface"), tokenizer.vocabulary
    with tempfile.TemporaryDirectory(prefix="pipetrain-") as folder:
        write_files(Path(folder), files)
        try:
            opened = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            frames = [opened("")["input_ids"], opened(text_target="")["input_ids"]]
        except KeyError:
            return False
    return frames == [side.framed([]).tolist() for side in (vocabulary.source, vocabulary.target)]
