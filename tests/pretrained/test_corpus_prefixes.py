"""A source prefix for each entry of data.corpora."""

import json
import shutil

import pytest
import torch

from pipetrain.data.training_data import open_training_data
from pipetrain.errors import UserError
from pipetrain.loading.models import open_model
from pipetrain.schema import DataConfig
from tests.command import in_process, metrics
from tests.export.models import by_example, export, tidy, translate
from tests.pretrained.made_up import lines
from tests.toy import TOY, corpora, tensors, write_languages, write_toy

SEARCH = ["--beam", 1, "--max-len-b", 6]


def two_corpora(folder, first, second):
    paths = [str(write_toy(folder / name, 8, 4, 4, seed)) for seed, name in enumerate("xy")]
    return [{"path": p, "source_prefix": s} for p, s in zip(paths, (first, second), strict=True)]


def opened(entries, model=None, **settings):
    entries = [{key: value for key, value in e.items() if value is not None} for e in entries]
    data = DataConfig(corpora=entries, source_lang="de", target_lang="en", **settings)
    return open_training_data(data, True, model)


def beginnings(data):
    """What each training and validation set's first source has before its text."""
    splits = [*data.mixture.parts, *(valid.split for valid in data.valid)]
    return [
        data.tokenizer.decode_source(split.source[0]).removesuffix(split.sources()[0])
        for split in splits
    ]


@pytest.mark.parametrize("settings", [{"bpe": "none"}, {"vocab_size": 290}])
def test_each_corpus_has_its_prefix_in_training_and_validation(settings, tmp_path):
    entries = two_corpora(tmp_path, "<formal> ", None)
    assert beginnings(opened(entries, **settings)) == 2 * ["<formal> ", ""]
    assert beginnings(opened(entries, source_prefix="x: ", **settings)) == 2 * ["<formal> ", "x: "]


def test_a_prefix_follows_the_tag_and_stays_out_of_the_reverse(tmp_path):
    caps, digits = write_languages(tmp_path)
    data = opened([caps, digits | {"source_prefix": "<bt> "}], bpe="none", both_directions=True)
    assert beginnings(data) == 2 * ["<2en> ", "<2fr> <bt> ", "<2de> ", "<2de> "]


@pytest.mark.slow
def test_prefixes_that_the_model_could_not_tell_apart_are_refused(toy_run, saved, tmp_path):
    with pytest.raises(UserError, match="are the same tokens"):
        opened(two_corpora(tmp_path, "one ", "two "), open_model(toy_run).tokenizer)
    entries = [entry | {"source_prefix": "a: "} for entry in write_languages(tmp_path)]
    entries.append({"path": entries[0]["path"], "name": "plain"})
    run = ["--finetune-from-model", saved("t5"), "--save-dir", tmp_path / "run", "--cpu"]
    done = in_process("train", corpora(entries), "-s", "de", "-t", "en", *run, status=2)
    assert "would ask for both en and fr" in done.stderr


@pytest.mark.parametrize(
    ("kind", "second", "usual"),
    [
        ("own", None, ""),
        pytest.param("t5-tasks", None, "A b: ", marks=pytest.mark.slow),
        pytest.param("bart", "", "", marks=pytest.mark.slow),
        pytest.param("nllb", "<h> ", "<h> ", marks=pytest.mark.slow),
    ],
)
def test_a_run_resumes_and_decodes_with_its_prefixes(kind, second, usual, saved, tmp_path):
    entries = two_corpora(tmp_path, "/short ", second)
    flags = TOY if kind == "own" else ["-s", "de", "--cpu", "--finetune-from-model", saved(kind)]
    flags = [corpora(entries), *flags, "--lr-scheduler", "fixed", "--warmup-updates", 0, *SEARCH]
    for name, ends in {"run": [2], "resumed": [1, 2]}.items():
        for end in ends:
            log = in_process("train", *flags, "--max-update", end, "--save-dir", tmp_path / name)
            assert "has changed" not in log.stderr
    torch.testing.assert_close(tensors(tmp_path / "resumed"), tensors(tmp_path / "run"))

    model = shutil.copy(tmp_path / "run" / "checkpoint_last.safetensors", tmp_path)
    for entry, row in zip(entries, metrics(tmp_path / "run", "valid")[-2:], strict=True):
        done = in_process("evaluate", entry["path"], "--path", model, "--split", "valid", "--json")
        assert json.loads(done.stdout)["loss"] == pytest.approx(row["loss"], abs=1e-3)
    sources = lines(3)
    expected = translate(model, sources, tmp_path, *SEARCH, "--source-prefix", "/short ")
    done = in_process("translate", "--path", model, "--input", tmp_path / "sources", *SEARCH)
    assert done.stdout.splitlines() == expected
    assert f"the prefix '/short '; for another, give --source-prefix {usual!r}" in done.stderr
    exported = export(model, "ctranslate2", tmp_path / "out", *SEARCH)
    assert tidy(by_example(exported, sources)) == tidy(expected)
