"""Exports that the real transformers and peft open."""

import json
import random
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf

from pipetrain.loading.models import open_model
from pipetrain.schema import DataConfig
from tests.command import in_process
from tests.export.models import (
    OWN,
    PAIRS,
    SCORED,
    SOURCES,
    UNUSUAL,
    by_example,
    by_transformers,
    export,
    log_probability,
    opened,
    save_own,
    subwords,
    tidy,
    translate,
)
from tests.pretrained.made_up import KINDS, lines, save_model

LANGS = ["-s", "de", "-t", "en"]
LIMIT = ["--max-len-b", 8]  # pipetrain goes past a limit that only a config sets.
SEARCH = ["--beam", 3, *LIMIT]
# Each tool scores a hypothesis that the length limit cuts in its own way. With these, none is cut.
NO_LOOPS = ["--no-repeat-ngram-size", 2, "--max-len-b", 99]


def fine_tuned(base, toy, folder, *flags):
    quick = ["--cpu", "--max-update", 2, "--lr", 0.03, "--batch-size", 8, "--disable-validation"]
    where = ["--finetune-from-model", base, "--save-dir", folder]
    in_process("train", toy, *LANGS, *SEARCH, *quick, *where, *flags)
    return folder


def assert_same_weights(first, second):
    """An untied BART never reads its `shared`, and the others have it under more names."""
    states = [model.state_dict() | {"model.shared.weight": 0} for model in (first, second)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pretrained_model_comes_back_unchanged(kind, saved, tmp_path):
    folder = export(saved(kind), "huggingface", tmp_path / "out", *LANGS, *SEARCH)
    model = opened(folder)
    assert_same_weights(model, opened(saved(kind)))
    expected = translate(saved(kind), lines(6), tmp_path, *LANGS, *SEARCH)
    assert by_transformers(folder, lines(6), model) == expected and any(expected)
    assert translate(folder, lines(6), tmp_path, *LANGS, *LIMIT) == expected


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("bart", {"tie_word_embeddings": False}),
        ("marian", {"share_encoder_decoder_embeddings": False}),
    ],
)
def test_untied_tables_and_a_models_own_search(kind, changes, tmp_path):
    search = {"num_beams": 3, "length_penalty": 2.0, "early_stopping": "never", "max_length": 9}
    search |= {"no_repeat_ngram_size": 2, "min_length": 4, "suppress_tokens": [7, 8]}
    base = save_model(kind, tmp_path / "base", search, changes)
    folder = export(base, "huggingface", tmp_path / "out")
    assert_same_weights(opened(folder), opened(base))
    assert by_transformers(folder, lines(6)) == translate(base, lines(6), tmp_path)
    assert open_model(folder).config == open_model(base).config


@pytest.mark.parametrize("kind", ["flan-t5", "bart", "mbart-50", "marian", "m2m-100", "nllb"])
def test_added_tokens_go_along_and_adapters_are_merged(kind, saved, toy, tmp_path):
    tokens = ["ǂ", "<tag>", "xyz", "ŋ", "<more>"]
    flags = ["--lora-rank", 2, "--add-tokens", ",".join(tokens)]
    run = fine_tuned(saved(kind), toy, tmp_path / "run", *flags)
    folder, sources = export(run, "huggingface", tmp_path / "out"), ["a ǂb <tag> c xyz", *lines(4)]
    ours, theirs = open_model(run).tokenizer, tf.AutoTokenizer.from_pretrained(folder)
    assert theirs(sources[0])["input_ids"] == ours.encode_source(sources[0]).tolist()
    assert by_transformers(folder, sources) == translate(run, sources, tmp_path)


@pytest.mark.parametrize("kind", ["nllb", "mbart-25", "mbart-50", "m2m-100"])
def test_added_languages(kind, saved, toy, tmp_path):
    flags = ["--lang-codes", "de=gsw_Latn,en=sco_Latn", "--add-tokens", "gsw_Latn,sco_Latn"]
    run = fine_tuned(saved(kind), toy, tmp_path / "run", *flags)
    folder, expected = (
        export(run, "huggingface", tmp_path / "out"),
        translate(run, lines(4), tmp_path),
    )
    assert by_example(folder, lines(4)) == expected
    if kind in ("nllb", "mbart-25"):  # The other two classes cannot be set to a new language.
        assert by_transformers(folder, lines(4)) == expected


@pytest.mark.parametrize("name", OWN)
def test_our_own_transformers(name, tmp_path):
    kind, bpe, options = OWN[name]
    path = save_own(tmp_path / "model.safetensors", subwords(bpe), options)
    folder = export(path, "huggingface", tmp_path / "out", "--beam", 1)
    model, expected = opened(folder), translate(path, SOURCES, tmp_path, "--beam", 1)
    assert model.config.model_type == kind
    assert by_transformers(folder, SOURCES, model) == tidy(expected)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    source, target = (tokenizer(line, return_tensors="pt")["input_ids"] for line in SCORED[0])
    logits = model(source, decoder_input_ids=target.roll(1, 1), use_cache=False).logits
    logits = logits[0, :, : subwords(bpe).vocabulary.target.size]
    found = -torch.nn.functional.cross_entropy(logits, target[0], reduction="sum")
    assert found.item() == pytest.approx(log_probability(path, tmp_path), rel=1e-5)

    # Every row that is ever read is there, bit for bit.
    def rows(tensors):
        return {row.numpy().tobytes() for t in tensors for row in t.view(-1, t.shape[-1])}

    ours = open_model(path).weights
    matrices = [
        ours.read(k)[2 * ("positions" in k) :] for k, s in ours.specs.items() if s.shape[1:]
    ]
    assert rows(matrices) <= rows(model.state_dict().values())


@pytest.mark.parametrize(
    "search", [NO_LOOPS, [*NO_LOOPS, "--lenpen", 0.5, "--min-len", 4, "--unkpen", -3]]
)
def test_fairseqs_beam_search_in_the_terms_of_transformers(search, toy_run, toy, tmp_path):
    sources = (toy / "test.de").read_text().splitlines()
    folder = export(toy_run, "huggingface", tmp_path / "out", *search)
    expected = translate(toy_run, sources, tmp_path, *search)
    assert by_transformers(folder, sources) == tidy(expected)


@pytest.mark.parametrize(
    ("bpe", "lowercase", "added"),
    [
        ("sentencepiece", False, []),
        ("sentencepiece", True, ["<tag>", "e.", "ǂ"]),
        ("subword_nmt", True, []),
        ("none", False, ["<tag>"]),
    ],
)
def test_the_tokenizer_gives_our_tokens(bpe, lowercase, added, tmp_path):
    ours = subwords(bpe)
    ours = replace(ours, segmenter=replace(ours.segmenter, lowercase=lowercase))
    ours = ours.with_flags(DataConfig(add_tokens=added))
    path = save_own(tmp_path / "model.safetensors", ours, {})
    folder = export(path, "huggingface", tmp_path / "out")
    theirs = tf.AutoTokenizer.from_pretrained(folder)
    table = opened(folder).model.encoder.embed_tokens.weight
    own_table = open_model(path).weights.read("model/source_embedding.weight")

    rng, words = random.Random(0), " ".join(map(" ".join, PAIRS)).split()
    odd = [
        "<tag>",
        "</s>",
        "<unk>",
        "ǂ",
        "日本",
        "u\u0308",
        "E.",
        "\t",
        "\xa0",
        "\x1c",
        "  ",
        "nnn",
    ]
    pieces = [*words[:100], *odd * 4, *" " * 150]
    for line in ["", " ", *("".join(rng.choices(pieces, k=12)) for _ in range(200))]:
        ids, own = theirs(line)["input_ids"], ours.encode_source(line).tolist()
        assert torch.equal(table[ids], own_table[own]), line
        assert ids == own or bpe != "sentencepiece"
    for _, line in PAIRS[:20] if not lowercase else ():
        ids = ours.encode_target(line).tolist()
        assert theirs(text_target=line)["input_ids"] == ids
        assert theirs.decode(ids, skip_special_tokens=True) == line


@pytest.mark.parametrize("name", UNUSUAL)
def test_what_no_class_has_is_refused(name, tmp_path):
    path = save_own(tmp_path / "model.safetensors", subwords("none"), UNUSUAL[name])
    assert name in export(path, "huggingface", tmp_path / "new" / "out", status=2)
    assert list(tmp_path.iterdir()) == [path]


def by_peft(folder, sources):
    model = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(folder)
    model.get_base_model().generation_config = tf.GenerationConfig.from_pretrained(folder)
    return by_transformers(folder, sources, model)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("flan-t5", []),
        ("nllb", ["--lora-targets", "q,v", "--lora-alpha", 5]),
        ("bart", ["--lora-targets", "k,ffn_out", "--add-tokens", "<a>,<b>,<c>,<d>,<e>"]),
    ],
)
def test_an_adapter_opens_on_its_base(kind, flags, saved, toy, tmp_path):
    run = fine_tuned(saved(kind), toy, tmp_path / "run", "--lora-rank", 3, *flags)
    folder, expected = export(run, "peft", tmp_path / "out"), translate(run, lines(6), tmp_path)
    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    assert base == str(folder / "base")
    assert (
        by_peft(folder, lines(6))
        == expected
        == translate(folder, lines(6), tmp_path, *LANGS, *LIMIT)
    )
    assert expected != translate(base, lines(6), tmp_path, *LANGS, *SEARCH)


def test_an_adapter_of_our_own_transformer_brings_its_base(toy_run, toy, tmp_path):
    run = fine_tuned(toy_run, toy, tmp_path / "run", "--lora-rank", 2, "--lora-alpha", 40)
    sources = (toy / "test.de").read_text().splitlines()
    folder = export(run, "peft", tmp_path / "out", "--beam", 1)
    expected = translate(run, sources, tmp_path, "--beam", 1)
    assert by_peft(folder, sources) == expected != by_transformers(folder / "base", sources)


def test_a_tokenizer_with_bytes_is_exported_with_them():
    from tokenizers import Tokenizer

    from pipetrain.data.opening import read_tokenizer
    from pipetrain.interop.exports.subword_tokenizer import convert_tokenizer
    from pipetrain.schema import DataConfig

    ours = read_tokenizer(DataConfig(path=str(Path(__file__).parents[1] / "data/format_2")))
    theirs = Tokenizer.from_str(convert_tokenizer(ours, 99).files["tokenizer.json"].decode())
    for line in ["Tøm ☃ №", "The\xa0 dog  waits.", " a\tb\u2028c ", "\u3000", "Vo\u0308gel <0x41>"]:
        ids = ours.encode_target(line).tolist()
        assert theirs.encode(line).ids == ids and theirs.decode(ids) == ours.decode(ids)
