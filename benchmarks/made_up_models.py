"""Hugging Face models with random weights and a published model's shape, and text for them."""

import random
import sys
from pathlib import Path

import torch
import transformers

sys.path.append(str(Path(__file__).parents[1]))
from tests.pretrained.made_up import KINDS, LETTERS

NLLB_VOCABULARY = 256_206
LANGUAGES = {"src_lang": "deu_Latn", "tgt_lang": "eng_Latn"}


def save_nllb(folder: Path, layers: int, width: int, vocabulary: int = 256) -> Path:
    """Save a model with NLLB's layers and dropouts, and `layers` on each side."""
    sizes = {"layers": layers, "ffn_dim": 4 * width, "attention_heads": 2, "layerdrop": 0.0}
    both = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    config = transformers.M2M100Config(
        vocab_size=vocabulary, d_model=width, dropout=0.1, attention_dropout=0.1, **both
    )
    return _save("nllb", config, folder)


def save_t5(folder: Path, width: int = 512, vocabulary: int = 32_128) -> Path:
    """Save a model that by default has t5-small's shape."""
    sizes = {"d_model": width, "d_kv": width // 8, "d_ff": 4 * width, "num_heads": 8}
    config = transformers.T5Config(vocab_size=vocabulary, decoder_start_token_id=0, **sizes)
    return _save("t5", config, folder)


def _save(kind: str, config: transformers.PretrainedConfig, folder: Path) -> Path:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    make_tokenizer = KINDS[kind][0]
    make_tokenizer(folder).save_pretrained(folder)
    return folder


def write_pairs(folder: Path, count: int, words: list[str] | str = LETTERS) -> Path:
    """Write train.de and train.en, with 9 to 33 words a line. A letter is one token of a model."""
    folder.mkdir()
    for lang in ("de", "en"):
        rng = random.Random(lang)
        lengths = [33, *(rng.randint(9, 33) for _ in range(count - 1))]
        lines = (" ".join(rng.choices(words, k=length)) for length in lengths)
        (folder / f"train.{lang}").write_text("".join(f"{line}\n" for line in lines))
    return folder
