"""Exports that the real CTranslate2 opens."""

import ctranslate2
import pytest
import transformers as tf

from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from tests.export.models import (
    OWN,
    SCORED,
    SOURCES,
    UNUSUAL,
    by_ctranslate2,
    export,
    log_probability,
    save_own,
    subwords,
    translate,
)
from tests.pretrained.made_up import KINDS, lines

MODELS = {name: case[1:] for name, case in OWN.items()}
MODELS |= {name: ("none", options) for name, options in UNUSUAL.items()}


def with_our_subwords(folder, sources):
    ours = SubwordTokenizer.from_files({path.name: path.read_bytes() for path in folder.iterdir()})
    found = by_ctranslate2(folder, [ours.segmenter.split(line, "de") for line in sources])
    return [ours.decode(ours.target_dictionary.ids[token] for token in row) for row in found]


@pytest.mark.parametrize("name", MODELS)
def test_our_own_transformers(name, tmp_path):
    bpe, options = MODELS[name]
    path = save_own(tmp_path / "model.safetensors", subwords(bpe), options)
    folder = export(path, "ctranslate2", tmp_path / "out", "--beam", 1)
    expected = translate(path, SOURCES, tmp_path, "--beam", 1)
    assert with_our_subwords(folder, SOURCES) == expected
    pair = ([subwords(bpe).segmenter.split(line, "")] for line in SCORED[0])
    (found,) = ctranslate2.Translator(str(folder)).score_batch(*pair)
    assert sum(found.log_probs) == pytest.approx(log_probability(path, tmp_path), rel=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_pretrained_families(kind, saved, tmp_path):
    flags = ["-s", "de", "-t", "en", "--beam", 1, "--max-len-b", 8, "--min-len", 3]
    folder = export(saved(kind), "ctranslate2", tmp_path / "out", *flags)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    sources = map(tokenizer.convert_ids_to_tokens, tokenizer(lines(8))["input_ids"])
    known = tokenizer.get_vocab()
    found = [[known[t] for t in row if t in known] for row in by_ctranslate2(folder, [*sources])]
    found = [" ".join(tokenizer.decode(ids, skip_special_tokens=True).split()) for ids in found]
    assert found == translate(saved(kind), lines(8), tmp_path, *flags) and any(found)


def test_beam_search_and_quantisation(toy_run, toy, tmp_path):
    sources = (toy / "test.de").read_text().splitlines()
    whole = export(toy_run, "ctranslate2", tmp_path / "whole")
    pairs = zip(
        with_our_subwords(whole, sources), translate(toy_run, sources, tmp_path), strict=True
    )
    # It scores a hypothesis that the length limit cuts in its own way.
    ended = [(found, expected) for found, expected in pairs if len(found.split()) < 10]
    assert len(ended) > 3 and all(found == expected for found, expected in ended)
    small = export(toy_run, "ctranslate2", tmp_path / "small", "--quantization", "int8")
    assert ctranslate2.Translator(str(small)).compute_type == "int8_float32"
    pairs = zip(with_our_subwords(small, sources), with_our_subwords(whole, sources), strict=True)
    assert sum(a == b for a, b in pairs) > len(sources) / 2


def test_an_activation_that_it_lacks_is_refused(tmp_path):
    options = {"activation_fn": "relu_squared"}
    path = save_own(tmp_path / "model.safetensors", subwords("none"), options)
    assert "relu_squared" in export(path, "ctranslate2", tmp_path / "out", status=2)
    assert list(tmp_path.iterdir()) == [path]
