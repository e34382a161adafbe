"""Made-up languages, and a model with each kind of subword model."""

import io
import random

import sentencepiece

from tests.chat_tokenizers import save_chat_tokenizer
from tests.decoder_only.test_published import save_pieces
from tests.decoders import save_decoder
from tests.pretrained import made_up

KNOWN = "abcdAB"
ALPHABETS = {"latin": "cdefgh", "cyrillic": "бжзйпЯ", "ethiopic": "ሀለሐመሠረ", "adlam": "𞤢𞤣𞤤𞤥𞤦𞤧"}
DECODERS = {"llama": "LlamaTokenizer", "gemma": "GemmaTokenizer", "fast": "PreTrainedTokenizerFast"}
ENCODER_DECODERS = [
    *("t5", "t5-tasks", "madlad", "bart", "mbart-25", "mbart-50", "nllb", "m2m-100", "m2m-bpe"),
    *("marian", "marian-two"),
]
KINDS = [*ENCODER_DECODERS, *DECODERS, "bytes", "wrapped"]


def language(alphabet, count, seed=0, longest=7):
    """Return lines of five words, from 30 words that depend on the alphabet alone."""
    rng = random.Random(alphabet)
    words = ["".join(rng.choices(alphabet, k=rng.randint(longest - 3, longest))) for _ in range(30)]
    rng = random.Random(seed)
    return [" ".join(rng.choices(words, k=5)) for _ in range(count)]


def known(count, seed=0):
    return language(KNOWN, count, seed, longest=4)


def write_corpus(folder, script="cyrillic"):
    folder.mkdir()
    for seed, (split, count) in enumerate([("train", 40), ("valid", 4)]):
        for lang, lines in (
            ("en", known(count, seed)),
            ("de", language(ALPHABETS[script], count, seed)),
        ):
            (folder / f"{split}.{lang}").write_text("".join(f"{line}\n" for line in lines))
    return folder


def save(kind, folder):
    if kind == "bytes":
        return save_decoder("qwen3", folder, save_chat_tokenizer(folder, "qwen3"))
    if kind == "wrapped":
        return save_decoder("gemma3", folder, save_chat_tokenizer(folder, "gemma"))
    if kind in DECODERS:
        folder.mkdir()
        tokenizer = save_pieces(folder, DECODERS[kind], "dated_chatml", kind == "fast", False)
        untied = {"vocab_size": len(tokenizer), "tie_word_embeddings": kind == "gemma"}
        return save_decoder("llama", folder, tokenizer, untied)
    made_up.save_model("m2m-100" if kind == "m2m-bpe" else kind, folder)
    if kind == "m2m-bpe":  # The published M2M-100 has BPE.
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(made_up.lines(200)),
            model_writer=model,
            model_type="bpe",
            vocab_size=36,
            minloglevel=2,
        )
        (folder / "sentencepiece.bpe.model").write_bytes(model.getvalue())
    return folder
