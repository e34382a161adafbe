"""Small random models of our own, and translating with the tools that they are exported to."""

import io
import json
import math
import runpy
from collections import Counter
from functools import cache
from unittest import mock

import ctranslate2
import sentencepiece
import torch
import transformers as tf
from subword_nmt.learn_bpe import learn_bpe

from pipetrain.checkpoints.format import Checkpoint, write_into
from pipetrain.checkpoints.progress import Progress
from pipetrain.data.datasets.synthetic import generate
from pipetrain.data.tokenizers.dictionary import Dictionary
from pipetrain.data.tokenizers.pieces import sentencepiece_dictionary
from pipetrain.data.tokenizers.segmenter import Segmenter
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.loading.models import open_model
from pipetrain.models.transformer import TransformerFamily
from pipetrain.runtime.tensors import TensorSource
from pipetrain.schema import Config, GenerationConfig, ModelConfig
from tests.command import in_process
from tests.data.corpora import write_corpus

PAIRS = generate(60, seed=3)
SOURCES = [source for source, _ in PAIRS[:8]]
SCORED = PAIRS[:1]


def both(**options):
    return {f"{side}_{key}": v for side in ("encoder", "decoder") for key, v in options.items()}


SIZES = both(embed_dim=12) | {
    **{"encoder_layers": 2, "encoder_ffn_embed_dim": 13, "encoder_attention_heads": 3},
    **{"decoder_layers": 1, "decoder_ffn_embed_dim": 17, "decoder_attention_heads": 2},
    **{"max_source_positions": 150, "max_target_positions": 70},
}
PRE_NORM, LEARNED = both(normalize_before=True), both(learned_pos=True)
TIED, DECODER_TIED = {"share_all_embeddings": True}, {"share_decoder_input_output_embed": True}
BART = LEARNED | {"layernorm_embedding": True, "no_scale_embedding": True, "activation_fn": "gelu"}

# The type that transformers gives it, its subwords and its options.
OWN = {
    "plain": ("fsmt", "sentencepiece", TIED | {"decoder_layers": 2}),
    "two dictionaries": ("fsmt", "subword_nmt", DECODER_TIED),
    "learned": ("fsmt", "none", LEARNED | {"activation_fn": "gelu_accurate"}),
    "pre-norm": ("m2m_100", "sentencepiece", PRE_NORM | TIED),
    "pre-norm, two dictionaries": ("m2m_100", "none", PRE_NORM | DECODER_TIED),
    "pre-norm, learned": ("blenderbot", "sentencepiece", PRE_NORM | {"encoder_learned_pos": True}),
    "bart": ("bart", "sentencepiece", BART | TIED),
    "mbart, sinusoids": ("mbart", "subword_nmt", PRE_NORM | {"layernorm_embedding": True}),
}
# No class of transformers has these.
UNUSUAL = {
    "different widths": {"decoder_embed_dim": 8, "activation_fn": "tanh"},
    "pre-norm on one side": {"decoder_normalize_before": True},
    "--no-decoder-final-norm": PRE_NORM | {"no_decoder_final_norm": True},
}


@cache
def subwords(bpe):
    """sentencepiece has one dictionary for both languages, and the others have two."""
    text = [line for pair in PAIRS for line in pair]
    if bpe == "sentencepiece":
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(text),
            model_writer=model,
            model_type="bpe",
            vocab_size=150,
            normalization_rule_name="identity",
            **{"bos_id": 0, "pad_id": 1, "eos_id": 2, "unk_id": 3, "minloglevel": 2},
        )
        dictionary = sentencepiece_dictionary(model.getvalue())
        return SubwordTokenizer("de", "en", *[dictionary] * 2, Segmenter(bpe, model.getvalue()))
    codes = io.StringIO()
    if bpe == "subword_nmt":
        learn_bpe(io.StringIO("\n".join(text)), codes, 120)
    segmenter = Segmenter(bpe, codes.getvalue().encode())
    counts = (
        Counter(symbol for line in side for symbol in segmenter.split(line, ""))
        for side in zip(*PAIRS, strict=True)
    )
    return SubwordTokenizer("de", "en", *map(Dictionary.from_counts, counts), segmenter)


def save_own(path, tokenizer, options):
    """Weights are large enough that a wrong position or norm changes the output."""
    config = Config(model=ModelConfig(**SIZES | options), generation=GenerationConfig(max_len_b=9))
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, spec in TransformerFamily(config.model, tokenizer.vocabulary).outline().items():
        mean = 1 if name.endswith("norm.weight") else 0
        weights[f"model/{name}"] = torch.empty(spec.shape).normal_(
            mean, 0.1 if "embedding" in name else 0.5, generator=generator
        )
    write_into(path, Checkpoint(config, tokenizer, Progress(), TensorSource.of(weights)))
    return path


def export(model, kind, output, *flags, status=0):
    arguments = ["--path", model, "--format", kind, "--output", output, *flags]
    done = in_process("export", *arguments, status=status)
    return done.stderr if status else output


def translate(model, sources, folder, *flags):
    (folder / "sources").write_text("".join(f"{line}\n" for line in sources))
    arguments = ["--cpu", "--path", model, "--input", folder / "sources", *flags]
    return in_process("translate", *arguments).stdout.splitlines()


def tidy(lines):
    """transformers leaves the unknown token out."""
    return [" ".join(line.replace("<unk>", "").split()) for line in lines]


def log_probability(model, folder):
    """Of `SCORED`, in nats."""
    corpus = write_corpus(folder / "corpus", test=SCORED)
    flags = ["--cpu", "--json", "--beam", 1, "--max-len-b", 1]
    bits = json.loads(in_process("evaluate", corpus, "--path", model, *flags).stdout)["nll_loss"]
    tokenizer = open_model(model).tokenizer
    return -bits * math.log(2) * sum(len(tokenizer.encode_target(line)) for _, line in SCORED)


def opened(folder):
    model, report = tf.AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert model.config.architectures == [type(model).__name__]
    return model


def by_transformers(folder, sources, model=None):
    """With nothing but the folder's own settings."""
    tokenizer, model = tf.AutoTokenizer.from_pretrained(folder), model or opened(folder)
    rows = model.generate(**tokenizer(sources, padding=True, return_tensors="pt")).tolist()
    known = max(tokenizer.get_vocab().values())
    rows = [[token for token in row if token <= known] for row in rows]
    return tidy(tokenizer.batch_decode(rows, skip_special_tokens=True))


def by_example(folder, sources, name="example.py"):
    """Runs the script that the export carries."""
    text = "".join(f"{line}\n" for line in sources)
    stdin, stdout = (io.TextIOWrapper(io.BytesIO(content)) for content in (text.encode(), b""))
    with mock.patch("sys.stdin", stdin), mock.patch("sys.stdout", stdout):
        runpy.run_path(str(folder / name), run_name="__main__")
    return stdout.buffer.getvalue().decode().splitlines()


def by_ctranslate2(folder, sources):
    """From tokens to tokens, in fp32: its int8 products are wrong on some processors."""
    decoding = json.loads((folder / "decoding.json").read_text())
    translator = ctranslate2.Translator(str(folder), intra_threads=1, compute_type="float32")
    results = translator.translate_batch(
        sources, [decoding["target_prefix"]] * len(sources), **decoding["options"]
    )
    return [result.hypotheses[0] for result in results]
