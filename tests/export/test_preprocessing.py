"""The prefix, Moses and lower case in exports, and what exports keep to themselves."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import transformers as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pipetrain.data.tokenizers.pieces import parse_model
from pipetrain.loading.models import open_model
from pipetrain.schema import DataConfig
from tests.export.models import (
    PRE_NORM,
    SOURCES,
    TIED,
    by_example,
    export,
    save_own,
    subwords,
    tidy,
    translate,
)
from tests.export.test_huggingface import LANGS, LIMIT, by_peft, fine_tuned
from tests.pretrained.made_up import lines

GREEDY = ["--beam", 1, "--max-len-b", 6]


def own_model(folder, bpe, prefix="", tags=False, **steps):
    tokenizer = subwords(bpe)
    tokenizer = replace(tokenizer, segmenter=replace(tokenizer.segmenter, **steps))
    if tags:
        tokenizer = tokenizer.with_directions([("de", "en"), ("de", "fr")])
    elif prefix:
        tokenizer = replace(tokenizer, source_prefix=prefix)
    options = PRE_NORM | TIED if bpe == "sentencepiece" else {}
    return save_own(folder / "model.safetensors", tokenizer, options)


@pytest.mark.parametrize(
    ("kind", "prefix", "is_applied"),
    [
        ("t5", "a b: ", True),
        ("mt5", "H:", True),
        ("bart", "a b ", True),
        ("marian", "a b: ", False),
        ("nllb", "a b: ", False),
    ],
)
def test_a_pretrained_model_takes_its_prefix_along(kind, prefix, is_applied, saved, tmp_path):
    flags, sources = [*LANGS, *GREEDY, "--source-prefix", prefix], lines(3)
    expected = translate(saved(kind), sources, tmp_path, *flags)
    folder = export(saved(kind), "huggingface", tmp_path / "out", *flags)
    assert by_example(folder, sources) == expected
    assert (
        by_example(export(saved(kind), "ctranslate2", tmp_path / "ct2", *flags), sources)
        == expected
    )

    data = DataConfig(source_lang="de", target_lang="en", source_prefix=prefix)
    ours = open_model(saved(kind)).tokenizer.with_languages("de", "en").with_flags(data)
    ids, theirs = ours.encode_source("a c").tolist(), tf.AutoTokenizer.from_pretrained(folder)
    assert theirs(f"{prefix}a c")["input_ids"] == ids
    assert (theirs("a c")["input_ids"] == ids) == is_applied

    # Read back, also after transformers has saved it again, only sources get the prefix.
    if is_applied:
        theirs.save_pretrained(folder)
        assert open_model(folder).tokenizer.encode_source("a c").tolist() == ids
    again = open_model(folder, data=replace(data, source_prefix=None)).tokenizer
    again = again.with_languages("de", "en")
    assert again.encode_source("a c").tolist() == ids
    assert again.encode_target("a c").tolist() == ours.encode_target("a c").tolist()


def test_a_prefix_stays_text(tmp_path):
    @settings(max_examples=5, deadline=None, derandomize=True, database=None)
    @given(st.text("de $A{}[]().*+?|^\\'\"#%-ä", min_size=2, max_size=9).filter(str.strip))
    @example('"""\\n$A {0} (.*: ')
    def check(prefix):
        model = own_model(tmp_path, "sentencepiece", prefix)
        folder = export(model, "huggingface", tmp_path / "out")
        ours, theirs = open_model(model).tokenizer, tf.AutoTokenizer.from_pretrained(folder)
        assert theirs(SOURCES[0])["input_ids"] == ours.encode_source(SOURCES[0]).tolist()
        assert json.loads((folder / "example.json").read_text())["prefix"] == prefix

    check()


def test_a_tag_in_the_text_chooses_another_language(tmp_path):
    model = own_model(tmp_path, "sentencepiece", tags=True)
    folder = export(model, "huggingface", tmp_path / "out", "-t", "fr")
    ours, theirs = open_model(model).tokenizer, tf.AutoTokenizer.from_pretrained(folder)
    for tag, target in ("", "fr"), ("<2fr> ", "fr"), ("<2en> ", "en"):
        expected = ours.with_languages("de", target).encode_source(SOURCES[0]).tolist()
        assert theirs(tag + SOURCES[0])["input_ids"] == expected


@pytest.mark.parametrize(
    ("bpe", "steps"),
    [
        ("subword_nmt", {"moses": True, "lowercase": True, "prefix": "Der-die: "}),
        ("sentencepiece", {"moses": True, "tags": True}),
        ("none", {"lowercase": True, "prefix": "Der "}),
    ],
)
@pytest.mark.parametrize("kind", ["huggingface", "ctranslate2"])
def test_the_example_translates_as_we_do(kind, bpe, steps, tmp_path):
    model, sources = own_model(tmp_path, bpe, **steps), [*SOURCES[:3], "", "Ein Hund-Katze's, ja."]
    folder = export(model, kind, tmp_path / "out", *GREEDY)
    expected = translate(model, sources, tmp_path, *GREEDY)
    assert tidy(by_example(folder, sources)) == tidy(expected) and any(expected)


def test_the_example_for_fairseq_prepares_sources_without_any_library(tmp_path):
    model = own_model(tmp_path, "none", "Ä: ", lowercase=True)
    export(model, "fairseq", tmp_path / "mine.pt")
    command = [sys.executable, "-IS", tmp_path / "mine_example.py"]
    done = subprocess.run(command, input=b"Ein Hund\n\n", capture_output=True, check=True)
    assert done.stdout.decode() == "ä: ein hund\n\n"


def test_no_export_names_a_path(saved, toy, tmp_path, monkeypatch):
    base = shutil.copytree(saved("t5"), tmp_path / "private" / "model")
    path = base / "tokenizer_config.json"
    left = {"name_or_path": str(base), "special_tokens_map_file": str(base / "map.json")}
    path.write_text(json.dumps(json.loads(path.read_text()) | left))
    flags = ["--lora-rank", 2, "--source-prefix", "a: ", "--add-tokens", "ǂ"]
    run = fine_tuned(base, toy, tmp_path / "run", *flags)
    expected = translate(run, lines(3), tmp_path)
    shutil.rmtree(base)

    ours = subwords("sentencepiece")
    pieces = parse_model(ours.segmenter.model)
    pieces.trainer_spec.input.append(str(tmp_path / "private" / "train.de"))
    ours = replace(ours, segmenter=replace(ours.segmenter, model=pieces.SerializeToString()))
    own = save_own(tmp_path / "model.safetensors", ours, {})

    (exports := tmp_path / "exports").mkdir()
    monkeypatch.chdir(exports)
    export(own, "ctranslate2", "own")
    for kind in ("huggingface", "ctranslate2", "peft"):
        export(run, kind, kind)
    for file in filter(lambda path: path.is_file(), exports.rglob("*")):
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file
    assert by_peft("peft", lines(3)) == expected
    moved = shutil.move(exports / "peft", tmp_path / "moved")
    assert by_example(moved, lines(3)) == expected == translate(moved, lines(3), tmp_path, *LIMIT)
