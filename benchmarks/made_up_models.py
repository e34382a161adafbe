"""Hugging Face models with random weights and a published model's shape, and text for them."""

import random
import sys
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

import torch
import transformers

sys.path.append(str(Path(__file__).parents[1]))
from tests.chat_tokenizers import END_OF_TURN, PAD, save_chat_tokenizer
from tests.pretrained.made_up import FAIRSEQ_SPECIALS, KINDS, LETTERS, NLLB_LANGUAGES

NLLB_VOCABULARY = 256_206
LANGUAGES = {"src_lang": "deu_Latn", "tgt_lang": "eng_Latn"}
DECODER_SHAPES = {
    "smollm2-135m": {
        **{"model_type": "llama", "vocab_size": 49_152, "num_hidden_layers": 30},
        **{"hidden_size": 576, "intermediate_size": 1536, "head_dim": 64},
        **{"num_attention_heads": 9, "num_key_value_heads": 3},
    },
    "qwen3-1.7b": {
        **{"model_type": "qwen3", "vocab_size": 151_936, "num_hidden_layers": 28},
        **{"hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128},
        **{"num_attention_heads": 16, "num_key_value_heads": 8},
    },
}


def save_nllb(folder: Path, layers: int, width: int, vocabulary: int = 256) -> Path:
    """Save a model with NLLB's layers and dropouts, and `layers` on each side."""
    return _save("nllb", _nllb_config(layers, width, vocabulary, heads=2), folder)


def save_nllb_600m_outline(folder: Path) -> list[str]:
    """Save NLLB 600M's config and a tokenizer of its size, without weights. Return its words.

    As in NLLB, 8,000 tokens are single characters. Each of the others is a word, and comes after
    the shorter one that BPE makes it from.
    """
    letters = ["\u2581", *ascii_lowercase]
    letters += map(chr, range(0x4E00, 0x4E00 + 8000 - len(letters)))
    count = NLLB_VOCABULARY - len([*FAIRSEQ_SPECIALS, *letters, *NLLB_LANGUAGES, "<mask>"])
    spellings = (word for n in range(1, 5) for word in product(ascii_lowercase, repeat=n))
    words = ["".join(word) for word in islice(spellings, count)]
    tokens = [*FAIRSEQ_SPECIALS, *letters, *(f"\u2581{word}" for word in words)]
    vocab = {token: index for index, token in enumerate(tokens)}
    merges = [(f"\u2581{word[:-1]}", word[-1]) for word in words]
    transformers.NllbTokenizer(vocab, merges).save_pretrained(folder)
    _nllb_config(12, 1024, NLLB_VOCABULARY, heads=16).save_pretrained(folder)
    return words


def save_t5(folder: Path, width: int = 512, vocabulary: int = 32_128) -> Path:
    """Save a model that by default has t5-small's shape."""
    sizes = {"d_model": width, "d_kv": width // 8, "d_ff": 4 * width, "num_heads": 8}
    config = transformers.T5Config(vocab_size=vocabulary, decoder_start_token_id=0, **sizes)
    return _save("t5", config, folder)


def save_decoder(folder: Path, shape: str) -> Path:
    """Save a decoder-only model of one of `DECODER_SHAPES`, in bf16 and with a chat template."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    tokens = {"bos_token_id": None, "eos_token_id": END_OF_TURN, "pad_token_id": PAD}
    fields = {**DECODER_SHAPES[shape], **tokens, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(**fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer = save_chat_tokenizer(folder)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(END_OF_TURN)
    tokenizer.save_pretrained(folder)
    return folder


def chat_pairs(count: int) -> list[tuple[str, str]]:
    """Return pairs with about as many of `save_decoder`'s tokens as Multi30k has of SmolLM2's."""
    rng = random.Random(0)

    def line(mean: float) -> str:  # Each of these words is one token.
        return " ".join(rng.choices("atdEH", k=max(2, round(mean * rng.uniform(0.8, 1.2)))))

    lengths = (rng.gammavariate(8, 3.3) for _ in range(count))
    return [(line(length), line(0.53 * length)) for length in lengths]


def _nllb_config(layers: int, width: int, vocabulary: int, heads: int) -> transformers.M2M100Config:
    sizes = {"layers": layers, "ffn_dim": 4 * width, "attention_heads": heads, "layerdrop": 0.0}
    both = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    return transformers.M2M100Config(
        vocab_size=vocabulary, d_model=width, dropout=0.1, attention_dropout=0.1, **both
    )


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
